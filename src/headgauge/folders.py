"""Guards the folder that a model is saved into. It appears whole, and replaces nothing else."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headgauge.errors import HeadgaugeError
from headgauge.files import check_writable, replacing
from headgauge.spelling import option

_MANIFEST = "headgauge-files.json"


def _manifest_of(folder: Path) -> bytes:
    """Returns the checksum of every file in the folder, as the manifest stores them."""
    checksums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != _MANIFEST:
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            checksums[path.relative_to(folder).as_posix()] = checksum
    return json.dumps(checksums).encode()


def _is_untouched_save(folder: Path) -> bool:
    manifest = folder / _MANIFEST
    return manifest.is_file() and manifest.read_bytes() == _manifest_of(folder)


def check_save_folder(folder: Path, inputs: Sequence[Any], out: Any) -> None:
    """Refuses a folder that holds the run's `inputs`, its `out`, or anything but our own save."""
    target = folder.resolve()
    input_paths = [Path(source) for source in inputs if isinstance(source, str | Path) and source]
    if any(path.exists() and path.resolve().is_relative_to(target) for path in input_paths):
        raise HeadgaugeError(
            f"{option('save', str(folder))} would overwrite its source; choose a new folder."
        )
    if out and Path(out).resolve().is_relative_to(target):
        raise HeadgaugeError(
            f"{option('save', str(folder))} holds only the model; choose an {option('out')} "
            "outside it."
        )
    check_writable(target.parent)
    is_taken = target.is_file() or (target.is_dir() and any(target.iterdir()))
    if is_taken and not _is_untouched_save(target):
        raise HeadgaugeError(
            f"{folder} already holds something else; choose a new {option('save')} folder."
        )


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write into, which becomes `folder` if the block succeeds."""
    with replacing(folder.resolve()) as staging:
        staging.mkdir()
        yield staging
        (staging / _MANIFEST).write_bytes(_manifest_of(staging))
        for path in staging.rglob("*"):
            if path.is_file():  # safetensors writes for the owner alone, whatever the umask.
                shutil.copymode(staging / _MANIFEST, path)
        check_save_folder(folder, [], None)  # Something may have been put there during the work.
        if folder.exists():
            folder.resolve().rename(staging.with_name(f"{staging.name}.old"))
