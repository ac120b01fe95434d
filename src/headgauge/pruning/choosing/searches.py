"""Finds the size of a cut by trying a few: for a wanted speed, or for the most within a drop."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from headgauge.pruning.choosing.best_value import BestValue, Cut
from headgauge.pruning.units import Removal, joined

_N_TIMINGS = 4
MOST_SIZES = 7
_CLOSE_ENOUGH = 1.1  # The ratio of a speed-up that was beyond the drop to one that was within.
# The *gain* of a size is its speed-up less one. The bound on its drop grows about as this power of
# the gain: more slowly than the drop, since the margin grows as the drop's square root.
_POWER = 0.8
_AIM = 0.9  # Of the budget.
_LEAST_CHANGE, _MOST_CHANGE = 1.15, 4.0  # Of the gain, while all sizes lie on one side.


def cut_for_speedup(
    best_value: BestValue, speedup: float, time_without: Callable[[Removal], float]
) -> Cut:
    """Returns the cut that makes the model `speedup` times as fast.

    Each trial times the cut that is predicted to suffice, and so learns by what factor the
    prediction is off near the goal. The first also says at what size the depths are compared.
    """

    def correction(cut: Cut) -> float:
        return cut.predicted_time / time_without(joined(*cut.steps))

    cut = best_value.best_cut_to(correction(best_value.cut_to(1 / speedup)) / speedup)
    n_blocks = cut.n_blocks
    corrections: list[float] = []
    for _ in range(_N_TIMINGS):
        corrections.append(correction(cut))
        # The first trials may be far from the goal, and any one timing may be disturbed.
        recent = corrections[-3:] if len(corrections) >= 3 else corrections[-1:]
        cut = best_value.cut_to(statistics.median(recent) / speedup, n_blocks)
    return cut


class _Mark(NamedTuple):
    gain: float
    share: float  # Of the budget.


def search_sizes(
    share_at: Callable[[float], float], first: float, is_enough: Callable[[], bool] = lambda: False
) -> None:
    """Tries speed-ups until the largest within the budget is known.

    `share_at` gives the share of the budget that a speed-up uses. Once a size is within the budget,
    `is_enough` may end the search early. If none is, the last one tried is the smallest there is.
    """
    within = beyond = None
    gain = first - 1
    for n_tried in range(1, MOST_SIZES + 1):
        share = share_at(1 + gain)
        if share <= 1:
            within = _Mark(gain, max(share, 1e-3))
        else:
            beyond = _Mark(gain, share if math.isfinite(share) else 1e3)
        gain = _next_gain(within, beyond) if within or n_tried < MOST_SIZES - 1 else 0.0
        is_narrow = within and beyond and 1 + beyond.gain < _CLOSE_ENOUGH * (1 + within.gain)
        if within and (is_narrow or is_enough()):
            return


def _next_gain(within: _Mark | None, beyond: _Mark | None) -> float:
    """Aims at where the budget should nearly be used up, but not too near a size that is known."""
    if within and beyond:
        part = math.log(_AIM / within.share) / math.log(beyond.share / within.share)
        part = min(max(part, 0.25), 0.75)
        return within.gain ** (1 - part) * beyond.gain**part
    (known,) = filter(None, (within, beyond))
    direction = 1 if within else -1
    change = (_AIM / known.share) ** (direction / _POWER)
    return known.gain * min(max(change, _LEAST_CHANGE), _MOST_CHANGE) ** direction
