"""Finding the most damaging heads without giving every head all the data."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headgauge.ablation.assisted import Effort, summarise_corrected
from headgauge.ablation.control import FEWEST, Corrected, Draws, Measure, with_interval
from headgauge.ablation.estimate import estimate
from headgauge.ablation.slopes import Slopes, slopes, why_no_gradient
from headgauge.ablation.sweep import check_reached, summarise
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import N_SUMS, Totals
from headgauge.heads import Head
from headgauge.results.ablation import Ablation
from headgauge.results.layers import per_layer, ranked

_FIRST_POSITIONS = 384  # Scored in the first round; fewer say too little about a head.
_FIRST_EXAMPLES = 3
_FIRST_HELPED = 96, 16  # With the gradient's help: positions, and at most so many examples.
_BORROWED = 3  # The spread that other heads have shown counts as much as so many examples.


def race(engine: Engine, heads: Sequence[Head], k: int, effort: Effort) -> Ablation:
    """Every round doubles the exact examples of the heads that could still be on either side of
    the line between the first `k` and the rest."""
    check_reached(engine, heads)
    mask = engine.masks[0]
    ids = engine.data.scoring(mask)
    if len(heads) > k and len(ids) > FEWEST:
        if not (why := why_no_gradient(engine, heads, mask, ids[0])):
            if (first := slopes(engine, heads, mask, ids)).changes.any():
                return _helped(engine, heads, k, ids, first, effort.seed)
            why = "the gradient is zero"
        effort.note(f"The race runs on exact ablations alone, since {why}.")
    return summarise(engine, heads, _unhelped(engine, heads, k, effort.seed)[:, :, 0])


def _helped(
    engine: Engine, heads: Sequence[Head], k: int, ids: list[int], first: Slopes, seed: int
) -> Ablation:
    random, beside = np.random.default_rng([seed, len(ids)]), np.zeros_like(first.changes)
    draws = Draws.of(np.arange(len(ids)), first.changes, first.counts, random)

    def measure(slots: Sequence[int], places: Sequence[int]) -> np.ndarray:
        groups, label = [(heads[slot],) for slot in slots], f"Race, {len(slots)} heads"
        changes = engine.changes(groups, label, [ids[at] for at in places])[..., 0]
        beside[np.ix_(slots, places)] = changes[..., -1]
        return changes[..., 0]

    sign = -1 if engine.metrics[0].info.higher_is_better else 1
    found = run_rounds(draws, measure, k, sign)
    ablation = summarise_corrected(engine, heads, first, found)
    if len(engine.metrics) == 1:
        return ablation
    gained = replace(draws, errors=beside[:, draws.order]).total_error(found.n_exact)[0]
    lost = dict(zip(heads, 0.0 - gained / first.counts.sum(), strict=True))
    return replace(ablation, accuracy_delta=per_layer(engine.model.layers, lost))


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def run_rounds(draws: Draws, measure: Measure, k: int, sign: int = 1) -> Corrected:
    """Races for what an exact sweep of these examples would give, so a head that has seen them all
    is settled. One that has left comes back if the line moves to it.

    A few examples say little of their own spread. It grows with a head's damage and with the spread
    of its estimates, so each head borrows that proportion from those which ran longer.
    """
    n_heads, size = draws.guesses.shape
    first = min(math.ceil(_FIRST_HELPED[0] / draws.counts.mean()), _FIRST_HELPED[1], size)
    sizes, wanted = np.zeros(n_heads, int), np.full(n_heads, first)
    proportions = np.full(n_heads, np.nan)
    while (wanted > sizes).any():
        draws.fill(measure, sizes, wanted)
        sizes = wanted
        error, own = draws.total_error(sizes)
        unit = (error**2 + size**2 * draws.guesses.var(1)) * (1 / sizes - 1 / size)
        proportions = np.where((sizes > 1) & (unit > 0), own / unit, proportions)
        known = proportions[np.isfinite(proportions)]
        borrowed = unit * (known.mean() if len(known) else 1)
        variance = (_BORROWED * borrowed + (sizes - 1) * own) / (_BORROWED + sizes - 1)
        totals = sign * (draws.guesses.sum(1) + error)
        running = np.abs(totals - _line(totals, k)) <= 2 * np.sqrt(variance)
        wanted = np.where(running, np.minimum(2 * sizes, size), sizes)
    freedom = _BORROWED + sizes - 1
    return with_interval(draws.completed(sizes), draws.counts, variance, sizes, freedom)


def _unhelped(engine: Engine, heads: Sequence[Head], k: int, seed: int) -> Totals:
    """Exact ablations, as (head, metric, mask), each on as many examples as its place needed."""
    data = engine.data
    order = np.random.default_rng([seed, data.size]).permutation(data.size).tolist()
    per_example = max(next(iter(data.n_scored.values())) / data.size, 1)
    enough = min(math.floor(_FIRST_POSITIONS / per_example), 32)
    sums = np.zeros((len(heads), len(engine.metrics), len(engine.masks), N_SUMS))
    running, start, stop = np.arange(len(heads)), 0, max(enough, _FIRST_EXAMPLES)
    while len(running) and start < data.size:
        groups = [(heads[i],) for i in running.tolist()]
        label = f"Race, {len(running)} heads"
        sums[running] += engine.measure(groups, label, order[start:stop]).sums
        so_far = estimate(engine.metrics[0].info, Totals(sums)[:, 0, 0])
        # A spread from a few examples can be far too small by chance, so none counts as less than
        # that of a typical running head.
        errors = np.nan_to_num(so_far.standard_error[running], nan=np.inf)
        gaps = np.abs(so_far.delta[running] - _line(so_far.delta, k))
        running = running[~(gaps > 2 * np.maximum(errors, np.median(errors)))]
        start, stop = stop, 2 * stop
    return Totals(sums)


def _line(means: np.ndarray, k: int) -> float:
    """Between the first `k` and the rest. NaN if there is no rest."""
    ordered = np.sort(means[np.isfinite(means)])[::-1]
    return ordered[k - 1 : k + 1].mean() if len(ordered) > k else np.nan


def tied_at_the_line(ablation: Ablation, k: int) -> list[Head]:
    """Heads that cannot be told from some head on the other side of the line after the first `k`.

    Two damages differ if their gap is beyond the noise floor, and beyond the arms of their
    intervals that face each other, added as independent errors are.
    """
    heads = ranked(ablation.delta)
    delta, low, high = (
        np.array([values[i][h] for i, h in heads])
        for values in (ablation.delta, ablation.low, ablation.high)
    )
    reach = np.hypot((delta - low)[:k, None], (high - delta)[k:])
    tied = delta[:k, None] - delta[k:] <= np.fmax(reach, ablation.noise_floor or 0)
    return list(itertools.compress(heads, [*tied.any(1), *tied.any(0)]))
