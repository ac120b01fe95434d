"""Gives each run that names no `--out` a folder of its own, to which a repetition returns."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headgauge.api.output import INPUT_OPTIONS, paths_behind
from headgauge.engine.scheduling.journal import digest
from headgauge.files import locked, write_text, writing

_ROOT = "headgauge-out"
_OWNER_FILE = ".headgauge-run"  # It holds the digest of the run whose folder this is.
_MODEL_FILES = ("config.json", "*.safetensors", "*.bin")


@contextmanager
def default_folder(
    command: str, positional: Sequence[str], arguments: Mapping[str, Any]
) -> Iterator[Path]:
    """Yields `headgauge-out/MODEL/COMMAND` or, if that is another run's, `COMMAND-2` and so on."""
    model = positional[0]
    # Unlike `Path.exists`, this does not raise on a name that is too long to be a path.
    name = Path(model).resolve().name if os.path.exists(model) else model  # noqa: PTH110
    parent = Path(_ROOT, re.sub(r"[^\w.-]+", "--", name).strip(".-")[-120:] or "model")
    run = _digest_of_run(command, positional, arguments)
    refusal = f"Another run keeps {parent} locked; name a folder with --out."
    with locked(parent / ".headgauge.lock", refusal, patience=60), writing(parent):
        folder = _folder_of(run, parent) or _first_free(parent, command)
        write_text(folder / _OWNER_FILE, run)
    try:
        yield folder
    finally:
        with suppress(OSError):  # The processes of one run all try this.
            if [path.name for path in folder.iterdir()] == [_OWNER_FILE]:  # The run was refused.
                (folder / _OWNER_FILE).unlink()
                os.removedirs(folder)


def _folder_of(run: str, parent: Path) -> Path | None:
    for owner_file in sorted(parent.glob(f"*/{_OWNER_FILE}")):
        if owner_file.read_bytes() == run.encode():
            return owner_file.parent
    return None


def _first_free(parent: Path, command: str) -> Path:
    names = itertools.chain([command], (f"{command}-{number}" for number in itertools.count(2)))
    return next(parent / name for name in names if not os.path.lexists(parent / name))


def _digest_of_run(command: str, positional: Sequence[str], arguments: Mapping[str, Any]) -> str:
    """Returns a name for the command and its inputs, which changes if a file of theirs does."""
    # A training run gains checkpoints, and `track` then measures only the new ones.
    model_files = () if command == "track" else _MODEL_FILES
    models = [_model_stamp(name, model_files) for name in positional]
    options = {
        name: _input_stamp(value) if name in INPUT_OPTIONS else value
        for name, value in arguments.items()
    }
    return digest(command, models, options)


def _model_stamp(name: str, patterns: Sequence[str]) -> object:
    """Stamps a folder by its weights and config, since logs that lie beside them may grow."""
    if not os.path.isdir(name):  # noqa: PTH112
        return name, [_file_stamp(path) for path in paths_behind(name)]
    files = sorted(path for pattern in patterns for path in Path(name).glob(pattern))
    return os.path.realpath(name), [_file_stamp(path) for path in files if path.is_file()]


def _input_stamp(value: object) -> object:
    stamps = [_file_stamp(file) for path in paths_behind(value) for file in _files_under(path)]
    return stamps if stamps and isinstance(value, str) else (value, stamps)


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if name != _ROOT and name[0] != ".")
        files = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from filter(Path.is_file, files)


def _file_stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns
