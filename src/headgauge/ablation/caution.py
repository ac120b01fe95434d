"""Guards against variances that are too small by chance.

A few examples can happen to agree, and one shows no spread at all. So a head's own variance is
blended with what the other heads have shown.
"""

import numpy as np

from headgauge.ablation.estimator import Correction, Estimator, PerItem

# What the other heads suggest counts as much as so many examples: in an interval, and in the race.
_POOLED_EXAMPLES = 4
_BORROWED_EXAMPLES = 6


@np.errstate(invalid="ignore", over="ignore", divide="ignore")  # Outputs may not be finite.
def pooled_correction(estimator: Estimator) -> Correction:
    """Returns the estimator's correction, with a variance that rests on more than a few examples.

    A head's errors spread about as widely as they are large. Their size is judged from its own
    mean error, and from its estimates: an error of second order goes as their variance.
    """
    drawn = estimator.extrapolate(estimator.errors)
    sampling_factor, own_spread = _spread_of_one_example(estimator, drawn)
    is_known = np.isfinite(own_spread)
    own_freedom = np.where(is_known, estimator.n_exact - 1, 0)

    mean_error = drawn.total / estimator.n_examples
    variance_of_estimates = estimator.first_order.var(1)
    ratios = np.abs(mean_error) / variance_of_estimates
    typical_ratio = np.median(ratios[np.isfinite(ratios)]) if np.isfinite(ratios).any() else 0
    size = mean_error**2 + (typical_ratio * variance_of_estimates) ** 2 / 2
    size = np.where(size == 0, np.nanmedian([0, *size]), size)  # Such a head has shown nothing.
    lent_freedom = own_freedom.sum()
    shares = np.nan_to_num(own_spread / (own_spread + size))
    share = (own_freedom * shares).sum() / max(lent_freedom, 1)
    # Errors have long tails, so the fewer there are, the more often they all look small.
    borrowed_spread = (1 + 1 / estimator.n_exact) * size * share / (1 - share)

    # Little can be borrowed from few heads, and nothing from oneself.
    borrowed_freedom = np.clip((lent_freedom - own_freedom) / 8, 0, _POOLED_EXAMPLES)
    degrees_of_freedom = own_freedom + borrowed_freedom
    squares = own_freedom * np.nan_to_num(own_spread) + borrowed_freedom * borrowed_spread
    variance = np.where(sampling_factor > 0, sampling_factor * squares / degrees_of_freedom, 0)
    variance += estimator.unseen_variance
    return Correction(drawn.total, variance, np.maximum(degrees_of_freedom, 1))


def _spread_of_one_example(estimator: Estimator, correction: Correction) -> tuple[PerItem, PerItem]:
    """Splits the variance of each total into a factor, and the *spread* of one example."""
    n_exact, n_examples = estimator.n_exact, estimator.n_examples
    sampling_factor = n_examples**2 * (1 / n_exact - 1 / n_examples)
    # One example shows no spread, and a head that has had all examples needs none. Both get NaN.
    return sampling_factor, np.where(n_exact > 1, correction.variance / sampling_factor, np.nan)


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def cautious_correction(estimator: Estimator) -> Correction:
    """Returns the correction with a variance that errs high, since the race stops heads by it."""
    correction = estimator.correction()
    n_exact, n_examples = estimator.n_exact, estimator.n_examples
    sampling_factor, own_spread = _spread_of_one_example(estimator, correction)

    # A head's errors vary more if they are large, and if its estimates vary.
    size = (correction.total / n_examples) ** 2 + estimator.first_order.var(1)
    borrowed_spread = size * _typical_ratio(own_spread, size)
    degrees_of_freedom = _BORROWED_EXAMPLES + n_exact - 1
    own_share = (n_exact - 1) / degrees_of_freedom
    spread = own_share * np.nan_to_num(own_spread) + (1 - own_share) * borrowed_spread

    # A head can also look small only because its examples missed the rare ones that matter.
    spread = np.maximum(spread, _median_of_peers(own_spread, n_exact))

    # Accuracy moves in steps, and a sample in which no answer changes shows no spread at all. So
    # allow for one more step each way. Where a metric is smooth, the step is next to nothing.
    steps = np.abs(estimator.errors)
    if (steps > 0).any():
        spread += 2 * steps[steps > 0].min() ** 2 / n_exact
    variance = np.fmax(sampling_factor * spread, pooled_correction(estimator).variance)
    return Correction(correction.total, variance, degrees_of_freedom)


def _typical_ratio(spread: PerItem, size: PerItem) -> float:
    """Returns about how many times its size a head's spread is, or 1 if no spread is known."""
    is_known = np.isfinite(spread) & (size > 0)
    if not is_known.any():
        return 1.0
    # Shares are averaged, since one size near zero would swamp a mean of ratios.
    share = np.mean(spread[is_known] / (spread + size)[is_known])
    return float(share / (1 - share))


def _median_of_peers(spread: PerItem, n_exact: np.ndarray) -> PerItem:
    """Returns for each head the median spread of those that have had at least as many examples."""
    medians = np.zeros(len(spread))
    for n in np.unique(n_exact):
        peers = np.isfinite(spread) & (n_exact >= n)
        if peers.any():
            medians[n_exact == n] = np.median(spread[peers])
    return medians
