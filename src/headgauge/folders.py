"""Guards the folder that a model is saved into. It appears whole, and replaces nothing else."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headgauge.errors import HeadgaugeError
from headgauge.files import (
    check_writable,
    checksum,
    clear_up_after_kills,
    locked,
    replacing,
    utf8_bytes,
    writing,
)
from headgauge.spelling import option

_MANIFEST = "headgauge-files.json"


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Refuses a folder that cannot take a model, and keeps other runs from saving there."""
    target = Path(os.path.realpath(folder))
    _check_can_be_replaced(folder, target)
    name = hashlib.sha256(os.fsencode(target.name.casefold())).hexdigest()[:12]
    refusal = f"Another run will save to {folder}; choose another {option('save')} folder."
    with locked(target.with_name(f".headgauge-{name}.lock"), refusal):
        clear_up_after_kills(target.parent)
        _check_free_or_ours(folder)
        yield


def check_holds_no_input(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuses to save into a folder that is one of the run's `inputs`, or that holds one."""
    if not os.path.isdir(folder):  # noqa: PTH112 (a name may be too long for a path)
        return
    for path in filter(os.path.exists, inputs):
        if any(map(folder.samefile, (path, *path.resolve().parents))):
            raise HeadgaugeError(
                f"{option('save', str(folder))} would overwrite its source; choose a new folder."
            )


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write into, which becomes `folder` if the block succeeds."""
    with replacing(folder.resolve()) as staging:
        staging.mkdir()
        yield staging
        (staging / _MANIFEST).unlink(missing_ok=True)
        (staging / _MANIFEST).write_bytes(_manifest_of(staging))
        for path in staging.rglob("*"):
            if path.is_file():  # safetensors writes for the owner alone, whatever the umask.
                shutil.copymode(staging / _MANIFEST, path)
        _check_free_or_ours(folder)  # Something may have been put there during the work.


def _check_can_be_replaced(folder: Path, target: Path) -> None:
    """Refuses before the work a place where the finished folder could not be put."""
    if os.path.ismount(target) or target == Path.cwd():
        raise HeadgaugeError(
            f"{option('save', str(folder))} replaces that folder, which is the current one or a "
            "mount point; name a new folder inside it."
        )
    if utf8_bytes(str(target)).decode() != str(target):
        raise HeadgaugeError(
            f"{target} is not in UTF-8, so tokenizers could not use it; choose another "
            f"{option('save')} folder."
        )
    check_writable(target.parent)


def _check_free_or_ours(folder: Path) -> None:
    """Refuses a folder that holds anything but a save of ours that nobody has changed."""
    manifest = folder / _MANIFEST
    with writing(folder):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        if manifest.is_file() and manifest.read_bytes() == _manifest_of(folder):
            return
    raise HeadgaugeError(
        f"{folder} already holds something else; choose a new {option('save')} folder."
    )


def _manifest_of(folder: Path) -> bytes:
    """Returns the checksum of each file, and null for a link, an empty folder or anything else."""
    checksums: dict[str, str | None] = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or not (path.is_file() or (path.is_dir() and any(path.iterdir()))):
            checksums[name] = None
        elif path.is_file() and name != _MANIFEST:
            checksums[name] = checksum(path)
    return json.dumps(checksums).encode()
