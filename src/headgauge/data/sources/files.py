"""Finding data files, and refusing those that are not UTF-8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from headgauge.errors import HeadgaugeError


def files_in(folder: Path, suffixes: Sequence[str] | None = None) -> list[Path]:
    """Sorted, without hidden files and the folders that archivers add."""
    return sorted(
        path
        for path in folder.rglob("*")
        if (suffixes is None or path.suffix.lower() in suffixes)
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and path.is_file()
    )


@contextmanager
def as_utf8(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise HeadgaugeError(f"{path} is not UTF-8 text; save it with that encoding.") from error
