"""Writes files and folders atomically: a reader sees the old content or the new, never a part."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from headgauge.errors import HeadgaugeError

PathLike = str | os.PathLike[str]

_SCRATCH_PREFIX = ".headgauge-"
_DISK_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        raise HeadgaugeError(f"Cannot write to {path}: {error.strerror or error}.") from error
    except Exception as error:
        if reason := _disk_failure_behind(error):
            raise HeadgaugeError(f"Cannot write to {path}: {reason}.") from error
        raise


def _disk_failure_behind(error: BaseException) -> str | None:
    """Returns the system's words for a failure of the disk, which libraries quote in own errors."""
    for reason in map(os.strerror, _DISK_FAILURES):
        if reason in str(error):
            return reason
    return _disk_failure_behind(error.__context__) if error.__context__ else None


def check_writable(folder: Path) -> None:
    """Refuses a folder that could not be made or written, without creating it."""
    with writing(folder):
        nearest_first = (folder, *folder.absolute().parents)
        nearest_existing = next(path for path in nearest_first if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest_existing).close()


@contextmanager
def locked(lock_file: Path, refusal: str, *, patience: float = 0) -> Iterator[None]:
    """Holds a lock, or raises `refusal` if another does for longer than `patience` seconds.

    The operating system lets go of the lock if the process is killed.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file)
    with writing(lock_file.parent):
        try:
            lock.acquire(timeout=patience)
        except Timeout as error:
            raise HeadgaugeError(refusal) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes no file that is open.
            lock_file.unlink()
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or folder made there becomes `path` on success."""
    with writing(path), _scratch_in(path.parent) as scratch:
        draft = scratch / "new" / path.name
        yield draft
        _flush_to_disk(draft)
        if draft.is_dir() and path.exists():  # No system call replaces a folder that holds files.
            path.rename(scratch / "old" / path.name)
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, with its line ends unchanged."""
    with replacing(path) as draft:
        draft.write_bytes(utf8_bytes(text))


def utf8_bytes(text: str) -> bytes:
    """Encodes `text`. The bytes of a file's name that are no UTF-8 are spelled out."""
    return text.encode("utf-8", errors="backslashreplace")


def checksum(path: Path) -> str:
    """Returns the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def clear_up_after_kills(folder: Path) -> None:
    """Deals with the scratch folders in `folder` as their killed processes would have."""
    for drafts in folder.glob(f"{_SCRATCH_PREFIX}*/new"):
        # It may be in use, or another user's.
        with suppress(HeadgaugeError, OSError), _holding(drafts.parent):
            _clear_up(drafts.parent)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, with `new` for drafts and `old` for what they replace."""
    folder.mkdir(parents=True, exist_ok=True)
    clear_up_after_kills(folder)
    scratch = Path(tempfile.mkdtemp(dir=folder, prefix=_SCRATCH_PREFIX))
    with _holding(scratch):
        try:
            (scratch / "old").mkdir()
            (scratch / "new").mkdir()  # From now on, a free lock shows that this process is gone.
            yield scratch
        finally:
            _clear_up(scratch)


def _holding(scratch: Path) -> AbstractContextManager[None]:
    return locked(scratch.with_name(f"{scratch.name}.lock"), f"Another process holds {scratch}.")


def _clear_up(scratch: Path) -> None:
    """Deletes a scratch folder, but first puts back what was moved aside and never replaced."""
    for old in scratch.glob("old/*"):
        place = scratch.parent / old.name
        # What is half deleted must never be put back, so it goes among the drafts first.
        old.rename(scratch / "new" / scratch.name if os.path.lexists(place) else place)
    shutil.rmtree(scratch, ignore_errors=True)


def _flush_to_disk(draft: Path) -> None:
    """Waits for the disk, since a crash of the machine could keep a rename and lose the content."""
    for path in (draft, *draft.rglob("*")):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
