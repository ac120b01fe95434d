"""Turns changes of a metric into damage, with the interval that suits the metric."""

from dataclasses import dataclass

import numpy as np

from headgauge.ablation.estimator import Means
from headgauge.engine.scoring.totals import Totals
from headgauge.results.ablation import MetricInfo


@dataclass(frozen=True, eq=False)
class Estimate:
    """Holds mean damages. `low` and `high` bound the 95% interval, which need not be centred."""

    delta: np.ndarray
    low: np.ndarray
    high: np.ndarray


def as_damage(metric: MetricInfo, change: np.ndarray) -> np.ndarray:
    """Signs a change of the metric so that worse is positive."""
    # Negating a zero would give -0.0, which prints with its sign.
    return 0.0 - change if metric.higher_is_better else change


def estimate(metric: MetricInfo, totals: Totals) -> Estimate:
    """Returns the damage that exact passes measured."""
    delta = as_damage(metric, totals.change)
    if not _is_counted(metric, totals):
        return Estimate(delta, delta - totals.margin, delta + totals.margin)
    adjusted = totals.with_a_flip_each_way()
    return _of_a_share(delta, as_damage(metric, adjusted.change), adjusted.margin)


def estimate_from_means(metric: MetricInfo, means: Means, intact: Totals) -> Estimate:
    """Returns the damage that an `Estimator` gives. `intact` has the intact model's totals."""
    delta = as_damage(metric, means.change)
    if not _is_counted(metric, intact):
        return Estimate(delta, delta - means.margin, delta + means.margin)
    return _of_a_share(delta, delta, np.hypot(means.margin, intact.with_a_flip_each_way().margin))


def _is_counted(metric: MetricInfo, totals: Totals) -> bool:
    """Tells whether the metric counts right answers. A user's metric has no unit that says so."""
    return metric.unit == "fraction" or (not metric.unit and totals.look_counted)


def _of_a_share(delta: np.ndarray, centre: np.ndarray, margin: np.ndarray) -> Estimate:
    """Clips the interval, since a share of answers cannot change by more than one."""
    return Estimate(delta, np.clip(centre - margin, -1, 1), np.clip(centre + margin, -1, 1))
