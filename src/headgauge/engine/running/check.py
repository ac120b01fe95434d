"""Finds the fastest way to run that agrees with a plain forward pass on each example alone.

Every shortcut that the run will take is tried on a batch in which it is in force.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import reached_layers
from headgauge.engine.running.batching import Batching, trial_batches
from headgauge.engine.running.fit import fitted
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.running.runner import Runner
from headgauge.engine.running.shortcuts import Shortcuts
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.variants.replacement import Group, Replacement
from headgauge.errors import (
    MODEL_CODE_ERRORS,
    CheckFailed,
    HeadgaugeError,
    first_line,
    is_out_of_memory,
)
from headgauge.heads import Head
from headgauge.models.attached.capabilities import Origin
from headgauge.models.attached.model import Attached
from headgauge.progress import say
from headgauge.spelling import option
from headgauge.tolerances import pass_tolerance, relative_error

_ROWS_COMPARED = 32


@dataclass(frozen=True, eq=False)
class Checked:
    """Holds a runner, and the way of batching under which it passed the check."""

    runner: Runner
    batching: Batching
    reached: list[int]  # The layers that this data runs through.
    error: float  # The largest difference in a metric from a plain forward pass.


def checked_runner(
    model: Attached,
    data: Dataset,
    metrics: Sequence[Metric],
    mode: str,
    kernel: str,
    earlier: Runner | None = None,
) -> Checked:
    """Tries the freest batching first, and under each the most shortcuts first.

    The model must be in `evaluating` mode.
    """
    plain = Runner(model, metrics)
    if model.switch:
        return Checked(plain, Batching.PADDED, list(range(len(model.sites))), float("nan"))
    batchings = list(Batching)
    if not fitted(model, data).spec.takes_padding and len(set(data.shapes)) > 1:
        batchings.remove(Batching.PADDED)
    plan = data.plan(position_budget(model))
    trials_under = functools.cache(lambda batching: trial_batches(data, batching.split(data, plan)))
    reference = _Reference(plain, data, mode, first_example=trials_under(batchings[0])[0][-1])

    failure = ""
    for batching in batchings:
        trials = trials_under(batching)
        reference.prepare(trials)
        for runner in _candidates(plain, kernel, earlier):
            try:
                error = reference.largest_error(runner, trials)
            except (CheckFailed, MemoryError, *MODEL_CODE_ERRORS) as reason:
                if not is_out_of_memory(reason):
                    failure = first_line(reason)
                    continue
                if batching is Batching.ALONE:
                    raise
                failure = "two examples do not fit the device's memory"
                break
            if batching is not batchings[0]:
                say(f"A batch holds {batching.value}, since otherwise {failure}.")
            elif runner is plain:
                say(f"The fast path is not used on this model, since there {failure}.")
            return Checked(runner, batching, reference.reached, error)
    raise CheckFailed(f"The model differs from run to run on the same example: {failure}.")


def _candidates(plain: Runner, kernel: str, earlier: Runner | None) -> Iterator[Runner]:
    """Yields runners with fewer and fewer shortcuts."""
    if earlier and earlier.shortcuts.skip_rows and tuple(earlier.metrics) == tuple(plain.metrics):
        yield earlier
    resuming = Shortcuts(resume=True)
    on_kernel = replace(resuming, kernel=kernel)
    skipping = replace(on_kernel, skip_rows=True)
    choices = [skipping, on_kernel, resuming]
    if plain.model.spec.task.is_pooled:
        choices.insert(0, replace(skipping, first_position_only=True))
    for shortcuts in choices:
        try:
            yield Runner(plain.model, plain.metrics, shortcuts)
        except (RuntimeError, NotImplementedError) as error:  # As where packed copies do not fit.
            say(f"The kernel {kernel} cannot be set up ({first_line(error)}).")
    yield plain


@dataclass(frozen=True, eq=False)
class _Outcome:
    """Holds one example's mean scores and first output rows, under each trial group."""

    means: Float[Tensor, "group metric mask"]
    rows: Float[Tensor, "row width"]


class _Reference:
    """Holds what plain forward passes give on single examples, and compares runners with that."""

    def __init__(self, plain: Runner, data: Dataset, mode: str, first_example: int) -> None:
        self._plain = plain
        self._data = data
        try:
            self.reached = reached_layers(plain.model, data.batch([first_example]).inputs)
        except MODEL_CODE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            message = f"The model cannot run on {data.source} ({first_line(error)})."
            raise HeadgaugeError(message) from error
        self._replacement = Replacement.fitted(plain, mode, Passes(data, [(first_example,)]))
        self._groups = _trial_groups(plain.model, self.reached)
        self._expected: dict[int, _Outcome] = {}

    def prepare(self, trials: Sequence[tuple[int, ...]]) -> None:
        """Runs the last example of each trial batch alone."""
        for example in {ids[-1] for ids in trials} - self._expected.keys():
            self._expected[example] = self._outcome(self._plain, (example,))
            if not self._expected[example].means[0].isfinite().all():
                raise HeadgaugeError(
                    f"The intact model gives NaN or infinity on {self._data.source}; try "
                    f"{option('dtype', 'float32')}."
                )

    def largest_error(self, runner: Runner, trials: Sequence[tuple[int, ...]]) -> float:
        """Returns the largest difference in a metric, or raises if any is beyond rounding."""
        tolerance = pass_tolerance(runner.model.dtype)
        largest = 0.0
        for ids in trials:
            outcome = self._outcome(runner, ids)
            expected = self._expected[ids[-1]]
            gaps = (outcome.means - expected.means).abs().nan_to_num(0)
            bounds = 2 * tolerance * expected.means.abs().nan_to_num(0).clamp_min(1)
            row_error = relative_error(outcome.rows, expected.rows)
            largest = max(largest, float(gaps.max()))
            if not (gaps <= bounds).all() or not row_error <= tolerance:
                raise CheckFailed(
                    f"an example is {max(row_error, largest):.1g} away from a plain forward pass "
                    "on it alone"
                )
        return largest

    def _outcome(self, runner: Runner, ids: tuple[int, ...]) -> _Outcome:
        """Returns the outcome of the last example of the batch `ids`."""
        batch = self._data.batch(ids)
        run = runner.on(batch, on_trial=True)
        ablated = self._replacement.on(run)
        n_scored = batch.scored.reshape(len(batch), -1).sum(1)
        start = int(n_scored[:-1].sum())
        compared = slice(start, start + min(int(n_scored[-1]), _ROWS_COMPARED))
        means, rows = [], []
        for group in self._groups:
            output = run.output(ablated(group))
            means.append((run.score(output) / run.scorer.counts.clamp_min(1))[..., -1].cpu())
            rows.append(output.dense(compared).nan_to_num(0, 0, 0).cpu())
        if rows[0].ndim == 3:  # A row that spans the positions is as long as its batch.
            length = batch.row(len(batch) - 1).inputs["input_ids"].shape[1]
            rows = [row[:, :length] for row in rows]
        return _Outcome(torch.stack(means), torch.cat(rows))


def _trial_groups(model: Attached, reached: list[int]) -> list[Group]:
    """Returns half the heads of some layers, so that a fault cannot hide in a small effect."""
    # In a model from no table, any module may have side effects that a replay would lose.
    is_known = model.origin is Origin.TABLE
    layers = sorted({reached[len(reached) // 3], reached[-1]}) if is_known else reached
    return [(), *(tuple(Head(i, head) for head in model.sites[i].heads[::2]) for i in layers)]
