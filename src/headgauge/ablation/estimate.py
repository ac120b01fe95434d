"""From totals to damage, signed so that worse is positive, with the interval that suits it."""

from dataclasses import dataclass

import numpy as np

from headgauge.engine.scoring.totals import Totals
from headgauge.results.ablation import MetricInfo


@dataclass(frozen=True, eq=False)
class Estimate:
    """`low` and `high` bound the 95% interval, which need not be centred on `delta`."""

    delta: np.ndarray
    low: np.ndarray
    high: np.ndarray
    standard_error: np.ndarray


def estimate(metric: MetricInfo, totals: Totals) -> Estimate:
    """A metric of the user's own, which has no unit, is a count if its sums look like one."""
    sign = -1.0 if metric.higher_is_better else 1.0
    counted = metric.unit == "fraction" or (not metric.unit and totals.look_counted)
    basis = totals.with_a_flip_each_way() if counted else totals
    centre, reach = sign * basis.change, 1 if counted else np.inf
    low, high = (np.clip(centre + side * basis.margin, -reach, reach) for side in (-1, 1))
    return Estimate(0.0 + sign * totals.change, low, high, basis.standard_error)
