"""Finds the vector by which each head is shifted, and draws random ones of the same size.

A vector's *size* is the length of what it adds to the residual stream. Its own length would depend
on the gauge.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import head_points
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations
from headgauge.steering.pairs import Pairs
from headgauge.steering.trials import Vectors


def mean_differences(engine: Engine, pairs: Pairs, rows: Sequence[int]) -> Vectors:
    """Returns each head's mean `z` on the goals less that on the starts, at scored positions."""

    def differences() -> dict[int, Tensor]:
        goals, starts = _means(engine, pairs.goals(rows)), _means(engine, pairs.starts(rows))
        return {layer: (goals[layer] - starts[layer]).float() for layer in goals}

    by_layer = engine.journal.stored("vectors", differences)
    return {
        Head(layer, number): vector
        for layer in sorted(by_layer)
        for number, vector in zip(engine.model.sites[layer].heads, by_layer[layer], strict=True)
    }


def _means(engine: Engine, ids: Sequence[int]) -> dict[int, Float[Tensor, "head d_head"]]:
    """Returns each layer's mean `z` over the scored positions."""
    points = [point for point in head_points(engine.model) if point.layer in engine.checked.reached]

    def totals_of(batch: Batch) -> list[tuple[int, Tensor, int]]:
        totals = []

        def add(point: Point, z: Activations) -> None:
            scored = z[batch.scored.to(z.device)].cpu().double()
            totals.append((point.layer, scored.sum(0), len(scored)))

        engine.runner.on(batch).watch(points, add)
        return totals

    sums: dict[int, Tensor] = {}
    counts: dict[int, int] = defaultdict(int)
    with engine.model.evaluating():
        for totals in engine.passes_over(ids).map(totals_of):
            for layer, total, count in totals:
                sums[layer] = sums.get(layer, 0) + total
                counts[layer] += count
    return {layer: sums[layer] / counts[layer] for layer in sums}


def on_random_heads(
    model: Attached, shifts: Vectors, vectors: Vectors, random: np.random.Generator
) -> Vectors:
    """Returns shifts of the same sizes on other heads, along those heads' own `vectors`.

    Each is in the nearest layer that has a head to spare, since the stream grows with depth, and a
    late layer's shift would wreck an early one. The result is empty if there are too few heads.
    """
    others = [head for head in vectors if head not in shifts and vectors[head].any()]
    if len(others) < len(shifts):
        return {}
    others = [others[place] for place in random.permutation(len(others))]
    drawn = {}
    for head, shift in shifts.items():
        distances = [abs(other.layer - head.layer) for other in others]
        other = others.pop(distances.index(min(distances)))
        drawn[other] = _resized(model, other, vectors[other], _size(model, head, shift))
    return drawn


def in_random_directions(model: Attached, shifts: Vectors, random: np.random.Generator) -> Vectors:
    """Returns shifts of the same sizes and heads, drawn evenly from what each head can write."""
    drawn = {}
    for head, shift in shifts.items():
        writer = _writer(model, head)
        in_stream = torch.from_numpy(random.standard_normal(writer.shape[1]))
        direction = in_stream @ torch.linalg.pinv(writer)
        drawn[head] = _resized(model, head, direction, _size(model, head, shift))
    return drawn


def _writer(model: Attached, head: Head) -> Float[Tensor, "d_head d_model"]:
    site = model.sites[head.layer]
    weight = model.reader(Point(head.layer)).read()[0].detach()
    by_head = weight.T.unflatten(0, (len(site.heads), site.d_head))
    return by_head[site.heads.index(head.number)].cpu().double()


def _size(model: Attached, head: Head, vector: Tensor) -> float:
    return float((vector.double() @ _writer(model, head)).norm())


def _resized(model: Attached, head: Head, vector: Tensor, size: float) -> Tensor:
    return (vector * size / (_size(model, head, vector) or 1)).float()
