"""Merges the removal orders of many points into one, and cuts that off at a number of units."""

import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from headgauge.models.attached.points import Point
from headgauge.pruning.choosing.orders import Order, RemovalStep
from headgauge.pruning.units import Removal, Units, joined, n_units


@dataclass(frozen=True, kw_only=True, eq=False)
class Offer:
    """Holds the units of one kind that may go, and the rules that they go by."""

    units: Sequence[Units]  # One for each point.
    n_wanted: int  # How many are to go. Under a budget of time or loss, that is the most.
    is_cut: bool  # If not, they are only zeroed.
    # An ordinary config states one size for all layers. So for `--stock` all points lose equally
    # many units, and that number must be one of `allowed_counts`, if those are given.
    equally: bool = False
    allowed_counts: Sequence[int] | None = None

    @property
    def total(self) -> int:
        return sum(units.count for units in self.units)

    @property
    def lanes(self) -> list[tuple[Point, ...]]:
        """Returns the sets of points that take their steps together: each alone, or all."""
        points = [units.point for units in self.units]
        return [tuple(points)] if self.equally else [(point,) for point in points]

    def allowed_steps(self, order: Order) -> Order:
        """Returns one point's order with steps joined, so that each ends at an allowed count."""
        steps: list[RemovalStep] = []
        waiting: list[RemovalStep] = []
        n_lost = 0
        for step in order:
            waiting.append(step)
            n_lost += n_units(step.removal)
            if self.allowed_counts is None or n_lost in self.allowed_counts:
                steps.append(_as_one(waiting))
                waiting = []
        return steps

    def cheapest_steps(self, orders: Mapping[Point, Order], count: int) -> list[Removal]:
        """Returns the cheapest steps that remove `count` units, or as nearly as steps allow."""
        may_exceed = self.units[0].may_exceed_count
        taken: list[Removal] = []
        n_missing = count
        closed = set()  # The orders whose next step is too large.
        lane_orders = [
            map(_as_one, zip(*(self.allowed_steps(orders[point]) for point in lane), strict=True))
            for lane in self.lanes
        ]
        for number, removal in _merged(lane_orders):
            size = n_units(removal)
            is_nearer = size < 2 * n_missing or (n_missing > 0 and not taken)
            if number not in closed and (size <= n_missing or (may_exceed and is_nearer)):
                taken.append(removal)
                n_missing -= size
            else:
                closed.add(number)
        return taken


def _merged(orders: Sequence[Iterable[RemovalStep]]) -> Iterable[tuple[int, Removal]]:
    """Yields each step with the number of its order, always taking the cheapest for each unit."""

    def cost_of_a_unit(numbered: tuple[int, RemovalStep]) -> float:
        cost, removal = numbered[1]
        return cost / n_units(removal)

    numbered = [zip(itertools.repeat(number), order) for number, order in enumerate(orders)]
    for number, step in heapq.merge(*numbered, key=cost_of_a_unit):
        yield number, step.removal


def _as_one(steps: Sequence[RemovalStep]) -> RemovalStep:
    costs, removals = zip(*steps, strict=True)
    return RemovalStep(sum(costs), joined(*removals))
