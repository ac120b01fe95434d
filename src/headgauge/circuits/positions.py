"""Patches each head at each position alone, with its output on the row's counterfactual.

One batch holds many copies of one row, each patched elsewhere. In a causal model the copies share
all that comes before their patch, so that is computed once.

Most patches change next to nothing, and their gradient says how little. So on a large task a patch
is run on only as many rows as `run_until_settled` finds necessary.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headgauge.ablation.estimate import as_damage
from headgauge.ablation.estimator import Estimator, Table
from headgauge.ablation.slopes import scored_counts, why_no_gradient
from headgauge.batch import Batch, Inputs
from headgauge.data.showing import spelled
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import head_points, watch_each_use
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.variants.edits import Edit
from headgauge.engine.variants.variant import Variant
from headgauge.errors import CheckFailed
from headgauge.heads import Head, head_name
from headgauge.intervals import student_margin
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations
from headgauge.progress import progress_bar
from headgauge.tolerances import pass_tolerance

LayerTables = tuple[Float[np.ndarray, "head seq"], ...]
_MUCH_WORK = 1e11  # In weights times positions times heads. Below it, every patch is exact.
_FIRST_ROWS = 4
_CLOSE_ENOUGH = 5e-4  # As a share of the gap between the prompts and their counterfactuals.


class Place(NamedTuple):
    """Says where one patch is made. `unit` counts the heads that the layer still has."""

    layer: int
    unit: int
    position: int


class ByPosition(NamedTuple):
    """Holds the mean damage of each patch, and on how many rows it is exact."""

    damages: LayerTables
    n_exact: LayerTables
    tokens: dict[str, str]  # For each head, the token at which its largest patch does most.
    rows_align: bool  # Whether each position is the same place in every row and every layer.


def by_position(engine: Engine, ids: Sequence[int], gap: float) -> ByPosition:
    """Patches each head at each position of the rows `ids`.

    `gap` is how much the metric differs between the prompts and their counterfactuals.
    """
    with engine.model.evaluating(), progress_bar("Patching by position", len(ids)) as advance:
        use_gradient = _is_large(engine, ids) and not why_no_gradient(
            engine, engine.heads, engine.masks[0], ids[0]
        )
        patches = _Patches(engine, ids, advance, use_gradient=use_gradient)
        damages: dict[Place, float] = {}
        n_exact: dict[Place, float] = {}
        tokens: dict[str, str] = {}
        if patches.places:
            counts = scored_counts(engine, engine.masks[0], ids)
            random = np.random.default_rng(0)
            estimator = Estimator(patches.first_order, counts, patches.measure, random)
            differs = patches.differs[:, estimator.order]
            if use_gradient:
                run_until_settled(estimator, differs, _CLOSE_ENOUGH * abs(gap))
            else:
                estimator.measure_up_to(len(ids))
            mean_changes = estimator.changes().sum(1) / counts.sum()
            damage = as_damage(engine.metrics[0].info, mean_changes)
            n_estimated = (differs & ~estimator.is_measured).sum(1)
            damages = dict(zip(patches.places, damage, strict=True))
            n_exact = dict(zip(patches.places, len(ids) - n_estimated, strict=True))
            changes = np.where(differs, estimator.changes(), 0)
            ids_drawn = [ids[column] for column in estimator.order]
            tokens = _tokens_of_largest(engine, patches.places, mean_changes, changes, ids_drawn)
    return ByPosition(
        damages=patches.by_layer(damages, otherwise=0),
        n_exact=patches.by_layer(n_exact, otherwise=len(ids)),
        tokens=tokens,
        rows_align=patches.rows_align,
    )


def _tokens_of_largest(
    engine: Engine,
    places: Sequence[Place],
    mean_changes: Float[np.ndarray, " item"],
    changes: Table,
    ids: Sequence[int],
) -> dict[str, str]:
    """Returns for each head the token at its largest patch, in the row that adds most to that.

    Rows differ in their tokens and their lengths, so no one row can name the patches of all.
    """
    model = engine.model
    largest: dict[Head, int] = {}
    for item in np.argsort(-abs(mean_changes), kind="stable").tolist():
        layer, unit, _ = places[item]
        largest.setdefault(Head(layer, model.sites[layer].heads[unit]), item)
    tokens = {}
    for head, item in largest.items():
        if abs(mean_changes[item]) > 0:
            example = ids[int((changes[item] * np.sign(mean_changes[item])).argmax())]
            token_ids = _tokens_at(engine, head.layer, example)[places[item].position :][:1]
            for token in spelled(model.spec.tokenizer, token_ids):
                tokens[head_name(model.layers, head)] = token
    return tokens


def _tokens_at(engine: Engine, layer: int, example: int) -> Tensor:
    """Returns the ids of the tokens that are a layer's positions in one row."""
    inputs = engine.data.batch([example]).inputs
    stack = engine.model.sites[layer].architecture.stack
    if stack in ("dec", "cross") and "decoder_input_ids" in inputs:
        return inputs["decoder_input_ids"][0]
    return torch.empty(0) if stack == "vision" else inputs["input_ids"][0]


def _is_large(engine: Engine, ids: Sequence[int]) -> bool:
    n_weights = sum(weight.numel() for weight in engine.model.module.parameters())
    n_positions = sum(engine.data.lengths[i] for i in ids)
    return n_weights * n_positions * len(engine.heads) > _MUCH_WORK


def run_until_settled(
    estimator: Estimator, differs: Bool[np.ndarray, "item example"], tolerance: float
) -> None:
    """Doubles the exact rows of each patch until its mean is known to within `tolerance`.

    `differs` tells on which rows, in the estimator's order, a patch replaces anything. The other
    rows say nothing of how good its estimates are.
    """
    n_rows = _FIRST_ROWS
    unsettled = np.ones(estimator.n_items, bool)
    while unsettled.any():
        estimator.measure_up_to(np.where(unsettled, n_rows, 0))
        correction = estimator.correction()
        margin = student_margin(np.sqrt(correction.variance), correction.degrees_of_freedom)
        is_close = margin < tolerance * estimator.counts.sum()
        was_tried = (differs & estimator.is_measured).sum(1) >= _FIRST_ROWS
        unsettled = ~(is_close & was_tried) & (estimator.n_exact < estimator.n_examples)
        n_rows *= 2


class _Patches:
    """Lists the places at which any row differs from its counterfactual, and patches them.

    `differs` and `first_order` have a line for each of `places`, and a column for each of `ids`.
    """

    def __init__(
        self,
        engine: Engine,
        ids: Sequence[int],
        advance: Callable[[float], None],
        *,
        use_gradient: bool,
    ) -> None:
        self._engine = engine
        self._ids = ids
        self._advance = advance
        self._is_checked = False
        self._longest: dict[int, int] = defaultdict(int)  # The most positions, for each layer.
        self._lengths: set[int] = set()  # Of all rows, in all layers.
        by_row = [self._survey(example, use_gradient) for example in ids]
        self.places = sorted({place for estimates in by_row for place in estimates})
        self.rows_align = len(self._lengths) == 1 and not engine.data.spec.task.has_decoder
        self.differs = np.array([[place in row for row in by_row] for place in self.places])
        self.first_order = np.array([[row.get(p, 0.0) for row in by_row] for p in self.places])

    def measure(self, items: Sequence[int], columns: Sequence[int]) -> Table:
        """Returns the exact changes of some places on some rows."""
        changes = np.zeros((len(items), len(columns)))
        for i, column in enumerate(columns):
            to_run = self.differs[items, column]
            places = [self.places[item] for item in np.compress(to_run, items)]
            if places:
                changes[to_run, i] = self._run(self._ids[column], places)
            self._advance(1)
        return changes

    def by_layer(self, values: Mapping[Place, float], *, otherwise: float) -> LayerTables:
        """Lays values out by head and position. A head that the model has lost gets NaN."""
        sites = self._engine.model.sites
        tables = []
        for layer, site in enumerate(sites):
            table = np.full((site.layer.n_heads, self._longest[layer]), np.nan)
            table[list(site.heads)] = otherwise
            tables.append(table)
        for (layer, unit, position), value in values.items():
            tables[layer][sites[layer].heads[unit], position] = value
        return tuple(tables)

    def _survey(self, example: int, use_gradient: bool) -> dict[Place, float]:
        """Returns the places at which one row differs, each with its first-order change or zero."""
        engine = self._engine
        row = engine.data.batch([example])
        donors = _head_outputs(engine, row.counterfactual)
        effects = _first_order(engine, row, donors) if use_gradient else {}
        estimates = {}
        for point, z in _head_outputs(engine, row.inputs).items():
            layer = point.layer
            self._longest[layer] = max(self._longest[layer], z.shape[1])
            self._lengths.add(z.shape[1])
            for position, unit in (z != donors[point]).any(3)[0].nonzero().tolist():
                effect = effects[layer][position][unit] if use_gradient else 0.0
                estimates[Place(layer, unit, position)] = effect
        return estimates

    def _run(self, example: int, places: Sequence[Place]) -> list[float]:
        row = self._engine.data.batch([example])
        donors = _head_outputs(self._engine, row.counterfactual)
        changes = _exact_changes(self._engine, example, places, donors)
        if not self._is_checked:
            _check_against_plain_pass(self._engine, row, donors, changes)
            self._is_checked = True
        return [changes[place] for place in places]


def _head_outputs(engine: Engine, inputs: Inputs | None) -> dict[Point, Activations]:
    """Returns `z` for each use of each layer that the inputs reach."""
    assert inputs is not None  # Every row of a task has a counterfactual.
    outputs = {}

    def keep(point: Point, z: Activations) -> None:
        outputs[point] = z.clone()

    watch_each_use(engine.runner.on_inputs(inputs), head_points(engine.model), keep)
    return outputs


def _first_order(
    engine: Engine, row: Batch, donors: Mapping[Point, Activations]
) -> dict[int, list[list[float]]]:
    """Returns the gradient's estimate of each patch on one row, as `[layer][position][unit]`."""
    run = engine.runner.on(row)
    points = list(dict.fromkeys(Point(point.layer) for point in donors))
    gradients = run.gradients(lambda output: run.score(output)[0, 0, 0], points=points)
    estimates = {}
    for point, uses in gradients.at.items():
        of_layer = [donor for use, donor in donors.items() if use.layer == point.layer]
        effects = [use.effect_of(donor)[0] for use, donor in zip(uses, of_layer, strict=True)]
        # An estimate that is off costs precision and not truth, so one that is lost may be zero.
        estimates[point.layer] = torch.stack(effects).sum(0).nan_to_num(0, 0, 0).tolist()
    return estimates


def _patched(
    places: Sequence[Place], donors: Mapping[Point, Activations], n_copies: int
) -> Variant:
    """Returns the variant that patches copy `i` of a row at `places[i]`. All are in one layer."""
    of_layer = {point: donor for point, donor in donors.items() if point.layer == places[0].layer}
    length = next(iter(of_layer.values())).shape[1]
    positions_by_unit: dict[int, Tensor] = {}
    for copy, (_, unit, position) in enumerate(places):
        if unit not in positions_by_unit:
            positions_by_unit[unit] = torch.zeros(n_copies, length, dtype=torch.bool)
        positions_by_unit[unit][copy, position] = True
    return Variant(
        [
            Edit(point, (unit,), donor[:, :, unit, None], positions)
            for point, donor in of_layer.items()
            for unit, positions in positions_by_unit.items()
        ]
    )


def _exact_changes(
    engine: Engine, example: int, places: Sequence[Place], donors: Mapping[Point, Activations]
) -> dict[Place, float]:
    """Returns how each patch changes the metric, summed over one row's scored positions."""
    places_by_layer: dict[int, list[Place]] = defaultdict(list)
    for place in places:
        places_by_layer[place.layer].append(place)

    def patch_copies(copies: Batch) -> dict[Place, float]:
        run = engine.runner.on(copies)
        intact = run.sums()[0, 0]
        changes: dict[Place, float] = {}
        for in_layer in places_by_layer.values():
            for start in range(0, len(in_layer), len(copies)):
                in_pass = in_layer[start : start + len(copies)]
                sums = run.sums(_patched(in_pass, donors, len(copies)))[0, 0]
                changes.update(zip(in_pass, (sums - intact).tolist(), strict=False))
        return changes

    # A typical layer's patches are split evenly over as few passes as hold them.
    n_typical = statistics.median_low(len(in_layer) for in_layer in places_by_layer.values())
    n_fitting = len(engine.plan([example] * n_typical)[0])
    n_copies = math.ceil(n_typical / math.ceil(n_typical / n_fitting))
    # If memory runs out, the first part has fewer copies, and it still runs every patch.
    parts = Passes(engine.data, ()).parts(patch_copies, [example] * n_copies)
    return next(parts)


def _check_against_plain_pass(
    engine: Engine, row: Batch, donors: Mapping[Point, Activations], changes: Mapping[Place, float]
) -> None:
    """Runs the largest patch of the earliest layer again, with no copies and no shortcuts."""
    place = min(changes, key=lambda place: (place.layer, -abs(changes[place])))
    run = Runner(engine.model, engine.metrics).on(row)
    intact = float(run.sums()[0, 0, 0])
    patched = float(run.sums(_patched([place], donors, 1))[0, 0, 0])
    error = abs(patched - intact - changes[place])
    # Four passes each add their rounding to the error, and a fifth share leaves room.
    if error > 5 * pass_tolerance(engine.model.dtype) * max(abs(intact), abs(patched), 1):
        raise CheckFailed(f"A patch at one position is {error:.1g} away from a plain forward pass.")
