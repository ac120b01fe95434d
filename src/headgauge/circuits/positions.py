"""Patching each head at each position alone.

One batch holds many copies of one prompt, each patched elsewhere. In a causal model the copies
share all that comes before their patch, so that is computed once.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.ablation.slopes import why_no_gradient
from headgauge.batch import Batch, Inputs
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import head_points
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.variants.edits import Edit
from headgauge.engine.variants.variant import INTACT, Variant
from headgauge.errors import CheckFailed
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations
from headgauge.progress import track
from headgauge.tolerances import pass_tolerance

Place = tuple[int, int, int]  # A layer, a unit in it, and a position.
Tables = tuple[Float[np.ndarray, "head seq"], ...]
_MUCH_WORK = 1e11  # Weights times positions times heads; below it, every patch is exact.
_FIRST_ROWS = 4
_CLOSE, _SMALL = 5e-4, 1e-2  # Shares of the gap between the prompts and their counterfactuals.


def by_position(engine: Engine, ids: Sequence[int], gap: float) -> tuple[Tables, Tables]:
    """The mean damage for each layer, and on how many rows each was measured exactly.

    Most patches change next to nothing, and their gradient says how little. On a large task, a
    small patch is no longer run once the gradient has foretold it closely on its first rows.
    """
    model, lengths, n_scored = engine.model, dict[int, int](), 0.0
    totals, errors = defaultdict[Place, float](float), defaultdict[Place, list[float]](list)
    n_foretold = Counter[Place]()
    size = sum(weight.numel() for weight in model.module.parameters())
    work = size * sum(engine.data.lengths[i] for i in ids) * len(engine.heads)
    helped = work > _MUCH_WORK and not why_no_gradient(
        engine, engine.heads, engine.masks[0], ids[0]
    )
    with model.evaluating(), track("Patching by position", len(ids)) as advance:
        for example in ids:
            row = engine.data.batch([example])
            own, donors = (_outputs(engine, inputs) for inputs in (row.inputs, row.counterfactual))
            lengths = {i: max(z.shape[1], lengths.get(i, 0)) for i, z in own.items()}
            slopes = _slopes(engine, example, donors) if helped else {}
            places: dict[int, list[list[int]]] = {layer: [] for layer in own}
            for layer, z in own.items():
                for unit, position in (z != donors[layer]).any(3)[0].T.nonzero().tolist():
                    place = layer, unit, position
                    if helped and _foretold(slopes[place], errors[place], abs(gap)):
                        totals[place] += slopes[place] + float(np.mean(errors[place]))
                        n_foretold[place] += 1
                    else:
                        places[layer].append([unit, position])
            changes, count = _changes(engine, example, places, donors, advance)
            if changes and not totals:
                _check(engine, row, donors, changes)
            for place, change in changes.items():
                totals[place] += change
                errors[place].append(change - slopes.get(place, 0))
            n_scored += count
    sign = -1 if engine.metrics[0].info.higher_is_better else 1
    means = {place: 0.0 + sign * total / n_scored for place, total in totals.items()}
    n_exact = {place: len(ids) - n for place, n in n_foretold.items()}
    return _tables(engine, lengths, means, 0), _tables(engine, lengths, n_exact, len(ids))


def _foretold(slope: float, errors: Sequence[float], gap: float) -> bool:
    close = len(errors) >= _FIRST_ROWS and max(map(abs, errors)) < _CLOSE * gap
    return close and abs(slope) < _SMALL * gap


def _tables(
    engine: Engine, lengths: Mapping[int, int], values: Mapping[Place, float], otherwise: float
) -> Tables:
    sites, tables = engine.model.sites, []
    for layer, site in enumerate(sites):
        tables.append(np.full((site.layer.n_heads, lengths.get(layer, 0)), np.nan))
        tables[-1][list(site.heads)] = otherwise
    for (layer, unit, position), value in values.items():
        tables[layer][sites[layer].heads[unit], position] = value
    return tuple(tables)


def _slopes(engine: Engine, example: int, donors: Mapping[int, Activations]) -> dict[Place, float]:
    """What each patch does to the example's sum, to first order."""
    run = engine.runner.on(engine.data.batch([example]))
    gradients = run.gradients(
        lambda output: run.score(output)[0, 0, 0], points=[*map(Point, donors)]
    )
    return {
        (point.layer, unit, position): change
        for point, uses in gradients.at.items()
        for position, by_unit in enumerate(uses[0].effect_of(donors[point.layer])[0].tolist())
        for unit, change in enumerate(by_unit)
    }


def _outputs(engine: Engine, inputs: Inputs | None) -> dict[int, Activations]:
    assert inputs is not None
    seen: dict[int, Activations] = {}
    run = engine.runner.on_inputs(inputs)
    run.watch(head_points(engine.model), lambda point, z: seen.update({point.layer: z.clone()}))
    return seen


def _edits(layer: int, places: Sequence[Sequence[int]], donor: Tensor, n_rows: int) -> Variant:
    """Row `i` is patched at `places[i]`, a unit and a position."""
    chosen = defaultdict[int, Tensor](lambda: torch.zeros(n_rows, donor.shape[1], dtype=torch.bool))
    for row, (unit, position) in enumerate(places):
        chosen[unit][row, position] = True
    return Variant([Edit(Point(layer), (u,), donor[:, :, u, None], at) for u, at in chosen.items()])


def _changes(
    engine: Engine,
    example: int,
    places: Mapping[int, list[list[int]]],
    donors: Mapping[int, Activations],
    advance: Callable[[float], None],
) -> tuple[dict[Place, float], float]:
    """In the example's sum, with its number of scored positions."""

    def work(copies: Batch) -> tuple[dict[Place, float], float]:
        changes: dict[Place, float] = {}
        run = engine.runner.on(copies)
        intact = run.sums()[0, 0]
        for layer, own in places.items():
            for start in range(0, len(own), len(copies)):
                some = own[start : start + len(copies)]
                sums = run.sums(_edits(layer, some, donors[layer], len(copies)))[0, 0]
                keys = [(layer, unit, position) for unit, position in some]
                changes |= zip(keys, (sums - intact).tolist(), strict=False)
            advance(1 / len(places))
        return changes, float(run.scorer.counts[0, 0])

    most = max(statistics.median_low(map(len, places.values())), 1)
    room = len(engine.plan([example] * most)[0])
    n_copies = math.ceil(most / math.ceil(most / room))
    return next(Passes(engine.data, ()).parts(work, [example] * n_copies))


def _check(
    engine: Engine, row: Batch, donors: Mapping[int, Activations], changes: Mapping[Place, float]
) -> None:
    """The largest change of the first layer in which there is any, by a plain forward pass."""
    layer, *place = largest = min(changes, key=lambda at: (at[0], -abs(changes[at])))
    plain = Runner(engine.model, engine.metrics)
    run = plain.on(row)
    intact, patched = (
        float(run.sums(edits)[0, 0, 0])
        for edits in (INTACT, _edits(layer, [place], donors[layer], 1))
    )
    error = abs(patched - intact - changes[largest])
    if error > 5 * pass_tolerance(engine.model.dtype) * max(abs(intact), abs(patched), 1):
        raise CheckFailed(f"A patch at one position is {error:.1g} away from a plain forward pass.")
