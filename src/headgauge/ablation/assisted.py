"""Sweeps every mask, either exactly or with the gradient's help on as few exact passes as asked."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from headgauge.ablation.estimate import estimate_from_means
from headgauge.ablation.estimator import Estimator, Means, MeasureChanges, PerItem, Table, means
from headgauge.ablation.scouting import few_examples_may_matter, scout
from headgauge.ablation.slopes import slopes, why_no_gradient
from headgauge.ablation.sweep import by_layer, check_reached, summarise, sweep
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals
from headgauge.heads import Head
from headgauge.results.ablation import Ablation
from headgauge.spelling import option

FEWEST_EXACT = 4  # Two in each half of the examples, since one has no spread.
_N_LEADERS = 4
_LEADERS_PRECISION = 0.1  # The standard error that their draws may leave, as a share of the damage.
_LEADERS_SHARE = (
    1 / 12
)  # Of the budget. Where heads are scouted, they get the passes below instead.
_LEADERS_PASSES = 768


@dataclass(frozen=True, kw_only=True)
class Effort:
    """Says how many exact passes a sweep may make, and where it reports a change of plan."""

    exact: int | None  # Examples on which a head is measured exactly, on average. None for all.
    seed: int
    note: Callable[[str], None]

    def note_all_exact(self, why: str) -> None:
        self.note(f"Every example is measured exactly, despite {option('exact')}, since {why}.")


def ablations(
    engine: Engine, heads: Sequence[Head], effort: Effort, label: str = "Ablation"
) -> dict[str, Ablation]:
    """Ablates each head alone, and returns the result for each mask."""
    check_reached(engine, heads)
    if effort.exact is not None:
        if effort.exact < FEWEST_EXACT:
            effort.note(
                f"An interval needs {FEWEST_EXACT} exact examples, so each head gets as many."
            )
            effort = replace(effort, exact=FEWEST_EXACT)
        ids_by_mask = {mask: engine.data.ids_scored_by(mask) for mask in engine.masks}
        if _gradient_helps(engine, heads, ids_by_mask, effort):
            return {
                mask: _assisted(engine, heads, mask, ids, effort, label)
                for mask, ids in ids_by_mask.items()
            }
    totals = sweep(engine, heads, label)
    return {mask: _exact(engine, heads, totals, mask, effort) for mask in engine.masks}


def _gradient_helps(
    engine: Engine, heads: Sequence[Head], ids_by_mask: dict[str, list[int]], effort: Effort
) -> bool:
    """Tells whether there is a gradient, and whether using it saves any passes."""
    assert effort.exact
    # Each mask needs exact passes of its own, while one exact sweep scores all masks.
    if sum(min(len(ids), effort.exact) for ids in ids_by_mask.values()) >= engine.data.size:
        return False
    largest_mask = max(ids_by_mask, key=lambda mask: len(ids_by_mask[mask]))
    ids = ids_by_mask[largest_mask]
    if len(ids) <= effort.exact:
        return False
    obstacle = why_no_gradient(engine, heads, largest_mask, ids[0])
    if obstacle:
        effort.note_all_exact(obstacle)
    return not obstacle


def _exact(
    engine: Engine, heads: Sequence[Head], totals: Totals, mask: str, effort: Effort
) -> Ablation:
    ablation = summarise(engine, heads, totals[:, :, engine.masks.index(mask)])
    return replace(ablation, n_exact=ablation.n) if effort.exact else ablation


def _assisted(
    engine: Engine, heads: Sequence[Head], mask: str, ids: list[int], effort: Effort, label: str
) -> Ablation:
    """Sweeps one mask, which scores the examples `ids`. It is exact if that saves nothing."""
    assert effort.exact
    groups = [(head,) for head in heads]
    scouting = few_examples_may_matter(engine.data)
    if len(ids) <= effort.exact * (3 if scouting else 1):
        return _exact(engine, heads, engine.measure(groups, label, ids), mask, effort)
    gradient = slopes(engine, heads, mask, ids)
    if not gradient.changes.any():
        effort.note_all_exact(f"the gradient of {engine.metrics[0].info.name} is zero")
        return _exact(engine, heads, engine.measure(groups, label, ids), mask, effort)

    def measure_changes(items: list[int], columns: list[int]) -> Table:
        changes = engine.changes([groups[i] for i in items], label, [ids[i] for i in columns])
        return changes[:, :, 0, engine.masks.index(mask)]

    random = np.random.default_rng([effort.seed, len(ids)])
    corrected = spend_budget(
        gradient.changes,
        gradient.counts,
        measure_changes,
        effort.exact,
        random,
        scouting=scouting,
    )
    return replace(
        summarise_means(engine, heads, corrected, gradient.intact_totals),
        n_exact=by_layer(engine, heads, corrected.n_exact),
    )


def summarise_means(
    engine: Engine, heads: Sequence[Head], corrected: Means, intact: Totals
) -> Ablation:
    """Builds the result from an estimator's means, and the intact model's totals by metric."""
    damages = estimate_from_means(engine.metrics[0].info, corrected, intact[0])
    for_each_head = Totals(np.broadcast_to(intact.sums, (len(heads), *intact.sums.shape)))
    # Accuracy has no gradient, and a few examples would say nothing of its change.
    return replace(summarise(engine, heads, for_each_head, damages), accuracy_delta=None)


def spend_budget(
    first_order: Table,
    counts: Float[np.ndarray, " example"],
    measure_changes: MeasureChanges,
    n_exact: int,
    random: np.random.Generator,
    *,
    scouting: bool = False,
) -> Means:
    """Gives each head `n_exact` exact examples on average, and more where its estimates are poor.

    If the errors on an example decided how much that example counts, the mean would be biased. So
    the examples are split into halves, and a head's number in each follows from its errors in the
    other. `n_exact` is at least `FEWEST_EXACT`, and less than the number of examples.

    With `scouting`, twice as many examples again are chosen for each head, and the leaders get
    further passes beyond the budget.
    """
    scouted = scout(first_order, measure_changes, 2 * n_exact) if scouting else None
    halves = [
        Estimator(first_order, counts, measure_changes, random, columns, scouted)
        for columns in np.array_split(random.permutation(len(counts)), 2)
    ]
    for half in halves:
        half.measure_up_to(FEWEST_EXACT // 2)
    poorness = [_poorness(half) for half in halves]
    budget = n_exact * len(first_order)
    for_all = budget if scouting else budget * (1 - _LEADERS_SHARE)
    for half, poorness_in_other in zip(halves, reversed(poorness), strict=True):
        budget_of_half = for_all * half.n_examples / len(counts)
        half.measure_up_to(_allocate(half, poorness_in_other, budget_of_half))
    _measure_leaders_further(halves, budget + (_LEADERS_PASSES if scouting else 0))
    return means(halves)


@np.errstate(invalid="ignore")
def _measure_leaders_further(halves: Sequence[Estimator], budget: int) -> None:
    """Doubles the examples of the heads that may matter most, until their damage is well known.

    The one that is least well known goes first, as long as all passes stay within `budget`.
    """
    n_scored = sum(half.counts.sum() for half in halves)
    while True:
        so_far = means(halves)
        size = np.abs(np.nan_to_num(so_far.change))
        error = np.sqrt(sum(half.correction().variance for half in halves)) / n_scored
        n_drawn = np.sum([half.n_exact for half in halves], axis=0)
        is_vague = error > _LEADERS_PRECISION * np.maximum(size, size.max() / 4)
        is_vague &= error > so_far.margin / 8  # Otherwise only more data would narrow the interval.
        is_affordable = n_drawn <= budget - n_drawn.sum()
        leaders = np.argsort(-(size + np.nan_to_num(so_far.margin)))[:_N_LEADERS]
        waiting = leaders[(is_vague & is_affordable)[leaders]]
        if not len(waiting):
            return
        factors = 1 + (np.arange(len(size)) == waiting[error[waiting].argmax()])
        for half in halves:
            half.measure_up_to(half.n_exact * factors)


@np.errstate(invalid="ignore", over="ignore")  # Without some head, outputs may not be finite.
def _poorness(half: Estimator) -> PerItem:
    """Returns the share of each head's spread that its estimates miss, from 0 to 1."""
    missed = (half.errors**2).sum(1) / half.n_exact
    poorness = np.sqrt(np.nan_to_num(missed / (missed + half.first_order.var(1))))
    # It rests on very few examples, so no head is taken to be far better than the others.
    return poorness + poorness.mean() / 2


def _allocate(half: Estimator, poorness: PerItem, budget: float) -> Int[np.ndarray, " item"]:
    """Returns a number of examples for each head, which together stay within `budget`.

    A head's variance goes as `poorness**2 / n`. Step by step, the head for which a further example
    saves the most variance gets half as many again. Such steps let heads share batches.
    """
    n_wanted = half.n_exact.copy()
    budget -= n_wanted.sum()

    def next_step(item: int) -> tuple[float, int, int]:
        n_next = min(n_wanted[item] + n_wanted[item] // 2, half.n_examples)
        saving = poorness[item] ** 2 / (n_wanted[item] * n_next)
        return -saving, n_next, item  # A heap gives its smallest entry first.

    steps = sorted(next_step(item) for item in range(half.n_items))
    while steps:
        _, n_next, item = heapq.heappop(steps)
        if 0 < n_next - n_wanted[item] <= budget:
            budget -= n_next - n_wanted[item]
            n_wanted[item] = n_next
            heapq.heappush(steps, next_step(item))
    return n_wanted
