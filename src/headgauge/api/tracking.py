"""Defines `track`, which audits each checkpoint of a training run and joins the results."""

import gc
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from headgauge import progress
from headgauge.api.auditing import Auditor
from headgauge.api.calls import Request, public_function
from headgauge.api.job import Job
from headgauge.api.sections import MetricChoice, SweepInputs
from headgauge.api.starting import holding, open_job, results_folder, set_up_process
from headgauge.data.read import Data
from headgauge.engine.scheduling import workers
from headgauge.engine.scheduling.journal import digest
from headgauge.errors import HeadgaugeError
from headgauge.files import PathLike
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.loading.checkpoint import read_checkpoint
from headgauge.models.loading.filling import fill_from_trainer
from headgauge.models.loading.opening import Model, open_model, reattach
from headgauge.models.loading.series import Checkpoint, Checkpoints, in_order
from headgauge.options import CompareOptions, Mode, ModelOptions, select_options
from headgauge.probes.events import events
from headgauge.report.results import Results
from headgauge.results.codec import decode, encode
from headgauge.results.columns import numeric_columns
from headgauge.results.series import Series


@public_function
def track(
    model: Model,
    checkpoints: PathLike | Iterable[PathLike] | Mapping[int, PathLike] | None = None,
    data: Data | None = None,
    *,
    revision: str | Iterable[str] | Mapping[int, str] | None = None,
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
    """Audits each checkpoint of a training run on the same examples, and finds when roles formed.

    Name the checkpoints in one of three ways: as files or glob patterns in `checkpoints`, as a
    list of hub revisions in `revision`, or by giving a trainer's folder of `checkpoint-N` folders
    as the `model`. Each one's step is read from what it stores, or else from its name. Where that
    leaves a doubt, give `checkpoints` or `revision` as a dict from each step to its checkpoint.

    `results.series` has every measure at every step, and the other sections are those of the last
    step. With `out`, a second run measures only the checkpoints that are new.
    """
    checkpoints = _as_strings(checkpoints)
    revision = _as_strings(revision)
    request = Request.of(track, locals())
    auditor = Auditor(**select_options(request.options, Auditor))
    with set_up_process("track", request):
        key, trust = options.get("ckpt_key"), options.get("trust", False)
        listed = in_order(model, checkpoints, revision, key=key, trust=trust)
        out = results_folder(request)
        with holding(out):
            results = _Tracker(model, data, auditor, request).run(listed)
            if out and workers.rank() == 0:
                results.save(out)
            return results


def _as_strings(one_or_many: Any) -> list[str]:
    """Returns the checkpoints as the command line gives them, where `100=a.pt` states a step."""
    if isinstance(one_or_many, Mapping):
        for step in one_or_many:
            if not isinstance(step, numbers.Integral) or int(step) < 0:
                raise HeadgaugeError(f"A step is a whole number from zero up, not {step!r}.")
        return [f"{int(step)}={os.fspath(path)}" for step, path in one_or_many.items()]
    if isinstance(one_or_many, str | os.PathLike):
        return [os.fspath(one_or_many)]
    return [os.fspath(item) for item in one_or_many or ()]


class _UnusableCheckpoint(Exception):
    """One checkpoint cannot be audited, though the others may be."""


@dataclass
class _Tracker:
    """Audits checkpoints one after another, on data that is read once, for the first of them."""

    model: Model
    data: Data | None
    auditor: Auditor
    request: Request
    inputs: SweepInputs | None = None
    # The first checkpoint's results before any measuring: its layers, and the notes on the data.
    opening_results: Results | None = None

    def run(self, listed: Checkpoints) -> Results:
        """Returns the last step's results, with the series of all steps that could be audited."""
        by_step, skipped = listed.by_step, dict(listed.skipped)
        for reason in skipped.values():
            progress.say(f"Skipped: {reason}")
        audits: dict[int, Results] = {}
        for number, (step, checkpoint) in enumerate(by_step.items(), 1):
            progress.say(f"Step {step:,} ({number} of {len(by_step)}): {checkpoint.name}")
            try:
                audit = self._audit(step, checkpoint)
            except _UnusableCheckpoint as reason:
                skipped[checkpoint.name] = str(reason)
                progress.say(f"Skipped: {reason}")
            else:
                if audits:  # Examples are shown for the last step only, so let the others go.
                    previous = max(audits)
                    audits[previous] = replace(
                        audits[previous], pattern_examples=None, prompts=None
                    )
                audits[step] = audit
            gc.collect()  # Models hold cycles, and the next must not be loaded beside this one.
        if not audits:
            tried = [skipped[checkpoint.name] for checkpoint in by_step.values()]
            raise HeadgaugeError(f"No checkpoint can be used. {[*tried, *skipped.values()][0]}")
        return self._joined([*audits.values()], _series(audits, by_step, skipped), listed.notes)

    def _audit(self, step: int, checkpoint: Checkpoint) -> Results:
        """Audits one checkpoint. A fault of the data is not the checkpoint's, and ends the run."""
        is_first = self.opening_results is None
        try:
            with progress.shown(progress.is_shown() and is_first):
                job = self._open(step, checkpoint)
        except HeadgaugeError as error:
            raise _UnusableCheckpoint(error) from error
        if self.inputs is None or self.opening_results is None:
            self.inputs = self.auditor.read_inputs(job, self.data)
            self.opening_results = job.results({})
        if job.model.layers != self.opening_results.layers:
            raise _UnusableCheckpoint(
                f"{checkpoint.name} has other heads than the first checkpoint."
            )
        try:
            return self._measure(job, self.inputs)
        except HeadgaugeError as error:
            raise _UnusableCheckpoint(f"{checkpoint.name}: {error}") from error

    def _open(self, step: int, checkpoint: Checkpoint) -> Job:
        """Returns the job of one step, which has a folder of its own for its journal."""
        options = dict(checkpoint.options)
        for name, value in self.request.options.items():
            if value is not None and name not in ("checkpoints", "revision"):
                options[name] = value
        out = results_folder(self.request)
        options["out"] = out / "steps" / str(step) if out else None
        return open_job("track", checkpoint.model or self.model, Request(options), _open_checkpoint)

    def _measure(self, job: Job, inputs: SweepInputs) -> Results:
        """Returns one step's audit, and leaves it in the step's journal for a later run to find."""
        with holding(job.out), progress.without_notices():
            job = job.with_data(inputs.main, resumable=True)
            key = digest("audit", [probe_set.data.fingerprint for probe_set in inputs.probes.sets])
            if key in job.journal.entries:
                return decode(Results, job.journal.entries[key])
            sections = self.auditor.measure(job, inputs)
            results = workers.gather(job.results(sections))[0]
            job.journal.add(key, encode(results))
            return results

    def _joined(self, audits: Sequence[Results], series: Series, notes: Sequence[str]) -> Results:
        """Returns the last audit with `series`, and the settings and times of the whole run."""
        opening, last = self.opening_results, audits[-1]
        assert opening
        seconds = {
            part: sum(audit.run.seconds.get(part, 0) for audit in audits)
            for part in last.run.seconds
        }
        run = replace(
            last.run,
            model=str(self.model) if isinstance(self.model, str | os.PathLike) else last.run.model,
            step=series.steps[-1],
            settings=self.request.settings,
            seconds=seconds,
            notes=tuple(dict.fromkeys((*notes, *opening.run.notes, *last.run.notes))),
        )
        return replace(last, run=run, series=series, skipped=opening.skipped | last.skipped)


def _open_checkpoint(model: Model, options: ModelOptions) -> Attached:
    """Opens the model with a checkpoint's weights. If the caller holds it, they go into a copy."""
    if isinstance(model, str | os.PathLike):
        return open_model(model, options)
    without_ckpt: Any = {
        name: value for name, value in options.items() if name not in ("ckpt", "ckpt_key")
    }
    original = open_model(model, without_ckpt)
    path = Path(options["ckpt"] or "")
    state, _ = read_checkpoint(path, key=options.get("ckpt_key"), trust=options.get("trust", False))
    module = independent_copy(original.module)
    fill_from_trainer(module, state, path)
    return reattach(original, module)


def _series(
    audit_by_step: Mapping[int, Results],
    checkpoint_by_step: Mapping[int, Checkpoint],
    skipped: dict[str, str],
) -> Series:
    steps = tuple(audit_by_step)
    audits = list(audit_by_step.values())
    last = audits[-1]
    last_options = checkpoint_by_step[steps[-1]].options
    return Series(
        steps=steps,
        checkpoints=tuple(checkpoint_by_step[step].name for step in steps),
        measures=_measures_by_step(audits),
        baseline=np.array([a.ablation.baseline if a.ablation else np.nan for a in audits]),
        probe_baselines={name: _probe_baselines(audits, name) for name in last.probes or ()},
        roles=tuple(dict(audit.roles.items()) if audit.roles else {} for audit in audits),
        events=events(steps, audits),
        last={"model": last.run.model} | {name: str(value) for name, value in last_options.items()},
        skipped=skipped,
    )


def _measures_by_step(audits: Sequence[Results]) -> dict[str, Any]:
    """Returns each measure of the heads at each step, with NaN where a step lacks it."""
    tables = [numeric_columns(audit) for audit in audits]
    not_measured = tuple(np.full(layer.n_heads, np.nan) for layer in audits[-1].layers)
    names = dict.fromkeys(name for table in reversed(tables) for name in table)
    return {name: tuple(table.get(name, not_measured) for table in tables) for name in names}


def _probe_baselines(audits: Sequence[Results], name: str) -> np.ndarray:
    return np.array([audit.probes[name].baseline if audit.probes else np.nan for audit in audits])
