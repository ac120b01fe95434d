"""Many cheap estimates, corrected without bias by a few exact measurements.

The examples are split into two halves, and each is put in a random order that favours those on
which the estimates are large. A head is measured on the first few of each order. How many is
decided by its errors on the other half, so that no choice flatters the result.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from headgauge.intervals import margin_of_sum

# The exact changes for some heads on some examples, both given by their places.
Measure = Callable[[Sequence[int], Sequence[int]], Float[np.ndarray, "head example"]]
Sizes = Int[np.ndarray, " head"]
FEWEST = 4  # Two in each half, since one has no spread.
_BY_LENGTH = 0.3  # This share of the chances, since damage may hide where the gradient vanishes.
_GROWTH = 1.3  # Heads share batches, so their numbers of examples come in steps.
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Corrected:
    """The mean change for each scored position, with half the width of its 95% interval."""

    change: Float[np.ndarray, " head"]
    standard_error: Float[np.ndarray, " head"]
    margin: Float[np.ndarray, " head"]
    n_exact: Int[np.ndarray, " head"]


@dataclass(frozen=True, eq=False)
class Draws:
    """Some examples in a random order. Each head is measured on as many of the first as it gets."""

    order: Int[np.ndarray, " example"]
    chances: Float[np.ndarray, " example"]  # Of each being drawn, given those before it.
    counts: Float[np.ndarray, " example"]
    guesses: Float[np.ndarray, "head example"]
    errors: Float[np.ndarray, "head example"]  # Of the guesses; zero until they are measured.

    @staticmethod
    def of(
        own: np.ndarray, guesses: np.ndarray, counts: np.ndarray, random: np.random.Generator
    ) -> "Draws":
        """A classifier's errors lie almost wholly in the few examples of which it is unsure."""
        sway = np.sqrt((guesses**2 / ((guesses**2).mean(1, keepdims=True) + _TINY)).mean(0))
        by_length, by_sway = counts / counts.sum(), sway / (sway.sum() + _TINY)
        weights = _BY_LENGTH * by_length + (1 - _BY_LENGTH) * by_sway
        order = own[np.argsort(random.exponential(size=len(own)) / weights[own])]
        chances = weights[order] / weights[order][::-1].cumsum()[::-1]
        unknown = np.zeros((len(guesses), len(own)))
        return Draws(order, chances, counts[order], guesses[:, order], unknown)

    def fill(self, measure: Measure, done: Sizes | int, sizes: Sizes) -> None:
        for start, stop in itertools.pairwise(np.union1d(done, sizes).tolist()):
            if len(heads := np.flatnonzero((done <= start) & (sizes >= stop))):
                exact = measure(heads.tolist(), self.order[start:stop].tolist())
                self.errors[heads, start:stop] = exact - self.guesses[heads, start:stop]

    def poorness(self, n_seen: int) -> Float[np.ndarray, " head"]:
        """The share of the damage that its estimate misses, as a standard deviation."""
        missed = (self.errors**2 / self.chances)[:, :n_seen].mean(1) / len(self.order)
        return np.sqrt(np.nan_to_num(missed / (missed + self.guesses.var(1) + _TINY)))

    def total_error(self, sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
        """With the variance that comes from measuring only so many.

        Each draw gives an unbiased total: the errors before it as they are, and its own over its
        chance (Des Raj's estimator). Later draws leave less unknown, and count more.
        """
        place, size = np.arange(len(self.order)), len(self.order)
        totals = self.errors.cumsum(1) - self.errors + self.errors / self.chances
        weights = (place < sizes[:, None]) / np.maximum((size - place) * (size - place - 1), 1e-12)
        weights /= weights.sum(1, keepdims=True)
        mean = (weights * totals).sum(1)
        variance = (weights * (totals - mean[:, None]) ** 2).sum(1) / np.maximum(sizes - 1, 1)
        return mean, variance * (sizes < size)

    def completed(self, sizes: Sizes) -> Float[np.ndarray, "head example"]:
        """The changes, with what is left of the total error spread over the positions not seen."""
        unseen = (np.arange(len(self.order)) >= sizes[:, None]) * self.counts
        rest = (self.total_error(sizes)[0] - self.errors.sum(1)) / np.maximum(unseen.sum(1), 1)
        return self.guesses + self.errors + rest[:, None] * unseen


@np.errstate(invalid="ignore", over="ignore")  # Without some head, the output may not be finite.
def corrected(
    guesses: Float[np.ndarray, "head example"],
    counts: Float[np.ndarray, " example"],
    measure: Measure,
    n_exact: int,
    random: np.random.Generator,
) -> Corrected:
    """`guesses` are summed over each example's `counts` positions, as exact changes are.

    `n_exact` is at least `FEWEST`, and less than the number of examples.
    """
    parts = np.array_split(random.permutation(len(counts)), 2)
    halves = [Draws.of(own, guesses, counts, random) for own in parts]
    pilot = max(n_exact // 4, FEWEST // 2)
    for half in halves:
        half.fill(measure, 0, np.full(len(guesses), pilot))
    variance, n_measured = np.zeros((2, len(guesses)))
    filled, poorness = guesses.copy(), [half.poorness(pilot) for half in halves]
    for half, by_the_other in zip(halves, reversed(poorness), strict=True):
        size = len(half.order)
        sizes = _allocate(by_the_other, n_exact * size / len(counts), pilot, size)
        half.fill(measure, pilot, sizes)
        variance, n_measured = variance + half.total_error(sizes)[1], n_measured + sizes
        filled[:, half.order] = half.completed(sizes)
    return with_interval(filled, counts, variance, n_measured, n_measured - 2)


def _allocate(poorness: np.ndarray, mean: float, least: int, most: int) -> np.ndarray:
    """A number of examples for each head: `mean` on average, and more where it is poor."""
    rungs = np.unique(np.minimum(np.round(least * _GROWTH ** np.arange(64)), most)).astype(int)
    poorness = poorness + poorness.mean() / 2 + 1e-9  # It rests on very few examples.
    # The steps from rung to rung are taken in the order of the variance that an example saves.
    gains = poorness[:, None] ** 2 / (rungs[:-1] * rungs[1:])
    heads, steps = np.divmod(np.argsort(-gains, axis=None, kind="stable"), max(len(rungs) - 1, 1))
    affordable = np.diff(rungs)[steps].cumsum() <= (mean - least) * len(poorness)
    return rungs[np.bincount(heads[affordable], minlength=len(poorness))]


def with_interval(
    filled: Float[np.ndarray, "head example"],
    counts: Float[np.ndarray, " example"],
    variance: Float[np.ndarray, " head"],
    n: np.ndarray,
    freedom: np.ndarray,
) -> Corrected:
    """Other examples would give another mean, and other draws another correction.

    That has the `variance`, known with some degrees of `freedom`, from `n` exact examples.
    """
    size, n_scored = len(counts), counts.sum()
    change = np.nan_to_num(filled.sum(1) / n_scored, nan=np.nan, posinf=np.nan, neginf=np.nan)
    of_examples = ((filled - change[:, None] * counts) ** 2).sum(1) * size / (size - 1)
    of_draws = variance * (1 + n / size)  # `filled` lacks the spread of the errors not measured.
    error = np.sqrt(of_examples + of_draws) / n_scored
    margin = margin_of_sum((of_examples, size - 1), (of_draws, freedom)) / n_scored
    return Corrected(change, error, margin, n.astype(int))
