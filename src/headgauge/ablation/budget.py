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
_LEAST_START = 1.2  # Examples for each head on average. Some need two, to show a spread.
# A head is vague if its draws leave a standard error of more than this share of its damage.
_PRECISION = 0.1
_N_VAGUE_HEADS = 4  # So many get more examples at once:
_VAGUE_MULTIPLE, _VAGUE_EXAMPLES = 2, 12  # Twice the average, or 12 if that is not half of all.
_VAGUE_SHARE = 1 / 2  # Of the budget, at most.
_VAGUE_PASSES = 768  # What they get beyond the budget, where heads are scouted.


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
    n_heads, n_examples = first_order.shape
    budget = int(n_exact * n_heads)

    fewest = max(round(n_exact / 3), int(least_budget(n_heads)))
    at_first = _plan(shares, np.full(n_heads, fewest), _LEAST_START * n_heads, n_examples)
    estimator.measure_up_to(at_first)

    for_vague = min(at_first.sum() + budget * _VAGUE_SHARE, budget)
    n_for_each = max(math.ceil(_VAGUE_MULTIPLE * n_exact), min(_VAGUE_EXAMPLES, n_examples // 2))
    _measure_vague_heads(estimator, np.full(n_heads, n_for_each), for_vague)
    estimator.measure_up_to(_plan(shares, estimator.n_exact, budget, n_examples))
    goes_on = scouting
    while goes_on:
        goes_on = _measure_vague_heads(estimator, 3 * estimator.n_exact, budget + _VAGUE_PASSES)
    return means(estimator, pooled_correction(estimator))


def _shares(first_order: Table, costs: PerItem) -> PerItem:
    """Returns the proportions in which heads get examples.

    A first-order estimate is worse for a larger effect, and one that never varies says nothing. A
    late head's passes are short, so it gets more of them.
    """
    spread = first_order.std(1)
    poorness = np.where(spread > 0, spread / (np.median(spread) or 1), np.inf)
    return np.cbrt(np.clip(poorness, 1 / 3, 30) / costs**2)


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
def _measure_vague_heads(
    estimator: Estimator, n_more: Int[np.ndarray, " item"], budget: float
) -> bool:
    """Raises the examples of the few vaguest heads to `n_more`, and tells whether there were any.

    All passes together stay within `budget`.
    """
    n_more = np.minimum(n_more, estimator.n_examples)
    correction = pooled_correction(estimator)
    so_far = means(estimator, correction)
    size = np.abs(np.nan_to_num(so_far.change))
    error = np.nan_to_num(np.sqrt(correction.variance)) / estimator.counts.sum()
    is_vague = error > _PRECISION * np.maximum(size, size.max() / 4)
    is_vague &= error > so_far.margin / 8  # Otherwise only more data would narrow the interval.
    is_vague &= (error >= error.max() / 5) & (estimator.n_exact < n_more)
    n_wanted = estimator.n_exact.copy()
    for head in np.argsort(-error * is_vague)[: min(is_vague.sum(), _N_VAGUE_HEADS)]:
        if n_wanted.sum() + n_more[head] - n_wanted[head] <= budget:
            n_wanted[head] = n_more[head]
    were_any = bool((n_wanted > estimator.n_exact).any())
    estimator.measure_up_to(n_wanted)
    return were_any
