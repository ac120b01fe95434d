"""Chooses what to remove so that a share of the time is saved at the least cost.

Once the number of whole blocks is settled, it makes again and again the *move* with the lowest cost
for the time that it saves. A move takes the next step of a point's order, or all the steps that are
left there. The latter saves more than its units do, so it can be worth it although its first step
is not.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headgauge.models.attached.points import Point
from headgauge.progress import say
from headgauge.pruning.blocks import WholeBlock, most_blocks
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.choosing.depth import BlockOrder, best_block_count
from headgauge.pruning.choosing.orders import Order
from headgauge.pruning.choosing.savings import Savings
from headgauge.pruning.units import Removal, Units, joined, n_units


class Cut(NamedTuple):
    """Holds the steps that were chosen, and the share of the time that should then be left."""

    steps: list[Removal]
    predicted_time: float
    n_blocks: int = 0


class _Move(NamedTuple):
    cost: float
    saving: float
    ends: Mapping[Point, int]  # How many steps each of its points has taken afterwards.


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
    """Holds the orders of all points, and that of the blocks."""

    def __init__(
        self,
        offers: Sequence[Offer],
        orders: Mapping[Point, Order],
        block_order: BlockOrder,
        savings: Savings,
        distance_after: Callable[[Removal], float],
    ) -> None:
        """`distance_after` says how far from the intact model a removal is, once it is repaired."""
        self._offers = offers
        self._block_order = block_order
        self._saving_of_block = savings.of_block
        self._distance_after = distance_after
        self._totals = {
            units.point: _Totals.of(units, offer.allowed_steps(orders[units.point]), savings)
            for offer in offers
            for units in offer.units
        }

    def best_cut_to(self, time: float) -> Cut:
        """Returns `cut_to(time)` with the number of blocks that does best."""

        def distance_at(n_blocks: int) -> float:
            distance = self._distance_after(joined(*self.cut_to(time, n_blocks).steps))
            say(f"If {n_blocks} of the blocks go whole, the output moves by about {distance:.3g}.")
            return distance

        savings = map(self._saving_of, most_blocks(self._block_order.blocks))
        # With this many, nothing else needs to go.
        most = sum(1 - saved > time for saved in [*itertools.accumulate(savings, initial=0.0)][:-1])
        return self.cut_to(time, best_block_count(self.cut_to(time).n_blocks, most, distance_at))

    def cut_to(self, time: float, least_blocks: int = 0) -> Cut:
        """Returns the cut that should leave this share of the time. It has at least one step.

        It takes more than `least_blocks` whole blocks only if units cannot save enough.
        """
        for n_blocks in itertools.count(least_blocks):
            cut = self._cut_without(self._block_order.first(n_blocks), time)
            if cut.n_blocks < n_blocks or (cut.steps and cut.predicted_time <= time):
                break
        return cut

    def _cut_without(self, blocks: Sequence[WholeBlock], time: float) -> Cut:
        steps = [block.removal for block in blocks]
        in_blocks = joined(*steps)
        n_taken = {
            point: len(totals.order) if point in in_blocks else 0
            for point, totals in self._totals.items()
        }
        time_left = 1 - sum(map(self._saving_of, blocks))
        while (time_left > time or not steps) and (moves := list(self._moves(n_taken))):
            # What a move saves beyond the need is no reason to make it, but it settles a tie.
            needed = max(time_left - time, 1e-9)
            values = [(move.cost / min(move.saving, needed), -move.saving) for move in moves]
            move = moves[values.index(min(values))]
            removals = [
                step.removal
                for point, end in move.ends.items()
                for step in self._totals[point].order[n_taken[point] : end]
            ]
            steps.append(joined(*removals))
            n_taken |= move.ends
            time_left -= move.saving
        return Cut(steps, time_left, len(blocks))

    def _saving_of(self, block: WholeBlock) -> float:
        inside = (self._totals[point] for point in block.removal if point in self._totals)
        return self._saving_of_block + sum(totals.savings[-1] for totals in inside)

    def _moves(self, n_taken: Mapping[Point, int]) -> Iterator[_Move]:
        lengths = {point: len(totals.order) for point, totals in self._totals.items()}
        for offer in self._offers:
            for lane in offer.lanes:
                if unfinished := [point for point in lane if n_taken[point] < lengths[point]]:
                    yield self._move(n_taken, {point: n_taken[point] + 1 for point in unfinished})
                    yield self._move(n_taken, {point: lengths[point] for point in unfinished})

    def _move(self, n_taken: Mapping[Point, int], ends: Mapping[Point, int]) -> _Move:
        cost = saving = 0.0
        for point, end in ends.items():
            totals, start = self._totals[point], n_taken[point]
            cost += totals.costs[end] - totals.costs[start]
            saving += totals.savings[end] - totals.savings[start]
        return _Move(cost, saving, ends)
