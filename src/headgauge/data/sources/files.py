"""Finds data files, and opens them as UTF-8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from headgauge.errors import HeadgaugeError


def files_in(folder: Path, suffixes: Sequence[str] | None = None) -> list[Path]:
    """Returns the files below a folder, sorted, without hidden ones and those of archivers."""
    files = []
    for path in folder.rglob("*"):
        has_suffix = suffixes is None or path.suffix.lower() in suffixes
        parts = path.relative_to(folder).parts
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if has_suffix and not is_hidden and path.is_file():
            files.append(path)
    return sorted(files)


@contextmanager
def as_utf8(path: Path) -> Iterator[None]:
    """Turns a failure to decode `path` into an error that says what to do."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise HeadgaugeError(f"{path} is not UTF-8 text; save it with that encoding.") from error


def read_utf8(path: Path) -> str:
    """Returns a file's whole text, without a byte-order mark."""
    with as_utf8(path):
        return path.read_text(encoding="utf-8-sig")


def utf8_lines(path: Path, *, newline: str | None = None) -> Iterator[str]:
    """Yields a file's lines, without a byte-order mark. `newline` is that of `open`."""
    with as_utf8(path), path.open(encoding="utf-8-sig", newline=newline) as file:
        yield from file
