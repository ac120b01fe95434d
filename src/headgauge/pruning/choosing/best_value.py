"""Chooses what to remove so that a share of the time is saved at the least cost.

Again and again it makes the *move* with the lowest cost for the time that it saves. A move takes
the next step of a point's order, all the steps that are left there, or a whole block. The last two
save more than their units do, so they can be worth it although their first step is not.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headgauge.models.attached.points import Point
from headgauge.pruning.blocks import WholeBlock
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.choosing.orders import Order
from headgauge.pruning.choosing.savings import Savings
from headgauge.pruning.units import Removal, Units, joined, n_units


class Cut(NamedTuple):
    """Holds the steps that were chosen, and the share of the time that should then be left."""

    steps: list[Removal]
    predicted_time: float


class _Move(NamedTuple):
    cost: float
    saving: float
    ends: Mapping[Point, int]  # How many steps each of its points has taken afterwards.
    block: WholeBlock | None = None


@dataclass(frozen=True, eq=False)
class _Totals:
    """Holds one point's order, with the summed cost and saving of its first 0, 1, 2... steps."""

    order: Order
    costs: Sequence[float]
    savings: Sequence[float]

    @staticmethod
    def of(units: Units, order: Order, savings: Savings) -> "_Totals":
        kind = units.point.kind
        counts = itertools.accumulate((n_units(step.removal) for step in order), initial=0)
        return _Totals(
            order,
            costs=list(itertools.accumulate((step.cost for step in order), initial=0.0)),
            savings=[
                count * savings.of_unit[kind] + (count == units.count) * savings.of_layer[kind]
                for count in counts
            ],
        )


class BestValue:
    """Holds the orders of all points, and the cost of skipping each block that may go."""

    def __init__(
        self,
        offers: Sequence[Offer],
        orders: Mapping[Point, Order],
        block_costs: Mapping[WholeBlock, float],
        savings: Savings,
    ) -> None:
        self._offers = offers
        self._block_costs = block_costs
        self._saving_of_block = savings.of_block
        self._totals = {
            units.point: _Totals.of(units, offer.allowed_steps(orders[units.point]), savings)
            for offer in offers
            for units in offer.units
        }

    def cut_to(self, time: float) -> Cut:
        """Returns the cut that should leave this share of the time. It has at least one step."""
        n_taken = dict.fromkeys(self._totals, 0)
        blocks_gone: set[Point] = set()
        steps: list[Removal] = []
        time_left = 1.0
        while time_left > time or not steps:
            moves = list(self._moves(n_taken, blocks_gone))
            if not moves:
                break
            # What a move saves beyond the need is no reason to make it, but it settles a tie.
            needed = max(time_left - time, 1e-9)
            values = [(move.cost / min(move.saving, needed), -move.saving) for move in moves]
            move = moves[values.index(min(values))]
            removals = [move.block.removal] if move.block else []
            for point, end in move.ends.items():
                removals += [s.removal for s in self._totals[point].order[n_taken[point] : end]]
            steps.append(joined(*removals))
            n_taken |= move.ends
            if move.block:
                blocks_gone.add(move.block.point)
            time_left -= move.saving
        return Cut(steps, time_left)

    def _moves(self, n_taken: Mapping[Point, int], blocks_gone: set[Point]) -> Iterator[_Move]:
        lengths = {point: len(totals.order) for point, totals in self._totals.items()}
        for offer in self._offers:
            for lane in offer.lanes:
                if unfinished := [point for point in lane if n_taken[point] < lengths[point]]:
                    yield self._move(n_taken, {point: n_taken[point] + 1 for point in unfinished})
                    yield self._move(n_taken, {point: lengths[point] for point in unfinished})
        for block, whole_cost in self._block_costs.items():
            if block.may_follow(blocks_gone):
                inside = block.removal.keys() & lengths.keys()
                rest = self._move(n_taken, {point: lengths[point] for point in sorted(inside)})
                paid = sum(self._totals[point].costs[n_taken[point]] for point in inside)
                cost = max(whole_cost - paid, rest.cost)
                yield _Move(cost, rest.saving + self._saving_of_block, rest.ends, block)

    def _move(self, n_taken: Mapping[Point, int], ends: Mapping[Point, int]) -> _Move:
        cost = saving = 0.0
        for point, end in ends.items():
            totals, start = self._totals[point], n_taken[point]
            cost += totals.costs[end] - totals.costs[start]
            saving += totals.savings[end] - totals.savings[start]
        return _Move(cost, saving, ends)
