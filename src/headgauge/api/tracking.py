"""The audit over the course of training."""

import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from headgauge import progress
from headgauge.api.calls import Call, documented
from headgauge.api.job import Job, opened, started
from headgauge.api.sections import Audit, MetricChoice, Prepared
from headgauge.data.read import Data
from headgauge.engine.scheduling import workers
from headgauge.engine.scheduling.journal import digest, exclusive
from headgauge.errors import HeadgaugeError
from headgauge.files import PathLike
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.loading.checkpoint import fill, read_checkpoint
from headgauge.models.loading.opening import Model, open_model, reattach
from headgauge.models.loading.series import Checkpoint, in_order
from headgauge.options import CompareOptions, Mode, ModelOptions, select_options
from headgauge.probes.events import events
from headgauge.report.results import Results
from headgauge.results.codec import decode, encode
from headgauge.results.columns import numeric_columns
from headgauge.results.series import Series


@documented
def track(
    model: Model,
    checkpoints: PathLike | Iterable[PathLike] | None = None,
    data: Data | None = None,
    *,
    revision: str | Iterable[str] | None = None,
    mode: Mode = "zero",
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    probes: Data | None = None,
    markers: Mapping[str, int] | None = None,
    probe_batches: int | None = None,
    skip_probe: bool = False,
    fold_norms: bool = False,
    exact: int | None = None,
    **options: Unpack[CompareOptions],
) -> Results:
    """An audit of each checkpoint on the same examples, and when each role formed.

    `checkpoints` are files or patterns. Instead, `revision` may list revisions on the hub, or
    `model` be a trainer's folder of checkpoint-N folders. The other sections of the results are
    those of the last step. With `out`, a rerun measures only new checkpoints.
    """
    checkpoints, revision = _listed(checkpoints), _listed(revision)
    call = Call.of(track, locals())
    asked = Audit(**select_options(call.options, Audit))
    with started("track", call) as out:
        reading: dict[str, Any] = {"key": options.get("ckpt_key"), "trust": options.get("trust")}
        by_step, skipped = in_order(model, checkpoints, revision, **reading)
        tracker, audits = _Tracker(model, data, asked, call, out), dict[int, Results]()
        with exclusive(out) if out else nullcontext():
            for reason in skipped.values():
                progress.say(f"Skipped: {reason}")
            for number, (step, checkpoint) in enumerate(by_step.items(), 1):
                progress.say(f"Step {step:,} ({number} of {len(by_step)}): {checkpoint.name}")
                if isinstance(audit := tracker.audit(step, checkpoint), str):
                    skipped[checkpoint.name] = audit
                    progress.say(f"Skipped: {audit}")
                else:
                    audits = {at: _lightened(own) for at, own in audits.items()} | {step: audit}
                gc.collect()  # Models hold cycles, and the next must not be loaded beside this one.
            if not audits:
                raise HeadgaugeError(f"No checkpoint can be used. {next(iter(skipped.values()))}")
            results = _joined(audits, by_step, skipped, tracker)
            if out and workers.rank() == 0:
                results.save(out)
            return results


def _listed(given: Any) -> list[str]:
    one = isinstance(given, str | os.PathLike)
    return [*map(os.fspath, [given] if one else given or ())]


@dataclass
class _Tracker:
    model: Model
    data: Data | None
    asked: Audit
    call: Call
    out: Path | None
    prepared: Prepared | None = None
    first: Results | None = None  # What was known of the first checkpoint before measuring.

    def audit(self, step: int, checkpoint: Checkpoint) -> Results | str:
        """Or why the checkpoint cannot be used. What is wrong with the data is raised."""
        try:
            with progress.shown(progress.is_shown() and self.first is None):
                job = self._opened(step, checkpoint)
        except HeadgaugeError as error:
            return str(error)
        if self.prepared is None or self.first is None:
            self.prepared, self.first = self.asked.prepare(job, self.data), job.results({})
        if job.model.layers != self.first.layers:
            return f"{checkpoint.name} has other heads than the first checkpoint."
        try:
            return self._measured(job, self.prepared)
        except HeadgaugeError as error:
            return f"{checkpoint.name}: {error}"

    def _opened(self, step: int, checkpoint: Checkpoint) -> Job:
        shared = {
            k: v for k, v in self.call.options.items() if k not in ("checkpoints", "revision")
        }
        folder = self.out and self.out / "steps" / str(step)
        call = Call(
            checkpoint.options
            | {k: v for k, v in shared.items() if v is not None}
            | {"out": folder}
        )
        return opened("track", checkpoint.model or self.model, call, _open)

    def _measured(self, job: Job, prepared: Prepared) -> Results:
        """The step's journal is kept, so that a later run finds the whole audit in it."""
        with exclusive(job.out) if job.out else nullcontext(), progress.without_notices():
            job = job.on(prepared.main, resumable=True)
            key = digest("audit", [probes.data.fingerprint for probes in prepared.plan.sets])
            if key in job.journal.entries:
                return decode(Results, job.journal.entries[key])
            results = workers.gather(job.results(self.asked.measure(job, prepared)))[0]
            job.journal.add(key, encode(results))
            return results


def _open(model: Model, options: ModelOptions) -> Attached:
    """A module of the caller's is left alone: the weights go into a copy."""
    if isinstance(model, str | os.PathLike):
        return open_model(model, options)
    rest: Any = {key: value for key, value in options.items() if not key.startswith("ckpt")}
    given, path = open_model(model, rest), Path(options["ckpt"] or "")
    state, _ = read_checkpoint(path, key=options.get("ckpt_key"), trust=options.get("trust", False))
    fill(module := independent_copy(given.module), state, path)
    return reattach(given, module)


def _lightened(audit: Results) -> Results:
    """Without what is shown only for the last step."""
    return replace(audit, pattern_examples=None, prompts=None)


def _joined(
    audits: Mapping[int, Results],
    by_step: Mapping[int, Checkpoint],
    skipped: dict[str, str],
    tracker: _Tracker,
) -> Results:
    steps, every = tuple(audits), [*audits.values()]
    last, tables, first = every[-1], [*map(numeric_columns, every)], tracker.first
    assert first
    nothing = tuple(np.full(layer.n_heads, np.nan) for layer in last.layers)
    names = dict.fromkeys(name for table in reversed(tables) for name in table)
    series = Series(
        steps=steps,
        checkpoints=tuple(by_step[step].name for step in steps),
        measures={name: tuple(table.get(name, nothing) for table in tables) for name in names},
        baseline=np.array([a.ablation.baseline if a.ablation else np.nan for a in every]),
        probe_baselines={name: _on_probe(every, name) for name in last.probes or ()},
        roles=tuple(dict(audit.roles.items()) if audit.roles else {} for audit in every),
        events=events(steps, every),
        last={"model": last.run.model} | {k: str(v) for k, v in by_step[steps[-1]].options.items()},
        skipped=skipped,
    )
    is_named = isinstance(tracker.model, str | os.PathLike)
    run = replace(
        last.run,
        model=str(tracker.model) if is_named else last.run.model,
        step=steps[-1],
        settings=tracker.call.settings,
        seconds={key: sum(a.run.seconds.get(key, 0) for a in every) for key in last.run.seconds},
        notes=tuple(dict.fromkeys((*first.run.notes, *last.run.notes))),
    )
    return replace(last, run=run, series=series, skipped=first.skipped | last.skipped)


def _on_probe(audits: Sequence[Results], name: str) -> np.ndarray:
    return np.array([audit.probes[name].baseline if audit.probes else np.nan for audit in audits])
