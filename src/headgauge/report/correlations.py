"""Measures how well each measure of the weights predicts the damage of removing a head."""

from typing import NamedTuple

import numpy as np

from headgauge.intervals import rank_correlation
from headgauge.results.columns import HeadColumn, columns, work_column
from headgauge.results.layers import measured
from headgauge.results.results import Sections

_FEWEST_HEADS = 6


class Correlation(NamedTuple):
    """Holds Spearman's correlation of one measure with damage, and its 95% interval."""

    column: HeadColumn
    rho: float
    low: float
    high: float


def correlations_with_damage(results: Sections) -> list[Correlation]:
    """Returns a correlation for each measure of the weights that has one, the strongest first.

    Where the heads' work was measured, that stands for their damage.
    """
    damage = work_column(results)
    if not damage:
        return []
    damage_by_head = measured(damage.values)
    if all(abs(value) < damage.noise_floor for value in damage_by_head.values()):
        return []
    correlations = []
    for column in columns(results):
        value_by_head = measured(column.values)
        heads = [head for head in value_by_head if head in damage_by_head]
        if not column.from_weights or len(heads) < _FEWEST_HEADS:
            continue
        values = [value_by_head[head] for head in heads]
        damages = [damage_by_head[head] for head in heads]
        if _varies(values) and _varies(damages):
            correlations.append(Correlation(column, *rank_correlation(values, damages)))
    return sorted(correlations, key=lambda correlation: -abs(correlation.rho))


def _varies(values: list[float]) -> bool:
    """Returns whether the values differ by more than rounding, which has no order to speak of."""
    return bool(np.ptp(values) > 1e-12)
