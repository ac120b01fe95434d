"""Says which whole blocks go, and how many, by running the model without them.

Costs like those of units do not serve here. A block is too large a change for them, and what the
repair makes of it differs widely from model to model.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from headgauge.pruning.blocks import WholeBlock
from headgauge.pruning.units import Removal, joined

_N_MEASURED_AGAIN = 3
_MOST_DEPTHS = 6
_CLEARLY_WORSE = 1.05


class BlockOrder:
    """Finds, as far as it is asked to, the order in which blocks would go.

    The next is the one whose loss adds least to the distance from the intact model. Every block is
    measured once, and after each loss only the most promising are measured again.
    """

    def __init__(
        self, blocks: Sequence[WholeBlock], distance_without: Callable[[Removal], float]
    ) -> None:
        self.blocks = blocks
        self._distance_without = distance_without
        self._taken: list[WholeBlock] = []
        self._distance = 0.0  # Without those that are taken.
        self._harms: dict[WholeBlock, float] = {}

    def first(self, count: int) -> list[WholeBlock]:
        """Returns the first `count` blocks, or fewer if no more can go together."""
        while len(self._taken) < count:
            gone = {block.point for block in self._taken}
            left = [block for block in self.blocks if block.may_follow(gone)]
            if not left:
                break
            if self._taken:
                left = sorted(left, key=self._harms.__getitem__)[:_N_MEASURED_AGAIN]
            self._take_best_of(left)
        return self._taken[:count]

    def _take_best_of(self, blocks: Sequence[WholeBlock]) -> None:
        removal = joined(*(block.removal for block in self._taken))
        for block in blocks:
            harm = self._distance_without(joined(removal, block.removal)) - self._distance
            self._harms[block] = math.inf if math.isnan(harm) else harm
        best = min(blocks, key=self._harms.__getitem__)
        self._taken.append(best)
        self._distance += self._harms[best]


def best_block_count(least: int, most: int, distance_at: Callable[[int], float]) -> int:
    """Tries removing ever more blocks, until that is clearly worse than the best so far."""
    if most <= least:
        return least
    best, least_distance = least, math.inf
    for count in dict.fromkeys(np.linspace(least, most, _MOST_DEPTHS).round().astype(int).tolist()):
        distance = distance_at(count)
        if distance <= least_distance:
            best, least_distance = count, distance
        elif distance > _CLEARLY_WORSE * least_distance:
            break
    return best
