"""What one backward pass says of every head's ablation, for each example."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.scheduling.journal import digest
from headgauge.engine.scheduling.schedule import Piece, Work, complete
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.variants.edits import head_units
from headgauge.errors import cause, is_out_of_memory
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point


@dataclass(frozen=True, eq=False)
class Slopes:
    """Sums over each example's scored positions. `changes` are those of the first metric, to first
    order: the gradient at a head's output, times what ablating it changes there."""

    counts: Float[np.ndarray, " example"]
    intact: Float[np.ndarray, "metric example"]
    changes: Float[np.ndarray, "head example"]


def is_differentiable(model: Attached, data: Dataset, metric: Metric) -> bool:
    """Whether a built-in metric has a gradient at the intact model. It needs no `Engine`."""
    flat = metric.info.name == "accuracy" or metric.is_distance
    if flat or metric.needs_whole_output or "tap" in model.lacks:
        return False
    try:
        run = Runner(model).on_inputs(model.example)
        run.gradients(lambda output: output.rows.nan_to_num(0, 0, 0).sum(), points=[Point(0)])
    except (RuntimeError, MemoryError):
        return False
    return True


def why_no_gradient(engine: Engine, heads: Sequence[Head], mask: str, example: int) -> str | None:
    """As a clause, from a trial on one example."""
    name = engine.metrics[0].info.name
    if "tap" in engine.model.lacks:
        return "the output of this model's heads cannot be reached"
    if engine.metrics[0].is_distance:
        return f"{name} is a distance from the intact model, and its gradient there is zero"
    try:
        _rows(engine, heads, mask, engine.data.batch([example]))
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return "a backward pass does not fit in memory"
        return f"no gradient of {name} reaches the heads ({cause(error)})"
    return None


def slopes(engine: Engine, heads: Sequence[Head], mask: str, ids: Sequence[int]) -> Slopes:
    """On one mask, for the examples `ids`."""
    places, name = {example: place for place, example in enumerate(ids)}, digest(heads, mask)
    lengths, first_head = engine.data.lengths, 1 + len(engine.metrics)
    work = Work(
        label="Gradients",
        extent=f"a backward pass on {len(ids):,} examples",
        pieces=[
            Piece(batch, (), f"{engine.key(batch)}:{name}", sum(lengths[i] for i in batch))
            for batch in engine.plan(ids, engine.budget // 2)
        ],
        run=lambda batch, _: iter([_rows(engine, heads, mask, batch)]),
        keep=lambda rows: rows.T,
        shape=(len(ids), first_head + len(heads)),
        place=lambda piece: [places[i] for i in piece.ids],
    )
    # A backward pass needs more memory, so what it learns of that must not halve other passes.
    rows = complete(work, Passes(engine.data, ()), engine.journal).T
    return Slopes(rows[0], rows[1:first_head], rows[first_head:])


def _rows(
    engine: Engine, heads: Sequence[Head], mask: str, batch: Batch
) -> Float[Tensor, "row example"]:
    """The fields of `Slopes`, one below the other."""
    model = engine.model
    run = engine.runner.on(replace(batch, masks={mask: batch.masks[mask]}))
    scorer = run.scorer
    intact: list[Tensor] = []

    def objective(output: Output) -> Tensor:
        sums = scorer.sums(output, output)[:, 0]
        intact.extend(sums.detach())
        return sums[0].sum()

    with model.evaluating():
        edits = engine.replacement.on(run)(tuple(heads)).edits
        gradients = run.gradients(objective, points=list(head_units(model, heads)))
    changes: dict[Head, Tensor] = {}
    for point, uses in gradients.at.items():
        effects = []
        for use, at_use in enumerate(uses):
            ablated = at_use.activation
            for edit in edits:
                if edit.point in (point, point._replace(use=use)):
                    ablated = edit(ablated)
            effects.append(at_use.effect_of(ablated).sum(1).T)
        # An estimate that is off costs precision and not truth, so one that is lost may be zero.
        by_head = torch.stack(effects).sum(0).cpu().nan_to_num(0, 0, 0)
        for number, effect in zip(model.sites[point.layer].heads, by_head, strict=True):
            changes[Head(point.layer, number)] = effect
    rows = [scorer.counts[0], *intact, *(changes[head] for head in heads)]
    return torch.stack([row.cpu().double() for row in rows])
