"""Finds for each point the order in which its units would go, and what each step would cost.

An order needs no other point's statistics, and is small. So a point's statistics can be let go
before the next are gathered, and memory decides only how many passes over the data that takes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from headgauge.engine.engine import Engine
from headgauge.engine.running.memory import spare_bytes
from headgauge.models.attached.points import Point
from headgauge.progress import progress_bar
from headgauge.pruning.choosing.costs import Costs, LeastSquaresCosts
from headgauge.pruning.choosing.statistics import Statistics, Weighting, gather_statistics
from headgauge.pruning.units import Removal, Units


class RemovalStep(NamedTuple):
    """Holds some units that go together, and their cost once all earlier steps are taken."""

    cost: float
    removal: Removal


Order = Sequence[RemovalStep]


@dataclass(frozen=True, eq=False)
class Survey:
    """Holds all that is kept of one point's statistics."""

    order: Order
    weighting: Weighting


def removal_order(units: Units, costs: Costs) -> Order:
    """Removes the choice with the lowest cost per unit, again and again, until none is left."""
    steps: list[RemovalStep] = []
    left = list(range(units.count))
    while left:
        choices = units.next_choices(dict(zip(left, costs.of_each(left), strict=True)))
        if not choices:
            break
        cost_of = {choice: costs.of_all(choice) for choice in choices}
        cheapest = min(choices, key=lambda choice: cost_of[choice] / len(choice))
        steps.append(RemovalStep(cost_of[cheapest], {units.point: cheapest}))
        costs.remove(cheapest)
        left = sorted(set(left).difference(cheapest))
    return steps


def survey(
    engine: Engine, ids: Sequence[int], all_units: Sequence[Units], *, repair: bool, seed: int
) -> dict[Point, Survey]:
    """Returns the least-squares order and the weighting at each point, from the examples `ids`."""

    def survey_group(group: list[Units], advance: Callable[[float], None]) -> dict[Point, Survey]:
        statistics = gather_statistics(engine, ids, group, seed=seed, advance=advance)
        surveys = {}
        for units in group:
            weighting = statistics[units.point].weighting()
            costs = LeastSquaresCosts(units, statistics.pop(units.point), repair=repair)
            surveys[units.point] = Survey(removal_order(units, costs), weighting)
        return surveys

    in_turn = sorted(all_units, key=lambda units: engine.model.moment(units.point))
    room = engine.journal.choice("room for statistics", spare_bytes(engine.model))
    groups = list(_groups_that_fit(in_turn, room))
    surveys: dict[Point, Survey] = {}
    with progress_bar("Scoring", len(groups) * len(ids)) as advance:
        for group in groups:
            key = f"survey {group[0].point} to {group[-1].point}"
            compute = partial(survey_group, group, advance)
            surveys |= engine.journal.stored(key, compute, [Point, RemovalStep, Survey, Weighting])
    return surveys


def _groups_that_fit(all_units: Sequence[Units], room: int) -> Iterator[list[Units]]:
    """Yields points whose statistics together take at most `room` bytes, or one alone."""
    group: list[Units] = []
    for units in all_units:
        if group and sum(map(Statistics.n_bytes, [*group, units])) > room:
            yield group
            group = []
        group.append(units)
    if group:
        yield group
