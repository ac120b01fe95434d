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

    def independent_orders(self, orders: Mapping[Point, Order]) -> list[Order]:
        """Returns the orders that can be followed apart: one for each point, or one for all."""
        by_point = [orders[units.point] for units in self.units]
        return [_in_lockstep(by_point, self.allowed_counts)] if self.equally else by_point

    def cheapest_steps(self, orders: Mapping[Point, Order], count: int) -> list[Removal]:
        """Returns the cheapest steps that remove `count` units, or as nearly as steps allow."""
        may_exceed = self.units[0].may_exceed_count
        taken: list[Removal] = []
        n_missing = count
        closed = set()  # The orders whose next step is too large.
        for number, removal in _merged(self.independent_orders(orders), savings=None):
            size = n_units(removal)
            is_nearer = size < 2 * n_missing or (n_missing > 0 and not taken)
            if number not in closed and (size <= n_missing or (may_exceed and is_nearer)):
                taken.append(removal)
                n_missing -= size
            else:
                closed.add(number)
        return taken


def best_value_first(orders: Sequence[Order], savings: Mapping[str, float]) -> list[Removal]:
    """Returns the steps of all orders, by their cost over the time that they save.

    `savings` gives the time that one unit of each kind takes.
    """
    return [removal for _, removal in _merged(orders, savings)]


def _merged(
    orders: Sequence[Order], savings: Mapping[str, float] | None
) -> Iterable[tuple[int, Removal]]:
    """Yields each step with the number of its order, always taking the best of the next steps.

    Without `savings`, every unit saves the same.
    """

    def cost_over_saving(numbered: tuple[int, RemovalStep]) -> float:
        cost, removal = numbered[1]
        saving = sum(len(u) * (savings[p.kind] if savings else 1) for p, u in removal.items())
        return cost / saving

    numbered = [zip(itertools.repeat(number), order) for number, order in enumerate(orders)]
    for number, step in heapq.merge(*numbered, key=cost_over_saving):
        yield number, step.removal


def _in_lockstep(orders: Sequence[Order], allowed_counts: Sequence[int] | None) -> Order:
    """Returns one order whose every step takes equally many units from all points."""
    merged: list[RemovalStep] = []
    waiting: list[RemovalStep] = []
    n_lost = 0  # At each point.
    for steps in zip(*orders, strict=True):
        waiting += steps
        n_lost += n_units(steps[0].removal)
        if allowed_counts is None or n_lost in allowed_counts:
            costs, removals = zip(*waiting, strict=True)
            merged.append(RemovalStep(sum(costs), joined(*removals)))
            waiting = []
    return merged
