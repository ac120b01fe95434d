"""Estimates every head's ablation on each example, from one backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.gradients import PointGradient
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.scheduling.journal import digest
from headgauge.engine.scheduling.schedule import Piece, Work, complete
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.edits import Edit, head_units
from headgauge.errors import first_line, is_out_of_memory
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point


@dataclass(frozen=True, eq=False)
class Slopes:
    """Holds what the backward passes gave, summed over each example's scored positions.

    `changes` are those of the first metric, to first order: the gradient at a head's output, times
    what ablating the head changes there. `work` is the same for a second way of ablating.
    """

    counts: Float[np.ndarray, " example"]  # Of the scored positions.
    intact: Float[np.ndarray, "metric example"]
    changes: Float[np.ndarray, "head example"]
    work: Float[np.ndarray, "head_or_none example"]

    def of_work(self) -> "Slopes":
        return replace(self, changes=self.work)

    @property
    def intact_totals(self) -> Totals:
        """Returns the totals of the intact model, for each metric."""
        intact = torch.from_numpy(self.intact)
        return Totals(reduce_examples(intact, intact, torch.from_numpy(self.counts)).numpy())


def scored_counts(engine: Engine, mask: str, ids: Sequence[int]) -> Float[np.ndarray, " example"]:
    """Returns the `counts` that `slopes` would give, without running the model."""
    counts = np.array([float(engine.data.get(i).masks[mask].sum()) for i in ids])
    scores_whole_examples = all(metric.all_or_nothing for metric in engine.metrics)
    return np.minimum(counts, 1) if scores_whole_examples else counts


def is_differentiable(model: Attached, data: Dataset, metric: Metric) -> bool:
    """Tells whether a built-in metric has a gradient at the intact model, without an `Engine`."""
    is_flat = metric.info.name == "accuracy" or metric.is_distance
    if is_flat or metric.needs_whole_output or "tap" in model.lacks:
        return False
    try:
        run = Runner(model).on_inputs(model.example)
        run.gradients(lambda output: output.rows.nan_to_num(0, 0, 0).sum(), points=[Point(0)])
    except (RuntimeError, MemoryError):
        return False
    return True


def why_no_gradient(engine: Engine, heads: Sequence[Head], mask: str, example: int) -> str | None:
    """Tries a backward pass on one example. Returns why it fails, as a clause, or else None."""
    name = engine.metrics[0].info.name
    if "tap" in engine.model.lacks:
        return "the output of this model's heads cannot be reached"
    if engine.metrics[0].is_distance:
        return f"{name} is a distance, whose gradient is zero at the model that it is taken from"
    try:
        _stacked_slopes([engine], heads, mask, engine.data.batch([example]))
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return "a backward pass does not fit in memory"
        return f"no gradient of {name} reaches the heads ({first_line(error)})"
    return None


def slopes(
    engine: Engine,
    heads: Sequence[Head],
    mask: str,
    ids: Sequence[int],
    work_engine: Engine | None = None,
) -> Slopes:
    """Makes a backward pass on the examples `ids`, scored on one mask.

    The same pass serves a `work_engine`, which ablates in another way.
    """
    engines = [engine, work_engine] if work_engine else [engine]
    index_of = {example: index for index, example in enumerate(ids)}
    heads_key = digest(heads, mask, len(engines))
    pieces = []
    for batch_ids in engine.plan(ids, engine.budget // 2):
        n_positions = sum(engine.data.lengths[i] for i in batch_ids)
        pieces.append(Piece(batch_ids, (), f"{engine.key(batch_ids)}:{heads_key}", n_positions))
    first_head_row = 1 + len(engine.metrics)
    work = Work(
        label="Gradients",
        extent=f"a backward pass on {len(ids):,} examples",
        pieces=pieces,
        run=lambda batch, _: iter([_stacked_slopes(engines, heads, mask, batch)]),
        keep=lambda rows: rows.T,
        shape=(len(ids), first_head_row + len(engines) * len(heads)),
        place=lambda piece: [index_of[i] for i in piece.ids],
    )
    # A backward pass needs more memory than others. With passes of its own, its running out of
    # memory does not halve their batches.
    rows = complete(work, Passes(engine.data, ()), engine.journal).T
    changes, of_work = np.split(rows[first_head_row:], [len(heads)])
    return Slopes(counts=rows[0], intact=rows[1:first_head_row], changes=changes, work=of_work)


def _stacked_slopes(
    engines: Sequence[Engine], heads: Sequence[Head], mask: str, batch: Batch
) -> Float[Tensor, "row example"]:
    """Returns the fields of `Slopes` for one batch, one below the other."""
    model = engines[0].model
    run = engines[0].runner.on(replace(batch, masks={mask: batch.masks[mask]}))
    intact: list[Tensor] = []

    def objective(output: Output) -> Tensor:
        sums = run.scorer.sums(output, output)[:, 0]
        intact.extend(sums.detach())
        return sums[0].sum()

    with model.evaluating():
        variants = [engine.replacement.on(run)(tuple(heads)) for engine in engines]
        gradients = run.gradients(objective, points=list(head_units(model, heads)))
    rows = [run.scorer.counts[0], *intact]
    for variant in variants:
        changes: dict[Head, Tensor] = {}
        for point, uses in gradients.at.items():
            effects = _first_order_effects(point, uses, variant.edits)
            for number, effect in zip(model.sites[point.layer].heads, effects, strict=True):
                changes[Head(point.layer, number)] = effect
        rows += [changes[head] for head in heads]
    return torch.stack([row.cpu().double() for row in rows])


def _first_order_effects(
    point: Point, uses: Sequence[PointGradient], edits: Sequence[Edit]
) -> Float[Tensor, "unit example"]:
    """Adds up the effect of the edits at one point, over positions and over each use of it."""
    effects = []
    for use, at_use in enumerate(uses):
        ablated = at_use.activation
        for edit in edits:
            if edit.point in (point, point._replace(use=use)):
                ablated = edit(ablated)
        effects.append(at_use.effect_of(ablated).sum(1).T)
    # An estimate that is off costs precision and not truth, so one that is lost may be zero.
    return torch.stack(effects).sum(0).cpu().nan_to_num(0, 0, 0)
