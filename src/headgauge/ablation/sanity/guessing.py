"""Whether predictions are no better than a guess, with care for small samples.

*Skill* is the share of a guess's errors, or of its loss, that the model avoids. Failing to show
skill is not enough, since a good model fails to on a few examples: good skill must be ruled out.
"""

import numpy as np
from scipy import special

from headgauge.intervals import TAIL, mean_interval

_GOOD_SKILL = 0.8  # To be ruled out where the model does no better than the guess.
_SOME_SKILL = 0.5  # Where it is right a little more often.
_LITTLE_SKILL = 0.1  # Where its loss is a little lower.
_FEWEST_LOSSES = 4


def at_most(right: int, n: int, rate: float) -> float:
    """The probability of so few successes, or fewer, at that rate."""
    return float(special.bdtr(right, n, rate))


def beats_rate(right: int, n: int, rate: float) -> bool:
    return at_most(n - right, n, 1 - rate) < TAIL


def no_better_than_rate(right: int, n: int, rate: float) -> bool:
    """Against a guess that is right at `rate`."""
    skill = _GOOD_SKILL if right <= rate * n else _SOME_SKILL
    return not beats_rate(right, n, rate) and at_most(right, n, rate + skill * (1 - rate)) < TAIL


def gain(losses: np.ndarray, guessed: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval of the mean of `guessed - losses`."""
    gains, n = guessed - losses, len(losses)
    if n < _FEWEST_LOSSES or not np.isfinite(gains).all():
        return -np.inf, np.inf
    _, low, high = mean_interval(gains)
    return low, high


def little_better_than_loss(losses: np.ndarray, guessed: np.ndarray) -> bool:
    low, high = gain(losses, guessed)
    return bool(low <= 0 and high < _LITTLE_SKILL * guessed.mean())


def no_better_than_loss(losses: np.ndarray, guessed: np.ndarray) -> bool:
    if losses.mean() < guessed.mean():
        return little_better_than_loss(losses, guessed)
    return bool(gain(losses, guessed)[1] < _GOOD_SKILL * guessed.mean())


def frequency_losses(targets: np.ndarray, n_options: np.ndarray) -> np.ndarray:
    """The loss of guessing each target from how often it occurs among the others.

    With much data their mean is the targets' entropy. With little, the entropy of the sample is
    far lower than any guess could reach, and this is not. Unseen targets share a weight of one for
    each distinct target, as in Witten and Bell's smoothing.
    """
    _, which, counts = np.unique(targets, return_inverse=True, return_counts=True)
    chances = (counts[which] - 1 + len(counts) / n_options) / (len(targets) - 1 + len(counts))
    return -np.log(chances)
