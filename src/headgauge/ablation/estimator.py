"""Corrects a gradient's estimates on all examples by exact passes on a few, without bias.

An *item* is something whose effect is wanted: a head that is ablated, or a head that is patched at
one position. One backward pass estimates, to first order, how every item changes the metric on an
example, while an exact change costs a forward pass for each item. So the examples are drawn into
one order, with better chances for those whose estimates are large, and each item is measured
exactly on the first few. The errors of the estimates there, weighted to undo the chances, tell how
far off their sum over all examples is. This is a control variate: poor estimates widen the interval
and bias nothing, and with estimates of zero it is plain sampling.

Each of its users has a rule for how many exact examples an item gets. The rules are `spend_budget`
in `budget.py` for `--exact`, `run_rounds` in `race.py` for `--top`, and `run_until_settled` in
`circuits/positions.py`.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from headgauge.intervals import margin_of_sum, student_margin

Table = Float[np.ndarray, "item example"]  # Each entry is summed over an example's positions.
PerItem = Float[np.ndarray, " item"]
# Given rows and columns of the table, it makes the exact passes and returns their changes.
MeasureChanges = Callable[[list[int], list[int]], Table]
_SHARE_BY_LENGTH = 0.2


@dataclass(frozen=True, eq=False)
class Correction:
    """Holds what exact passes add to each item's estimates, summed over all examples.

    Its `variance` says how much other draws from the same examples would change it. That is zero
    for an item that was measured on all of them.
    """

    total: PerItem
    variance: PerItem
    degrees_of_freedom: PerItem  # Of the variance, which is itself estimated.


@dataclass(frozen=True, eq=False)
class Means:
    """Holds each item's mean change for a scored position, with the margin of its 95% interval."""

    change: PerItem
    margin: PerItem
    n_exact: Int[np.ndarray, " item"]


@dataclass(frozen=True, eq=False)
class Scouted:
    """Holds exact passes that were made before any draw. See `scouting.py`."""

    is_known: Bool[np.ndarray, "item example"]
    errors: Table  # Exact less estimate, and zero where nothing is known.


class Estimator:
    """Holds first-order estimates, and corrects them by the exact passes that it is asked for.

    `counts` are the numbers of scored positions of the examples. What was `scouted` takes the
    place of its estimates. The draws follow the estimates, or else those in `guide`.
    """

    def __init__(
        self,
        first_order: Table,
        counts: Float[np.ndarray, " example"],
        measure_changes: MeasureChanges,
        random: np.random.Generator,
        *,
        scouted: Scouted | None = None,
        guide: Table | None = None,
    ) -> None:
        scouted = scouted or Scouted(np.zeros(first_order.shape, bool), np.zeros(first_order.shape))
        weights = _drawing_weights(first_order if guide is None else guide, counts)
        # What one draw would predict for all examples, if its error were like the scouted ones.
        squares = ((scouted.errors / weights) ** 2).sum(1)
        self._surprise = np.sqrt(squares / np.maximum(scouted.is_known.sum(1), 1)) * weights.sum()
        # This is the same as drawing one example after another, in proportion to their weights.
        drawn = np.argsort(random.exponential(size=len(counts)) / weights)
        weight_left = weights[drawn][::-1].cumsum()[::-1]

        self.n_items, self.n_examples = first_order.shape
        self.n_exact = np.zeros(self.n_items, int)
        self._measure_changes = measure_changes
        # From here on, every axis of examples is in the order of the draws.
        self.order = drawn
        self.chances = weights[drawn] / weight_left  # Of each draw, given those before it.
        self.counts = counts[self.order]
        self.first_order = (first_order + scouted.errors)[:, self.order]
        self.is_scouted = scouted.is_known[:, self.order]
        self.errors = np.zeros(self.first_order.shape)  # Exact less estimate; zero until measured.

    def measure_up_to(self, n_wanted: Int[np.ndarray, " item"] | int) -> None:
        """Makes exact passes until each item has had its first `n_wanted` examples, or all."""
        n_after = np.clip(n_wanted, self.n_exact, self.n_examples)
        # Items that need the same examples are measured in one call, and so share batches.
        for start, stop in itertools.pairwise(np.union1d(self.n_exact, n_after).tolist()):
            items = np.flatnonzero((self.n_exact <= start) & (n_after >= stop))
            if len(items):
                exact = self._measure_changes(items.tolist(), self.order[start:stop].tolist())
                self.errors[items, start:stop] = exact - self.first_order[items, start:stop]
        self.n_exact = n_after

    @property
    def is_measured(self) -> np.ndarray:
        """Tells for each item and example whether the exact pass was made."""
        return np.arange(self.n_examples) < self.n_exact[:, None]

    def correction(self) -> Correction:
        """Returns the sum of the estimates' errors over all examples, as the draws predict it.

        The draws may all have missed the rare examples with large errors, so the variance allows
        for one more draw with an error like the scouted ones.
        """
        drawn = self.extrapolate(self.errors)
        return replace(drawn, variance=drawn.variance + self.unseen_variance)

    @property
    def unseen_variance(self) -> PerItem:
        """Returns what one more draw would add, if its error were like the scouted ones."""
        share_unmeasured = 1 - self.n_exact / self.n_examples
        return (self._surprise / self.n_exact) ** 2 * share_unmeasured

    @np.errstate(invalid="ignore", over="ignore")  # Without some head, outputs may not be finite.
    def extrapolate(self, values: Table) -> Correction:
        """Predicts each item's sum of `values` over all examples from those that it was given.

        Each draw makes an unbiased prediction: the values before it as they are, and for all the
        rest its own value over its chance. These are averaged, which is Des Raj's estimator.
        """
        n_drawn = self.n_exact.max()
        values = values[:, :n_drawn]
        predictions = values.cumsum(1) - values + values / self.chances[:n_drawn]
        # A later draw leaves less unknown, so it counts more, and the last leaves nothing unknown.
        # With equal chances, these weights give the plain mean of the sample.
        n_left = self.n_examples - np.arange(n_drawn)
        weights = self.is_measured[:, :n_drawn] / np.maximum(n_left * (n_left - 1), 1)
        weights /= weights.sum(1, keepdims=True)
        total = (weights * predictions).sum(1)
        degrees_of_freedom = np.maximum(self.n_exact - 1, 1)
        variance = (weights * (predictions - total[:, None]) ** 2).sum(1) / degrees_of_freedom
        is_complete = self.n_exact == self.n_examples
        return Correction(
            total=np.where(is_complete, values.sum(1), total),
            variance=np.where(is_complete, 0, variance),
            degrees_of_freedom=degrees_of_freedom,
        )

    @np.errstate(invalid="ignore", over="ignore")
    def changes(self) -> Table:
        """Returns exact changes where they were measured, and corrected estimates elsewhere.

        The rest of the correction is spread evenly over the positions that were not measured.
        """
        unmeasured_counts = np.where(self.is_measured, 0, self.counts)
        rest = self.correction().total - self.errors.sum(1)
        rest_per_position = rest / np.maximum(unmeasured_counts.sum(1), 1)
        return self.first_order + self.errors + rest_per_position[:, None] * unmeasured_counts


def _drawing_weights(first_order: Table, counts: np.ndarray) -> Float[np.ndarray, " example"]:
    """Favours the examples on which the estimates are large, since their errors are large there.

    A classifier's errors lie almost wholly in the few examples of which it is unsure.
    """
    by_length = counts / counts.sum()
    squares = first_order[first_order.any(1)] ** 2
    if not squares.any():
        return by_length
    # Each item has the same say, however large its effect.
    size = np.sqrt((squares / squares.mean(1, keepdims=True)).mean(0))
    # Some weight goes by length alone, since damage may hide where the gradient vanishes.
    return _SHARE_BY_LENGTH * by_length + (1 - _SHARE_BY_LENGTH) * size / size.sum()


@np.errstate(invalid="ignore", over="ignore")
def means(estimator: Estimator, correction: Correction | None = None) -> Means:
    """Returns the means over all examples. `correction` may bring a better variance.

    The interval allows for two things: other examples would give another mean, and other draws
    another correction.
    """
    correction = correction or estimator.correction()
    changes, counts = estimator.changes(), estimator.counts
    n_examples, n_scored = len(counts), counts.sum()

    mean = changes.sum(1) / n_scored
    mean[~np.isfinite(mean)] = np.nan
    # The changes lack the spread of the errors that were not measured. This factor adds it.
    unseen_spread = 1 + estimator.n_exact / n_examples
    margin = margin_of_sum(
        (_variance_of_sums(changes, counts), n_examples - 1),
        (unseen_spread * correction.variance, correction.degrees_of_freedom),
    )
    n_known = (estimator.is_measured | estimator.is_scouted).sum(1)
    return Means(mean, margin / n_scored, n_known)


def margin_over_examples(changes: Table, counts: Float[np.ndarray, " example"]) -> PerItem:
    """Returns the margin of each item's mean, if its `changes` were exact."""
    standard_error = np.sqrt(_variance_of_sums(changes, counts)) / counts.sum()
    return student_margin(standard_error, len(counts) - 1)


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def _variance_of_sums(changes: Table, counts: Float[np.ndarray, " example"]) -> PerItem:
    """Returns by how much other examples would change each item's sum."""
    residuals = changes - changes.sum(1, keepdims=True) / counts.sum() * counts
    return (residuals**2).sum(1) * len(counts) / (len(counts) - 1)
