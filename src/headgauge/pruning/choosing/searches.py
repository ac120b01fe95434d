"""Finds the size of a cut by trying a few: for a wanted speed, or for the most within a drop.

A size is the share of the intact model's time that `BestValue` predicts to be left.
"""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from headgauge.pruning.choosing.best_value import BestValue, Cut
from headgauge.pruning.units import Removal, joined

_N_TIMINGS = 5
MOST_SIZES, MOST_TRAINED = 7, 3
_FIRST_SPEEDUP = 2.0
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 2.0  # Of the speed-up, while no size has been too small.
_CLOSE_ENOUGH = 1.1  # The ratio of a speed-up that was beyond the drop to one that was within.


def cut_for_speedup(
    best_value: BestValue, speedup: float, time_without: Callable[[Removal], float]
) -> Cut:
    """Returns the cut that makes the model `speedup` times as fast.

    Each trial times the cut that is predicted to suffice, and so learns by what factor the
    prediction is off near the goal.
    """
    corrections: list[float] = []  # From each trial, the predicted time over the measured one.
    cut = best_value.cut_to(1 / speedup)
    for _ in range(_N_TIMINGS):
        corrections.append(cut.predicted_time / time_without(joined(*cut.steps)))
        # The first trials may be far from the goal, and any one timing may be disturbed.
        recent = corrections[-3:] if len(corrections) >= 3 else corrections[-1:]
        cut = best_value.cut_to(statistics.median(recent) / speedup)
    return cut


class Outcome(NamedTuple):
    """Says how a size has fared."""

    share_of_budget: float  # The most that its drop is likely to be, over the drop that is allowed.
    was_trained: bool


def search_sizes(best_value: BestValue, attempt: Callable[[Cut], Outcome]) -> None:
    """Tries sizes until the largest cut within the budget is known well enough.

    The speed-up grows until a cut is beyond the budget, and the gap is then narrowed. If no cut is
    within the budget, the last one tried is the smallest there is.
    """
    within = _Mark(log_speedup=0.0, share=0.0)
    beyond = None
    outcomes: dict[float, Outcome] = {}
    log_speedup = math.log(_FIRST_SPEEDUP)
    for n_left in reversed(range(MOST_SIZES)):
        cut = best_value.cut_to(math.exp(-log_speedup))
        if cut.predicted_time not in outcomes:  # Where steps are large, two sizes give one cut.
            outcomes[cut.predicted_time] = attempt(cut)
        share = outcomes[cut.predicted_time].share_of_budget
        if share <= 1:
            within = _Mark(log_speedup, max(share, 0))
        else:
            beyond = _Mark(log_speedup, share if math.isfinite(share) else math.inf)

        has_found_one = within.log_speedup > 0
        is_narrow = beyond and beyond.log_speedup - within.log_speedup < math.log(_CLOSE_ENOUGH)
        n_trained = sum(outcome.was_trained for outcome in outcomes.values())
        if has_found_one and (is_narrow or n_trained >= MOST_TRAINED):
            return
        log_speedup = _next_size(within, beyond) if has_found_one or n_left > 1 else 0.0


class _Mark(NamedTuple):
    log_speedup: float
    share: float  # Of the budget.


def _next_size(within: _Mark, beyond: _Mark | None) -> float:
    """Aims at where the budget should just be used up, but never too near a size that is known."""
    if beyond is None:
        growth = max(within.share, 1e-9) ** -0.5  # The drop grows about as the speed-up squared.
        return within.log_speedup + math.log(min(max(growth, _LEAST_GROWTH), _MOST_GROWTH))
    part = (1 - within.share) / (beyond.share - within.share)
    gap = beyond.log_speedup - within.log_speedup
    return within.log_speedup + min(max(part, 0.25), 0.75) * gap
