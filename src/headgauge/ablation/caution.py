"""Guards the race against variances that are too small by chance.

A few examples can happen to agree, and a head would then be decided on no evidence. So a head's
own variance is checked against what the other heads have shown.
"""

import numpy as np

from headgauge.ablation.estimator import Correction, Estimator, PerItem

_BORROWED_EXAMPLES = 6  # What the other heads suggest counts as much as so many examples.


@np.errstate(invalid="ignore", over="ignore", divide="ignore")  # Outputs may not be finite.
def cautious_correction(estimator: Estimator) -> Correction:
    """Returns the estimator's correction, with a variance that is less often too small."""
    correction = estimator.correction()
    n_exact, n_examples = estimator.n_exact, estimator.n_examples
    # A total's variance is this factor times that of one example, which is here called the spread.
    sampling_factor = n_examples**2 * (1 / n_exact - 1 / n_examples)
    # One example shows no spread, and a head that has had all examples needs none. Both get NaN.
    own_spread = np.where(n_exact > 1, correction.variance / sampling_factor, np.nan)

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
    return Correction(correction.total, sampling_factor * spread, degrees_of_freedom)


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
