"""Atomic writes: a reader sees the old content or the new, never a part."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headgauge.errors import HeadgaugeError

PathLike = str | os.PathLike[str]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        raise HeadgaugeError(f"Cannot write to {path}: {error.strerror or error}.") from error


def check_writable(folder: Path) -> None:
    """Refuse a folder that could not be made or written, without creating it."""
    with writing(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there becomes `path` on success."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".headgauge-") as scratch:
            draft = Path(scratch, path.name)
            yield draft
            draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
