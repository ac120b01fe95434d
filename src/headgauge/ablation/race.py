"""Finds the `k` most damaging heads without measuring every head on all the data (`--top`).

The race is for the set that an exact sweep of this data would give.

1. One backward pass estimates every head's damage on every example. If the metric has no gradient,
   the estimates are all zero, and nothing else changes but the size of the first round.
2. Every head is ablated exactly on the first examples of one random order. `_first_round_size`
   says how many, which is one if the texts are long. The `Estimator` uses those to correct each
   head's estimated total. On a classifier, each head is first scouted (`scouting.py`).
3. The *line* lies midway between the `k`-th and the next largest total. A head is *undecided* if
   a wide interval of its total reaches the line. That interval allows only for the examples that
   the head has not had, so it shrinks to nothing as it gets them all. Few examples say
   little of their own spread, so `caution.py` blends that with the spread of the other heads.
4. Each undecided head gets a third more exact examples, and step 3 is repeated for all
   heads. So a head that had stopped runs again if the line moves to it.
5. The race ends when every head is decided, or has been measured on all examples.

A head stops when its estimate lies far from the line, which slightly favours estimates that err
away from it. So the race is for finding the set, and `--exact` for values without bias.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headgauge.ablation.assisted import Effort, summarise_means
from headgauge.ablation.budget import FEWEST_EXACT
from headgauge.ablation.caution import cautious_correction
from headgauge.ablation.estimate import Estimate, as_damage
from headgauge.ablation.estimator import Correction, Estimator, PerItem, Table, means
from headgauge.ablation.scouting import few_examples_may_matter, scout
from headgauge.ablation.slopes import Slopes, scored_counts, slopes, why_no_gradient
from headgauge.ablation.sweep import by_layer, check_reached, summarise, sweep
from headgauge.engine.engine import Engine
from headgauge.heads import Head
from headgauge.intervals import student_margin
from headgauge.results.ablation import Ablation
from headgauge.results.layers import ranked

_GROWTH = 4 / 3  # Of an undecided head's exact examples, in each round.
# A set is right only if every head is, and each is looked at in every round. So the intervals that
# decide are this many times as wide as 95% ones.
_WIDENING = 1.75
N_SCOUTED = 8


def race(engine: Engine, heads: Sequence[Head], k: int, effort: Effort) -> Ablation:
    """Races `heads` on the data's first mask, and returns the damage of each."""
    check_reached(engine, heads)
    mask = engine.masks[0]
    ids = engine.data.ids_scored_by(mask)
    if len(heads) <= k or len(ids) <= FEWEST_EXACT:  # There is nothing to save.
        return summarise(engine, heads, sweep(engine, heads)[:, :, 0])

    gradient = _gradient_if_any(engine, heads, ids, effort)
    first_order = gradient.changes if gradient else np.zeros((len(heads), len(ids)))
    counts = gradient.counts if gradient else scored_counts(engine, mask, ids)
    # The same exact passes score a classifier's accuracy, which is the engine's second metric.
    has_accuracy = len(engine.metrics) > 1
    accuracy_changes = np.zeros(first_order.shape)

    def measure_changes(items: list[int], columns: list[int]) -> Table:
        groups = [(heads[i],) for i in items]
        label = f"Race, {len(groups)} heads"
        changes = engine.changes(groups, label, [ids[i] for i in columns], sampled=True)
        if has_accuracy:
            accuracy_changes[np.ix_(items, columns)] = changes[:, :, 1, 0]
        return changes[:, :, 0, 0]

    random = np.random.default_rng([effort.seed, len(ids)])
    scouted = None
    if gradient and few_examples_may_matter(engine.data):
        scouted = scout(first_order, measure_changes, N_SCOUTED)
    estimator = Estimator(first_order, counts, measure_changes, random, scouted=scouted)
    correction = run_rounds(estimator, k, higher_is_better=engine.metrics[0].info.higher_is_better)

    corrected = means(estimator, correction)
    n_exact = by_layer(engine, heads, estimator.n_exact)
    if gradient:
        ablation = summarise_means(engine, heads, corrected, gradient.intact_totals)
        ablation = replace(ablation, n_exact=n_exact)
    else:
        # Only the examples that were drawn have been run, so the baseline and `n` count those.
        drawn_ids = [ids[i] for i in estimator.order[: estimator.n_exact.max()]]
        intact = engine.measure([()], "Baseline", drawn_ids)[0, :, 0]
        ablation = replace(summarise_means(engine, heads, corrected, intact), n=n_exact)
    if has_accuracy:
        total_change = estimator.extrapolate(accuracy_changes[:, estimator.order]).total
        accuracy_lost = as_damage(engine.metrics[1].info, total_change / counts.sum())
        ablation = replace(ablation, accuracy_delta=by_layer(engine, heads, accuracy_lost))
    return ablation


def _gradient_if_any(
    engine: Engine, heads: Sequence[Head], ids: list[int], effort: Effort
) -> Slopes | None:
    """Returns the gradient's estimates, or notes why there are none."""
    mask = engine.masks[0]
    obstacle = why_no_gradient(engine, heads, mask, ids[0])
    if not obstacle:
        gradient = slopes(engine, heads, mask, ids)
        if gradient.changes.any():
            return gradient
        obstacle = "the gradient is zero"
    effort.note(f"The race runs on exact ablations alone, since {obstacle}.")
    return None


def run_rounds(estimator: Estimator, k: int, *, higher_is_better: bool = False) -> Correction:
    """Measures until the top `k` are decided, and returns the last round's correction."""
    estimator.measure_up_to(_first_round_size(estimator))
    while True:
        correction = cautious_correction(estimator)
        total_change = estimator.first_order.sum(1) + correction.total
        total_damage = -total_change if higher_is_better else total_change
        margin = student_margin(np.sqrt(correction.variance), correction.degrees_of_freedom)
        reaches_line = np.abs(total_damage - _line(total_damage, k)) <= _WIDENING * margin
        undecided = reaches_line & (estimator.n_exact < estimator.n_examples)
        if not undecided.any():
            return correction
        n_grown = np.ceil(_GROWTH * estimator.n_exact).astype(int)
        estimator.measure_up_to(np.where(undecided, n_grown, estimator.n_exact))


def _first_round_size(estimator: Estimator) -> int:
    """Returns enough examples to hold a certain number of scored positions, within limits.

    The upper limit is for classifiers, whose examples each score one position.
    """
    if estimator.first_order.any():
        n_positions, fewest_examples, most_examples = 96, 1, 16
    else:  # The exact passes alone must tell the heads apart.
        n_positions, fewest_examples, most_examples = 320, 3, 32
    n_examples = math.ceil(n_positions / estimator.counts.mean())
    return min(max(n_examples, fewest_examples), most_examples)


def _line(damage: PerItem, k: int) -> float:
    """Returns the midpoint between the first `k` finite damages and the rest, if there are any."""
    largest_first = np.sort(damage[np.isfinite(damage)])[::-1]
    if len(largest_first) <= k:
        return -math.inf
    return (largest_first[k - 1] + largest_first[k]) / 2


def tied_at_the_line(ablation: Ablation, k: int) -> list[Head]:
    """Returns the heads that cannot be told from some head on the other side of the line.

    This asks whether other data could give another top `k`, so it uses the reported intervals.
    """
    heads = ranked(ablation.delta)
    delta, low, high = (
        np.array([table[layer][number] for layer, number in heads])
        for table in (ablation.delta, ablation.low, ablation.high)
    )
    tied = is_tied(Estimate(delta, low, high), k, ablation.noise_floor or 0)
    return [heads[i] for i in np.flatnonzero(tied)]


def is_tied(largest_first: Estimate, k: int, noise_floor: float = 0) -> np.ndarray:
    """Tells of each damage whether it fails to differ from one on the other side of the line.

    Two damages differ if their gap is beyond the noise floor, and beyond the arms of their
    intervals that face each other, added as independent errors are.
    """
    delta, low, high = largest_first.delta, largest_first.low, largest_first.high
    # These have a row for each head in the top `k`, and a column for each other head.
    gaps = delta[:k, None] - delta[k:]
    facing_arms = np.hypot((delta - low)[:k, None], (high - delta)[k:])
    is_tied_pair = gaps <= np.fmax(facing_arms, noise_floor)
    return np.concatenate([is_tied_pair.any(1), is_tied_pair.any(0)])
