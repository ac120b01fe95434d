"""Patches one head at one position, with its output on the row's counterfactual.

One batch holds many copies of one row, each patched elsewhere. In a causal model the copies share
all that comes before their patch, so that is computed once.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.ablation.estimator import Table
from headgauge.batch import Batch, Inputs
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import head_points, watch_each_use
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.scheduling.folding import folded
from headgauge.engine.scheduling.journal import digest
from headgauge.engine.variants.edits import Edit
from headgauge.engine.variants.variant import Variant
from headgauge.errors import CheckFailed
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations
from headgauge.tolerances import pass_tolerance

# For each layer, the estimated change by each patch of one row, or NaN where it replaces nothing.
_RowSurvey = dict[int, Float[Tensor, "seq unit"]]
_MOST_COPIES = 32  # With more, one pass spans many layers, and all copies start at the first.


class Place(NamedTuple):
    """Says where one patch is made. `unit` counts the heads that the layer still has."""

    layer: int
    unit: int
    position: int


class Patches:
    """Lists the places at which any row differs from its counterfactual, and patches them.

    `differs` and `first_order` have a line for each of `places`, and a column for each of `ids`.
    Without a gradient, the first-order changes are zero.
    """

    def __init__(self, engine: Engine, ids: Sequence[int], *, use_gradient: bool) -> None:
        self._engine = engine
        self._ids = ids
        self._is_checked = False

        def with_row(surveys: list[_RowSurvey], example: int) -> list[_RowSurvey]:
            return [*surveys, _survey(engine, example, use_gradient)]

        surveys: list[_RowSurvey] = folded(
            with_row,
            ids,
            [],
            label="Estimating positions",
            journal=engine.journal,
            key=engine.key(ids),
        )
        self.lengths: dict[int, set[int]] = defaultdict(set)  # Of the rows, in each layer.
        by_place: dict[Place, np.ndarray] = defaultdict(lambda: np.full(len(ids), np.nan))
        for column, survey in enumerate(surveys):
            for layer, changes in survey.items():
                self.lengths[layer].add(len(changes))
                for (position, unit), change in np.ndenumerate(changes.numpy()):
                    if not np.isnan(change):
                        by_place[Place(layer, unit, position)][column] = change
        self.places = sorted(by_place)
        table = np.array([by_place[place] for place in self.places]).reshape(-1, len(ids))
        self.differs = ~np.isnan(table)
        self.first_order = np.nan_to_num(table)

    def measure(self, items: Sequence[int], columns: Sequence[int]) -> Table:
        """Returns the exact changes of some places on some rows."""

        def with_row(by_row: list[list[float]], column: int) -> list[list[float]]:
            changes = np.zeros(len(items))
            to_run = self.differs[items, column]
            if places := [self.places[item] for item in np.compress(to_run, items)]:
                changes[to_run] = self._run(self._ids[column], places)
            return [*by_row, changes.tolist()]

        by_row: list[list[float]] = folded(
            with_row,
            columns,
            [],
            label=f"Patching {len(items):,} places",
            journal=self._engine.journal,
            key=digest(self._engine.key(self._ids), items, columns),
        )
        return np.array(by_row).T

    def _run(self, example: int, places: Sequence[Place]) -> list[float]:
        row = self._engine.data.batch([example])
        donors = _head_outputs(self._engine, row.counterfactual)
        changes = _exact_changes(self._engine, example, places, donors)
        if not self._is_checked:
            _check_against_plain_pass(self._engine, row, donors, changes)
            self._is_checked = True
        return [changes[place] for place in places]


def _survey(engine: Engine, example: int, use_gradient: bool) -> _RowSurvey:
    row = engine.data.batch([example])
    donors = _head_outputs(engine, row.counterfactual)
    differs: dict[int, Tensor] = {}
    for point, z in _head_outputs(engine, row.inputs).items():
        differs[point.layer] = (z != donors[point]).any(3)[0].cpu() | differs.get(
            point.layer, False
        )
    effects = _first_order(engine, row, donors) if use_gradient else {}
    return {
        layer: effects.get(layer, torch.zeros(())).where(where, torch.nan)
        for layer, where in differs.items()
    }


def _head_outputs(engine: Engine, inputs: Inputs | None) -> dict[Point, Activations]:
    """Returns `z` for each use of each layer that the inputs reach."""
    assert inputs is not None  # Every row of a task has a counterfactual.
    outputs = {}

    def keep(point: Point, z: Activations) -> None:
        outputs[point] = z.clone()

    watch_each_use(engine.runner.on_inputs(inputs), head_points(engine.model), keep)
    return outputs


def _first_order(engine: Engine, row: Batch, donors: Mapping[Point, Activations]) -> _RowSurvey:
    """Returns the gradient's estimate of each patch on one row."""
    run = engine.runner.on(row)
    points = list(dict.fromkeys(Point(point.layer) for point in donors))
    gradients = run.gradients(lambda output: run.score(output)[0, 0, 0], points=points)
    estimates = {}
    for point, uses in gradients.at.items():
        of_layer = [donor for use, donor in donors.items() if use.layer == point.layer]
        effects = [use.effect_of(donor)[0] for use, donor in zip(uses, of_layer, strict=True)]
        # An estimate that is off costs precision and not truth, so one that is lost may be zero.
        estimates[point.layer] = torch.stack(effects).sum(0).nan_to_num(0, 0, 0).cpu()
    return estimates


def _patched(
    places: Sequence[Place], donors: Mapping[Point, Activations], n_copies: int
) -> Variant:
    """Returns the variant that patches copy `i` of a row at `places[i]`."""
    edits = []
    for point, donor in donors.items():
        positions_by_unit: dict[int, Tensor] = {}
        for copy, (layer, unit, position) in enumerate(places):
            if layer == point.layer:
                nowhere = torch.zeros(n_copies, donor.shape[1], dtype=torch.bool)
                positions_by_unit.setdefault(unit, nowhere)[copy, position] = True
        for unit, positions in positions_by_unit.items():
            edits.append(Edit(point, (unit,), donor[:, :, unit, None], positions))
    return Variant(edits)


def _exact_changes(
    engine: Engine, example: int, places: Sequence[Place], donors: Mapping[Point, Activations]
) -> dict[Place, float]:
    """Returns how each patch changes the metric, summed over one row's scored positions.

    The places are sorted, so each pass resumes no earlier than the last.
    """

    def patch_copies(copies: Batch) -> dict[Place, float]:
        run = engine.runner.on(copies)
        intact = run.sums()[0, 0]
        changes: dict[Place, float] = {}
        for start in range(0, len(places), len(copies)):
            in_pass = places[start : start + len(copies)]
            sums = run.sums(_patched(in_pass, donors, len(copies)))[0, 0]
            changes.update(zip(in_pass, (sums - intact).tolist(), strict=False))
        return changes

    n_fitting = len(engine.plan([example] * _MOST_COPIES)[0])
    n_copies = math.ceil(len(places) / math.ceil(len(places) / n_fitting))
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
