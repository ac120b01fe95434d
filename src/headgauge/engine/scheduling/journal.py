"""The journal records finished work, so that an interrupted run goes on where it stopped.

Each process appends JSON lines to a file of its own: a header, then one entry for each finished
piece. A line cut short by a kill or a full disk is ignored, and its work is done again.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from headgauge.engine.scheduling import workers
from headgauge.engine.scheduling.identity import Behaviour
from headgauge.errors import HeadgaugeError
from headgauge.files import checksum, locked, replacing, write_text, writing
from headgauge.progress import say
from headgauge.spelling import option

T = TypeVar("T")
FORMAT = 1
_STORED = "stored "
_CHECKSUM = "checksum "
_LONGEST_HEADER = 1 << 16


def digest(*parts: object) -> str:
    """Returns a short name for plain values, which is the same in every process."""
    return hashlib.sha256(json.dumps(parts, default=repr, sort_keys=True).encode()).hexdigest()[:20]


class Journal:
    """Remembers finished work under keys. Without a folder it remembers nothing.

    Work is taken over only from the same `run`, by a model that showed the same `behaviour`.
    """

    def __init__(
        self, folder: Path | None = None, run: str = "", behaviour: Behaviour | None = None
    ) -> None:
        self.entries: dict[str, Any] = {}
        self.path = folder and _own_path(folder)
        self._run = run
        self._unshared: dict[str, Any] = {}
        if folder is None or self.path is None:
            return
        usable = {path: read_journal(path, run, behaviour) for path in _journals(folder)}
        for entries in usable.values():
            self._unshared |= entries
        self.share()  # Machines without a shared disk each know only their own part.
        if self.entries:
            say(f"Going on from the journal in {folder}.")
        if not usable.get(self.path):
            _remove(self.path)
            header = {"format": FORMAT, "run": run, "behaviour": behaviour and behaviour.values}
            write_text(self.path, json.dumps(header))

    def share(self) -> None:
        """Tells the other processes what is finished here, so that all agree on what is left."""
        for entries in workers.gather(self._unshared):
            self.entries |= entries
        self._unshared = {}

    def add(self, key: str, value: Any) -> None:
        if self.path:
            self.entries[key] = self._unshared[key] = value
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([key, value]))

    def choice(self, key: str, value: Any) -> Any:
        """Returns `value`, unless an earlier attempt or the first process chose otherwise."""
        if key not in self.entries:
            value = workers.gather(value)[0]
            self.add(key, value)
        return self.entries.get(key, value)

    def stored(self, key: str, compute: Callable[[], T], classes: Sequence[type] = ()) -> T:
        """Returns what `compute` gives, or what it gave in an earlier attempt.

        The value is kept in a file of its own beside the journal. It may hold tensors, plain values
        and objects of `classes`. If that file is lost or damaged, the work is done again.
        """
        value = self.load(key, classes)
        if value is None:
            value = compute()
            self.store(key, value)
        return cast(T, value)

    def load(self, key: str, classes: Sequence[type] = ()) -> Any:
        """Returns what was last stored under `key`, or None if that is lost or damaged."""
        file = self._file_of(key)
        if not (file and file.is_file() and self.entries.get(_CHECKSUM + key) == checksum(file)):
            return None
        with torch.serialization.safe_globals(list(classes)), file.open("rb") as stream:
            return torch.load(stream, weights_only=True)

    def store(self, key: str, value: Any) -> None:
        """Keeps `value` in a file of its own, in the place of any earlier one under `key`."""
        if file := self._file_of(key):
            self.add(_STORED + key, file.name)  # First, so that a kill leaves no file unnamed.
            # Given a path, torch would not say why a write failed.
            with replacing(file) as draft, draft.open("wb") as stream:
                torch.save(value, stream)
            self.add(_CHECKSUM + key, checksum(file))

    def _file_of(self, key: str) -> Path | None:
        return self.path and self.path.with_name(f"journal-{digest(self._run, key)}.pt")

    def discard(self) -> None:
        """Deletes the journals of all processes. Call it once the results are safe."""
        for path in _journals(self.path.parent) if self.path else ():
            _remove(path)


def _header(path: Path) -> dict[str, Any] | None:
    """Returns the first line of a journal, or None unless headgauge wrote the file."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(_LONGEST_HEADER))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(header, dict) or type(header.get("format")) is not int:
        return None
    if header["format"] > FORMAT:
        raise HeadgaugeError(
            f"{path} has format {header['format']}, and this version reads up to {FORMAT}; "
            f"upgrade headgauge, or choose another {option('out')}."
        )
    return header if "run" in header and header.keys() <= {"format", "run", "behaviour"} else None


def _journals(folder: Path) -> list[Path]:
    named = (p for p in folder.iterdir() if re.fullmatch(r"journal-\d+(-\d+)?\.jsonl", p.name))
    return sorted(filter(_header, named))


def _remove(path: Path) -> None:
    """Deletes one of our journals, and the files that it names."""
    with suppress(FileNotFoundError):  # Processes that share a disk all remove the same files.
        header = _header(path)
        for key, name in read_journal(path, header["run"]).items() if header else ():
            if key.startswith(_STORED) and re.fullmatch(r"journal-[0-9a-f]+\.pt", name):
                path.with_name(name).unlink(missing_ok=True)
        path.unlink()


def _own_path(folder: Path) -> Path:
    """Returns this process's journal, under its usual name unless a file of the user's has it."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(1)))
    paths = (folder / f"journal-{workers.rank()}{ending}.jsonl" for ending in endings)
    return next(path for path in paths if not os.path.lexists(path) or _header(path))


def read_journal(path: Path, run: str, behaviour: Behaviour | None = None) -> dict[str, Any]:
    """Returns the entries of a journal, if it is of `run` and of a model with `behaviour`."""
    header = _header(path)
    if not header or header["run"] != run:
        return {}
    if behaviour and header.get("behaviour") and not behaviour.matches(header["behaviour"]):
        say(f"The model computes something else than when {path} was written; starting afresh.")
        return {}
    entries: dict[str, Any] = {}
    for line in path.read_bytes().splitlines()[1:]:
        with suppress(ValueError, TypeError):
            key, value = json.loads(line)
            entries[key] = value
    return entries


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes `folder`, and holds it for this run. The first process holds it for all."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    refusal = f"Another run is writing to {folder}; wait for it, or choose another {option('out')}."
    with locked(folder / ".headgauge.lock", refusal) if workers.rank() == 0 else nullcontext():
        yield
