"""Removes units and refits their readers by least squares, one point after another.

Each reader gets the two fits of `fit.py`. The `Judge` tries both on examples that were not fitted,
and the better is kept if it brings the output there closer to the intact model's.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from headgauge.engine.engine import Engine
from headgauge.engine.running.held_runs import HeldRuns
from headgauge.engine.scheduling.journal import Journal, digest
from headgauge.models.attached.points import Point
from headgauge.models.hooking.projection import Affine
from headgauge.progress import progress_bar
from headgauge.pruning.choosing.statistics import Weighting
from headgauge.pruning.draft import Draft
from headgauge.pruning.repairing.fit import fit_reader
from headgauge.pruning.repairing.judge import Judge
from headgauge.pruning.units import Removal


def repair(
    engine: Engine,
    ids: Sequence[int],
    removal: Removal,
    weightings: Mapping[Point, Weighting],
    judge: Judge,
    journal: Journal,
) -> Draft:
    """Returns the model without `removal`, fitted on the examples `ids`.

    From the earliest point that loses a unit, every point of `weightings` is refitted, even if it
    loses none. So is the last one before a block that goes, which takes over what it can of that.
    """
    model = engine.model
    if not removal:
        return Draft(model)
    final = Draft(model, removal)
    points = sorted(filter(final.has, weightings), key=model.moment)
    # Units go only when their turn comes, and a block with the reader before it. Damage that
    # nothing has mended yet would drown out the judgement of the fits before it.
    moments = [model.moment(point) for point in points]
    turns = {
        point: max(bisect.bisect_right(moments, model.moment(point)) - 1, 0) for point in removal
    }
    first_turn = min(turns.values())
    passes = engine.passes_over(ids)
    runs = HeldRuns(engine.runner)

    def best_refit(
        draft: Draft, point: Point, distance: float | None
    ) -> tuple[Affine | None, float]:
        """Returns the best refit, or None if none helps, and the distance that is left."""
        best = None
        if distance is None:
            distance = judge.distance(draft, point)
        for refit in fit_reader(draft, point, passes, runs, weightings[point]):
            with_refit = judge.distance(draft.with_refit(point, refit), point)
            if with_refit < distance or math.isnan(distance):
                best, distance = refit, with_refit
        return best, distance

    draft = Draft(model)
    distance = None  # Of the draft as it stands, where that is known.
    name = digest(sorted(removal.items()))
    with progress_bar("Repair", len(points) - first_turn) as advance:
        for turn, point in enumerate(points[first_turn:], first_turn):
            if due := {p: units for p, units in removal.items() if turns[p] == turn}:
                draft = draft.without(due)
                distance = None
            compute = partial(best_refit, draft, point, distance)
            refit, distance = journal.stored(f"repair {name} {point}", compute)
            if refit is not None:
                draft = draft.with_refit(point, refit)
            advance(1)
    return replace(draft, gone=removal)
