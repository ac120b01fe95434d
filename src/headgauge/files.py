"""Writes files atomically: a reader sees the old content or the new, and never a part."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headgauge.errors import HeadgaugeError

PathLike = str | os.PathLike[str]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        raise HeadgaugeError(f"Cannot write to {path}: {error.strerror or error}.") from error


def check_writable(folder: Path) -> None:
    """Refuses a folder that could not be made or written, without creating it."""
    with writing(folder):
        nearest_first = (folder, *folder.absolute().parents)
        nearest_existing = next(path for path in nearest_first if path.exists())
        tempfile.TemporaryFile(dir=nearest_existing).close()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or folder made there becomes `path` on success."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".headgauge-") as scratch:
            scratch_path = Path(scratch, path.name)
            yield scratch_path
            scratch_path.replace(path)


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8 and with its line ends unchanged."""
    with replacing(path) as scratch_path:
        scratch_path.write_text(text, encoding="utf-8", newline="")
