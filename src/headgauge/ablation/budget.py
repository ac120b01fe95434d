"""Decides on how many examples each head is measured exactly, within a budget (`--exact`).

The *plan* follows from the estimates and from what a pass costs, and so biases nothing. Part of
the budget is held back for the few heads whose damage turns out to be *vague*, which are mostly the
largest. Since that goes by what was measured, their values can lean slightly low.
"""

import heapq
import math

import numpy as np
from jaxtyping import Float, Int

from headgauge.ablation.caution import pooled_correction
from headgauge.ablation.estimator import Estimator, Means, MeasureChanges, PerItem, Table, means
from headgauge.ablation.scouting import scout

FEWEST_EXACT = 4  # For each head, unless there are many heads to tell how far errors spread.
_MANY_HEADS = 48
_N_VAGUE_HEADS = 4  # They get more examples in one round.
_PRECISION = 0.1  # The standard error that their draws may leave, as a share of the damage.
_VAGUE_SHARE = 1 / 2  # Of the budget, at most.
# Each gets at most this multiple of the average, or else this many if that is not half the data.
_VAGUE_MULTIPLE, _VAGUE_EXAMPLES = 2, 16
_VAGUE_PASSES = 768  # What they get beyond these limits, where heads are scouted.


def least_budget(n_heads: int) -> float:
    """Returns the fewest exact examples that heads need on average for their intervals."""
    return 1.5 if n_heads >= _MANY_HEADS else FEWEST_EXACT


def spend_budget(
    first_order: Table,
    counts: Float[np.ndarray, " example"],
    measure_changes: MeasureChanges,
    n_exact: float,
    random: np.random.Generator,
    *,
    costs: PerItem | None = None,
    guide: Table | None = None,
    scouting: bool = False,
) -> Means:
    """Gives each head `n_exact` exact examples on average, which is less than there are.

    `costs` says how long each head's passes take. The draws and the plan follow the estimates, or
    else those in `guide`. With `scouting`, twice as many examples again are chosen for each head.
    """
    guide = first_order if guide is None else guide
    scouted = scout(first_order, measure_changes, round(2 * n_exact)) if scouting else None
    estimator = Estimator(
        first_order, counts, measure_changes, random, scouted=scouted, guide=guide
    )
    shares = _shares(guide, np.ones(len(guide)) if costs is None else costs)
    budget = int(n_exact * len(first_order))

    estimator.measure_up_to(max(round(n_exact / 3), int(least_budget(len(first_order)))))
    for_vague = min(estimator.n_exact.sum() + budget * _VAGUE_SHARE, budget)
    most = max(math.ceil(_VAGUE_MULTIPLE * n_exact), min(_VAGUE_EXAMPLES, len(counts) // 2))
    _measure_vague_heads(estimator, for_vague, most)
    estimator.measure_up_to(_plan(shares, estimator.n_exact, budget, estimator.n_examples))
    if scouting:
        _measure_vague_heads(estimator, budget + _VAGUE_PASSES, most=estimator.n_examples)
    return means(estimator, pooled_correction(estimator))


def _shares(first_order: Table, costs: PerItem) -> PerItem:
    """Returns the proportions in which heads get examples.

    A first-order estimate is worse for a larger effect, and one that never varies says nothing. A
    late head's passes are short, so it gets more of them.
    """
    spread = first_order.std(1)
    poorness = np.where(spread > 0, spread / (np.median(spread) or 1), np.inf)
    return np.cbrt(np.clip(poorness, 1 / 3, 3) / costs**2)


def _plan(
    shares: PerItem, at_least: Int[np.ndarray, " item"], budget: float, n_examples: int
) -> Int[np.ndarray, " item"]:
    """Returns a number of examples for each head, which together stay within `budget`.

    Step by step, the head that is furthest behind its share gets more.
    """
    n_wanted = at_least.copy()
    budget -= n_wanted.sum()

    def next_step(item: int) -> tuple[float, int, int]:
        n_next = min(_grown(int(n_wanted[item])), n_examples)
        return (n_wanted[item] + n_next) / shares[item], n_next, item

    steps = sorted(map(next_step, range(len(shares))))  # A heap gives its smallest entry first.
    while steps:
        _, n_next, item = heapq.heappop(steps)
        if 0 < n_next - n_wanted[item] <= budget:
            budget -= n_next - n_wanted[item]
            n_wanted[item] = n_next
            heapq.heappush(steps, next_step(item))
    return n_wanted


def _grown(n_examples: int) -> int:
    """Returns the next of 1, 2, 4, 6, 8, 12, 16 and so on. Such steps let heads share batches."""
    step = 1 << max(n_examples.bit_length() - 2, 1) if n_examples > 1 else 1
    return (n_examples // step + 1) * step


@np.errstate(invalid="ignore")
def _measure_vague_heads(estimator: Estimator, budget: float, most: int) -> None:
    """Quadruples the examples of the few heads whose damage is least well known, round by round.

    All passes together stay within `budget`, and no head gets more than `most` examples here.
    """
    most = min(most, estimator.n_examples)
    while True:
        correction = pooled_correction(estimator)
        so_far = means(estimator, correction)
        size = np.abs(np.nan_to_num(so_far.change))
        error = np.nan_to_num(np.sqrt(correction.variance)) / estimator.counts.sum()
        is_vague = error > _PRECISION * np.maximum(size, size.max() / 4)
        is_vague &= error > so_far.margin / 8  # Otherwise only more data would narrow the interval.
        is_vague &= (error >= error.max() / 5) & (estimator.n_exact < most)
        n_wanted = estimator.n_exact.copy()
        for head in np.argsort(-error * is_vague)[: min(is_vague.sum(), _N_VAGUE_HEADS)]:
            n_next = min(4 * n_wanted[head], most)
            if n_wanted.sum() + n_next - n_wanted[head] <= budget:
                n_wanted[head] = n_next
        if (n_wanted == estimator.n_exact).all():
            return
        estimator.measure_up_to(n_wanted)
