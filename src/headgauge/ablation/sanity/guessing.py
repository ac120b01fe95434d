"""Tests whether predictions are no better than a guess, with care for small samples.

*Skill* is the share of a guess's errors, or of its loss, that the model avoids. Failing to show
skill is not enough, since a good model fails to on a few examples: good skill must be ruled out.
"""

import numpy as np
from scipy import special

from headgauge.intervals import TAIL, mean_interval

_GOOD_SKILL = 0.8  # This must be ruled out where the model does no better than the guess.
_SOME_SKILL = 0.5  # This must, where it is right a little more often.
_LITTLE_SKILL = 0.1  # This must, where its loss is a little lower.
_FEWEST_LOSSES = 4


def probability_of_at_most(n_right: int, n_trials: int, rate: float) -> float:
    """Returns the probability of `n_right` successes or fewer, if each comes at `rate`."""
    return float(special.bdtr(n_right, n_trials, rate))


def beats_rate(n_right: int, n_trials: int, rate: float) -> bool:
    """Tells whether a guess that is right at `rate` would seldom be right so often."""
    return probability_of_at_most(n_trials - n_right, n_trials, 1 - rate) < TAIL


def no_better_than_rate(n_right: int, n_trials: int, rate: float) -> bool:
    """Tells whether skill is both unproved and ruled out, against a guess right at `rate`."""
    if beats_rate(n_right, n_trials, rate):
        return False
    skill = _GOOD_SKILL if n_right <= rate * n_trials else _SOME_SKILL
    skilled_rate = rate + skill * (1 - rate)
    return probability_of_at_most(n_right, n_trials, skilled_rate) < TAIL


def gain_interval(gains: np.ndarray) -> tuple[float, float]:
    """Returns the 95% interval of the mean gain. It is unbounded if the gains prove nothing."""
    if len(gains) < _FEWEST_LOSSES or not np.isfinite(gains).all():
        return -np.inf, np.inf
    _, low, high = mean_interval(gains)
    return low, high


def little_better_than_loss(losses: np.ndarray, guess_losses: np.ndarray) -> bool:
    """Tells whether the model may gain nothing on the guess, and surely gains little."""
    low, high = gain_interval(guess_losses - losses)
    return bool(low <= 0 and high < _LITTLE_SKILL * guess_losses.mean())


def no_better_than_loss(losses: np.ndarray, guess_losses: np.ndarray) -> bool:
    """Tells whether skill is both unproved and ruled out, by the losses of model and guess."""
    if losses.mean() < guess_losses.mean():
        return little_better_than_loss(losses, guess_losses)
    _, high = gain_interval(guess_losses - losses)
    return bool(high < _GOOD_SKILL * guess_losses.mean())


def frequency_losses(targets: np.ndarray, n_options: np.ndarray) -> np.ndarray:
    """Returns the loss of guessing each target from how often it occurs among the others.

    With much data their mean is the targets' entropy. With little, the entropy of the sample is
    far lower than any guess could reach, and this is not. Unseen targets share a weight of one for
    each distinct target, as in Witten and Bell's smoothing.
    """
    _, distinct_index, counts = np.unique(targets, return_inverse=True, return_counts=True)
    n_distinct = len(counts)
    smoothed_counts = counts[distinct_index] - 1 + n_distinct / n_options
    return -np.log(smoothed_counts / (len(targets) - 1 + n_distinct))
