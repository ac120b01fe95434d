"""Choosing the fastest way to run that agrees with a plain forward pass on each example alone.

Every shortcut that the run will take is tried on a batch in which it is in force.
"""

import enum
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch, Example
from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import reached_layers
from headgauge.engine.running.fit import fitted
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.running.runner import PlainRunner, ResumeRunner, Shortcuts, SwitchRunner
from headgauge.engine.scoring.metrics import Metric
from headgauge.engine.variants.replacement import Group, Replacement
from headgauge.errors import MISFITS, CheckFailed, HeadgaugeError, cause, is_out_of_memory
from headgauge.heads import Head
from headgauge.models.attached.capabilities import Origin
from headgauge.models.attached.model import Attached
from headgauge.progress import say
from headgauge.spelling import option
from headgauge.tolerances import relative_error

_ROWS_COMPARED = 32


class Batching(enum.Enum):
    """Which examples may share a batch."""

    PADDED = "any examples"
    SAME_SHAPE = "only examples of one length"
    ALONE = "one example"

    def split(self, data: Dataset, plan: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        if self is Batching.PADDED:
            return list(plan)
        if self is Batching.ALONE:
            return [(i,) for ids in plan for i in ids]
        resampled = data.get(0).counterfactual is not None

        def shapes(i: int) -> tuple[torch.Size, ...]:
            donor = data.get(i).counterfactual if resampled else None  # It is batched too.
            return (*data.shapes[i], *(tensor.shape for tensor in (donor or {}).values()))

        ordered = (sorted(ids, key=shapes, reverse=True) for ids in plan)
        return [tuple(alike) for ids in ordered for _, alike in itertools.groupby(ids, shapes)]


@dataclass(frozen=True, eq=False)
class Checked:
    runner: PlainRunner
    batching: Batching
    reached: list[int]  # The layers that this data runs through.
    error: float  # Largest difference in the metric from a plain forward pass.


@dataclass(frozen=True, eq=False)
class _Seen:
    """One example under each trial group."""

    means: Float[Tensor, "group metric mask"]
    rows: Float[Tensor, "row width"]


def checked_runner(
    model: Attached, data: Dataset, metrics: Sequence[Metric], mode: str, kernel: str
) -> Checked:
    """The model must be in `evaluating` mode."""
    if model.switch:
        every = list(range(len(model.sites)))
        return Checked(SwitchRunner(model, metrics), Batching.PADDED, every, float("nan"))
    plain, plan = PlainRunner(model, metrics), data.plan(position_budget(model))
    trials_of = functools.cache(lambda batching: _trials(data, batching.split(data, plan)))
    pads = fitted(model, data).spec.takes_padding or len({*data.shapes}) == 1
    batchings = [batching for batching in Batching if pads or batching is not Batching.PADDED]
    first = data.batch(trials_of(batchings[0])[0][-1:])
    try:
        reached = reached_layers(model, first.inputs)
    except MISFITS as error:
        if is_out_of_memory(error):
            raise
        raise HeadgaugeError(f"The model cannot run on {data.source} ({cause(error)}).") from error
    replacement = Replacement.fitted(model, mode, Passes(data, [first.ids]))
    observe = functools.partial(_observe, replacement, _trial_groups(model, reached))

    @functools.cache
    def alone(example: int) -> _Seen:
        seen = observe(plain, data.batch([example]))
        if not seen.means[0].isfinite().all():
            raise HeadgaugeError(
                f"The intact model gives NaN or infinity on {data.source}; try "
                f"{option('dtype', 'float32')}."
            )
        return seen

    tolerance, why = max(2e-4, 8 * torch.finfo(model.dtype).eps), ""
    for batching in batchings:
        trials = {ids: alone(ids[-1]) for ids in trials_of(batching)}
        for runner in _candidates(plain, kernel):
            try:
                gaps = [
                    _gap(observe(runner, data.batch(ids)), expected, tolerance)
                    for ids, expected in trials.items()
                ]
            except (CheckFailed, MemoryError, *MISFITS) as error:
                if not is_out_of_memory(error):
                    why = cause(error)
                    continue
                if batching is Batching.ALONE:
                    raise
                why = "two examples do not fit the device's memory"
                break
            if batching is not batchings[0]:
                say(f"A batch holds {batching.value}, since otherwise {why}.")
            elif runner is plain:
                say(f"The fast path is not used on this model, since there {why}.")
            return Checked(runner, batching, reached, max(gaps))
    raise CheckFailed(f"The model differs from run to run on the same example: {why}.")


def _gap(seen: _Seen, expected: _Seen, tolerance: float) -> float:
    gaps = (seen.means - expected.means).abs().nan_to_num(0)
    bounds = 2 * tolerance * expected.means.abs().nan_to_num(0).clamp_min(1)
    error = relative_error(seen.rows, expected.rows)
    if not (gaps <= bounds).all() or not error <= tolerance:
        worst = max(error, float(gaps.max()))
        raise CheckFailed(f"an example is {worst:.1g} away from a plain forward pass on it alone")
    return float(gaps.max())


def _candidates(plain: PlainRunner, kernel: str) -> Iterator[PlainRunner]:
    ladder = [Shortcuts(kernel, skip_rows=True), Shortcuts(kernel), Shortcuts()]
    if plain.model.spec.task.is_pooled:
        ladder.insert(0, Shortcuts(kernel, skip_rows=True, first_position_only=True))
    for shortcuts in ladder:
        try:
            yield ResumeRunner(plain.model, plain.metrics, shortcuts)
        except (RuntimeError, NotImplementedError) as error:  # As where packed copies do not fit.
            say(f"The kernel {kernel} cannot be set up ({cause(error)}).")
    yield plain


def _trials(data: Dataset, plan: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Batches of one or two examples. The last of each is the one that a shortcut could spoil."""
    tokens = data.get(0).inputs.get("input_ids")
    if tokens is None or tokens.ndim > 1:  # Pictures and sounds are slow to open.
        return [max(((ids[0], *ids[1:][-1:]) for ids in plan), key=lambda ids: _mixed(data, ids))]
    best: dict[str, tuple[int, tuple[int, ...]]] = {}
    strains: dict[tuple[int, ...], dict[str, int]] = {}
    for ids in plan:
        examples = {i: data.get(i) for i in ids}
        by_tokens = sorted(ids, key=lambda i: examples[i].inputs["input_ids"].tolist())
        neighbours = [sorted(pair, key=ids.index) for pair in itertools.pairwise(by_tokens)]
        for *others, own in [*neighbours, *([ids[0], i] for i in ids[1:]), ids[:1]]:
            if _scored(examples[own]).any():
                trial = (*others, own)
                strains[trial] = _strains([examples[i] for i in trial])
                strains[trial]["other rows"] = _mixed(data, trial)
                for name, size in strains[trial].items():
                    best[name] = max(best.get(name, (-1, ())), (size, trial), key=lambda b: b[0])
    trials: list[tuple[int, ...]] = []
    for name, (size, trial) in sorted(best.items()):
        if not trials or max(strains[other][name] for other in trials) < min(size, 2):
            trials.append(trial)
    return trials or [plan[0][:1]]


def _mixed(data: Dataset, ids: tuple[int, ...]) -> int:
    """Zero for one example, one for two, and more by how far the last is padded."""
    return len(ids) - 1 + data.lengths[ids[0]] - data.lengths[ids[-1]]


def _scored(example: Example) -> Tensor:
    return torch.stack(list(example.masks.values())).any(0).flatten()


def _strains(examples: Sequence[Example]) -> dict[str, int]:
    """How many positions of the last example each way of skipping rows would leave out."""
    scored = _scored(examples[-1]).nonzero()[:, 0]
    tokens = [example.inputs["input_ids"].tolist() for example in examples]
    return {
        "shared prefix": len(os.path.commonprefix(tokens)) * (len(examples) > 1),
        "unscored before": int(scored[-1]) + 1 - len(scored),
        "unscored after": len(_scored(examples[-1])) - 1 - int(scored[-1]),
    }


def _trial_groups(model: Attached, reached: list[int]) -> list[Group]:
    """Half the heads of a layer, so that a shortcut's fault cannot hide in a small effect."""
    # In a model from no table, any module may have side effects that a replay would lose.
    known = model.origin is Origin.TABLE
    layers = sorted({reached[len(reached) // 3], reached[-1]}) if known else reached
    return [(), *(tuple(Head(i, head) for head in model.sites[i].heads[::2]) for i in layers)]


def _observe(
    replacement: Replacement, groups: Sequence[Group], runner: PlainRunner, batch: Batch
) -> _Seen:
    """The mean scores and the first output rows of the batch's last example."""
    with runner.start(batch, on_trial=True) as run:
        scorer, ablating = run.scorer, replacement.on(batch)
        sizes = scorer.scored.reshape(len(batch), -1).sum(1)
        start = int(sizes[:-1].sum())
        shown = slice(start, start + min(int(sizes[-1]), _ROWS_COMPARED))
        means, rows = [], []
        for group in groups:
            output = run.output(ablating(group))
            sums = scorer.sums(output, run.intact)
            means.append((sums / scorer.counts.clamp_min(1))[..., -1].cpu())
            rows.append(output.dense(shown).nan_to_num(0, 0, 0).cpu())
    if rows[0].ndim == 3:  # A row that spans the positions is as long as its batch.
        rows = [row[:, : batch.row(len(batch) - 1).inputs["input_ids"].shape[1]] for row in rows]
    return _Seen(torch.stack(means), torch.cat(rows))
