"""One run from start to end: its model and data, its sections, and the files it leaves."""

import functools
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from headgauge import progress
from headgauge.api.calls import Call
from headgauge.api.output import check_output
from headgauge.circuits.builtin_prompts import usable_names
from headgauge.data.dataset import DataOptions, Dataset
from headgauge.data.read import Data, check_exists, read_data
from headgauge.engine.engine import Engine
from headgauge.engine.running.fit import fitted
from headgauge.engine.scheduling import workers
from headgauge.engine.scheduling.identity import Behaviour, weights_digest
from headgauge.engine.scheduling.journal import Journal, digest, exclusive
from headgauge.engine.scoring.scorer import Metric
from headgauge.errors import HeadgaugeError, Unsupported, short_list
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import matmul_precision
from headgauge.models.hooking.standing import edited_heads
from headgauge.models.loading.opening import Model, open_model
from headgauge.options import ModelOptions, select_options
from headgauge.report.findings import findings
from headgauge.report.results import Results
from headgauge.results.codec import decode, encode
from headgauge.results.results import Run
from headgauge.version import __version__

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """It only gathers notes, times and reasons for skipping. All else is fixed when it is made."""

    command: str
    model: Attached
    call: Call
    data_options: DataOptions
    out: Path | None
    by_name: bool = False  # Whether the model was given so, and not as an object.
    data: Dataset | None = None
    journal: Journal = field(default_factory=Journal)
    _notes: list[str] = field(default_factory=list)
    _seconds: dict[str, float] = field(default_factory=dict)
    _skipped: dict[str, str] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.data_options.seed

    def read(self, data: Data | None, source: str | None = None) -> Dataset:
        """`data`, or else what the model brings, or else the bundled sample. `source` names it."""
        spec, own, options = self.model.spec, self.model.own_data, self.data_options
        with self.timed("load"):
            if own and data is None:
                read = own.plain_data(spec, options)
            else:
                read = read_data(data, spec, options)
            read = fitted(self.model, replace(read, source=source) if source else read)
        if read.spec.task != spec.task:
            progress.say(f"Task: {read.spec.task}, since {read.spec.task_reason}.")
        self.show(read)
        self.note(*read.notes)
        return read

    def show(self, data: Dataset, title: str = "Data") -> None:
        """Let the user see what the model sees."""
        info = data.info
        progress.say(f"{title}: {info.description}.")
        if info.columns:
            roles = ", ".join(f"{name!r} as {role}" for role, name in info.columns.items())
            unused = f" Not used: {short_list(map(repr, info.unused_columns or ()), 12)}."
            progress.say(f"Columns: {roles}.{unused * bool(info.unused_columns)}")
        if info.first_example:
            progress.say(f"First example, with what is scored in ⟦ ⟧: {info.first_example}")

    def on(self, data: Dataset | None, *, resumable: bool) -> "Job":
        """The job with its main data. If `resumable`, finished work outlives the process."""
        journal = self._journal(data) if resumable and self.out else self.journal
        return replace(self, data=data, journal=journal)

    def _journal(self, data: Dataset | None) -> Journal:
        model = self.model
        if callable(self.call.options.get("metric")) or edited_heads(model.module):
            self.note("No journal is kept, as a later run could not tell your functions apart.")
            return Journal()
        config = getattr(model.module, "config", None)
        with self.timed("load"):
            what = weights_digest(model.module), model.source_digest, repr(config)
            first = [data.batch([0]).inputs] if data else []
            behaviour = Behaviour.of(model, [model.example, *first])
        how = self.command, self.call.settings, _versions(), model.device.type
        run = digest(what, how, model.architecture, data and data.fingerprint)
        return Journal(self.out, run, behaviour)

    def engine(self, data: Dataset, metrics: Sequence[Metric], mode: str) -> Engine:
        return Engine(self.model, data, metrics, mode=mode, seed=self.seed, journal=self.journal)

    def note(self, *notes: str) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                progress.say(note)

    def skip(self, section: str, reason: str) -> None:
        self._skipped.setdefault(section, reason)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started

    @contextmanager
    def optional(self, section: str) -> Iterator[None]:
        """What the model or data lacks costs this section only."""
        try:
            yield
        except Unsupported as reason:
            self.skip(section, str(reason))

    def section(self, name: str, kind: type[T], compute: Callable[[], T]) -> T | None:
        """A section that one process computes in one piece, unless the journal has it."""
        if name in self.journal.entries:
            return decode(kind, self.journal.entries[name])
        with self.optional(name), self.timed(name):
            if workers.rank() == 0:
                self.journal.add(name, encode(result := compute()))
                return result
        return None

    def announce(self, sections: dict[str, Any]) -> dict[str, Any]:
        """Say the leading finding of `sections` now, and hand them on."""
        if progress.is_shown():
            for topic, sentences in findings(self.results(sections)).items():
                if topic != "Beware":  # Doubts are said where they arise.
                    progress.say(f"Found: {sentences[0]}", bold=True)
        return sections

    def finish(self, **sections: Any) -> Results:
        results = workers.gather(self.results(sections))[0]
        if self.out and workers.rank() == 0:
            results.save(self.out)
        workers.gather(None)
        self.journal.discard()
        return results

    def results(self, sections: dict[str, Any]) -> Results:
        model = self.model
        spec = (self.data or model).spec  # The labels may settle the task.
        sanity = getattr(sections.get("ablation"), "sanity", None)
        run = Run(
            command=self.command,
            model=model.name,
            revision=model.revision,
            step=model.step,
            random_weights=model.random_weights,
            task=spec.task.name,
            task_reason=spec.task_reason or None,
            layout=model.layout,
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            seed=self.seed,
            versions=dict(_versions()),
            offers=_offers(model) if self.by_name else (),
            settings=self.call.settings,
            seconds=self._seconds,
            data=self.data.info if self.data else None,
            notes=(*self._notes, *map(str, sanity.doubts if sanity else ())),
        )
        skipped = {name: why for name, why in self._skipped.items() if not sections.get(name)}
        return Results(run=run, layers=model.layers, skipped=skipped, **sections)


@contextmanager
def running(
    command: str,
    model: Model,
    call: Call,
    opening: Callable[[Model, ModelOptions], Attached] = open_model,
) -> Iterator[Job]:
    with started(command, call) as out:
        job = opened(command, model, call, opening)
        with exclusive(out) if out else nullcontext():
            yield job


@contextmanager
def started(command: str, call: Call) -> Iterator[Path | None]:
    """Check what needs no model, and join the other processes. Yields the folder for results."""
    options = call.options
    DataOptions(**select_options(options, DataOptions))
    out = Path(options["out"]) if options.get("out") else None
    rewrites = command == "prune" or options.get("save")
    if rewrites and options.get("distributed") and workers.launched():
        raise HeadgaugeError("A model is rewritten by one process; start this without a launcher.")
    for data in (options.get("data"), options.get("eval_data")):
        check_exists(data)
    if out:
        check_output(out, options)
    with ExitStack() as stack:
        with progress.shown(options.get("progress", False)):
            stack.enter_context(workers.joined(options.get("distributed", False)))
        stack.enter_context(progress.shown(options.get("progress", False) and not workers.rank()))
        stack.enter_context(matmul_precision(tf32=options.get("tf32", False)))
        yield out


def opened(
    command: str,
    model: Model,
    call: Call,
    opening: Callable[[Model, ModelOptions], Attached] = open_model,
) -> Job:
    options = call.options
    began, wanted = time.perf_counter(), select_options(options, ModelOptions)
    if isinstance(model, str | os.PathLike):
        progress.say(f"Loading {model}")
        if workers.count() > 1 and str(wanted.get("device")) in ("cuda", "auto"):
            gpus = torch.cuda.device_count()
            wanted["device"] = f"cuda:{workers.local_rank() % gpus}" if gpus else "cpu"
    with matmul_precision(tf32=False):  # The proofs need every digit.
        attached = opening(model, wanted)
    n_heads = sum(len(site.heads) for site in attached.sites)
    progress.say(f"{n_heads} heads in {len(attached.sites)} layers; layout: {attached.layout}.")
    if attached.spec.task_reason:
        progress.say(f"Task: {attached.spec.task}, since {attached.spec.task_reason}.")
    job = Job(
        command=command,
        model=attached,
        call=call,
        data_options=DataOptions(**select_options(options, DataOptions)),
        out=Path(options["out"]) if options.get("out") else None,
        by_name=isinstance(model, str | os.PathLike),
        _seconds={"load": time.perf_counter() - began},
    )
    job.note(*attached.notes)
    if edited := edited_heads(attached.module):
        job.note(
            f"Edits of {short_list(edited)} are in force. They count in all that is measured on "
            "data, and not in what is read from the weights."
        )
    return job


def _offers(model: Attached) -> tuple[str, ...]:
    possible = {
        "audit": True,
        "explain": True,
        "trace": "tap" not in model.lacks and bool(usable_names(model.spec)),
        "prune": not model.lacks.keys() & {"tap", "cut"},
    }
    return tuple(command for command, can in possible.items() if can)


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers")}
    return {"headgauge": __version__, "python": platform.python_version(), **libraries}
