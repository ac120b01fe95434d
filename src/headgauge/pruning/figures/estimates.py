"""Gives each task figure an interval, and likewise its change from the intact model's.

The examples are dealt into parts, and each figure is computed again without each part: the
jackknife. Both models lose the same parts, so the interval of a change is paired.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.data.dataset import Dataset
from headgauge.intervals import TAIL, jackknife_standard_error, margin_of_share
from headgauge.pruning.figures.task_figures import ScoredRows, TaskFigures

_MOST_PARTS = 64
_PERPLEXITY = "perplexity"  # Less of it is better, and its intervals are those of its logarithm.
_CORRELATIONS = ("spearman", "rank_agreement")
_SMOOTH = (_PERPLEXITY, *_CORRELATIONS, "auc")  # Any other figure moves by whole rows.
_OF_POSITIONS = ("accuracy", "entity_f1", "agreement")  # These count rows, and others groups.
_FROM_INTACT = ("agreement", "rank_agreement", "neighbours_kept")  # The intact model's is one.


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Estimate:
    """Holds one figure of one model, on all examples and without each part of them."""

    name: str
    value: float
    replicates: Float[np.ndarray, " part"]
    n_counted: int  # The rows or groups of which it is made.
    is_exact: bool

    @property
    def interval(self) -> Interval:
        if self.is_exact:
            return Interval(self.value, self.value, self.value)
        margin = self._margin(self._scaled(self.replicates), TAIL)
        if self.name == _PERPLEXITY:
            return Interval(self.value, self.value / np.exp(margin), self.value * np.exp(margin))
        ends = np.clip([self.value - margin, self.value + margin], self._least, 1)
        return Interval(self.value, *ends)

    @property
    def _least(self) -> float:
        return -1 if self.name in _CORRELATIONS else 0

    def drop_from(self, intact: "Estimate", tail: float = TAIL) -> Interval:
        """Returns how much worse the figure is than `intact`; for perplexity, as a share.

        The true drop lies beyond each end of the interval with a chance of `tail`.
        """
        margin = self._margin(self._scaled(self.replicates) - self._scaled(intact.replicates), tail)
        spread = np.array([0, -margin, margin])
        if self.name == _PERPLEXITY:
            return Interval(*(self.value / intact.value * np.exp(spread) - 1).tolist())
        largest = 1 - self._least
        drops = intact.value - self.value + spread
        return Interval(*drops.clip(0 if intact.is_exact else -largest, largest).tolist())

    def change_from(self, intact: "Estimate") -> Interval:
        """Returns this figure minus `intact`."""
        drop = self.drop_from(intact)
        if self.name == _PERPLEXITY:
            return Interval(*(share * intact.value for share in drop))
        return Interval(-drop.value, -drop.high, -drop.low)

    def n_needed(self, drop: float, tail: float) -> int:
        """Returns the count below which a loss in a share `drop` of all rows may go unseen."""
        n_for_a_spread = 4
        if self.name == _PERPLEXITY:
            return n_for_a_spread
        return max(math.ceil(margin_of_share(0, _MOST_PARTS - 1, 1, tail) / drop), n_for_a_spread)

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.name == _PERPLEXITY else values

    def _margin(self, replicates: np.ndarray, tail: float) -> float:
        step = 0 if self.name in _SMOOTH else 1 / self.n_counted
        error = jackknife_standard_error(replicates)
        return margin_of_share(error, len(replicates) - 1, step, tail)


Estimates = dict[str, Estimate]  # By the figure's name, with the main one first.


def main_drop(intact: Estimates, pruned: Estimates, tail: float = TAIL) -> Interval | None:
    """Returns how much worse the main figure has become, or None unless both models have it."""
    name = next(iter(intact), "")
    return pruned[name].drop_from(intact[name], tail) if name in pruned else None


def estimates(figures: TaskFigures, rows: ScoredRows, intact: ScoredRows) -> Estimates:
    """Returns a model's figures, without those that are undefined or rest on a NaN."""
    if not len(rows.ids) or rows.values.isnan().any():
        return {}
    data = figures.data
    related = figures.relate(rows, intact, data)
    groups = groups_of(data)[related.ids].unique(return_inverse=True)[1]
    n_groups = int(groups.max()) + 1
    n_parts = min(n_groups, _MOST_PARTS)
    parts = torch.from_numpy(np.random.default_rng(0).permutation(n_groups))[groups] % n_parts
    left_out = range(n_parts) if n_parts > 1 else ()
    without_each = [figures.compute(related[parts != part], data) for part in left_out]
    return {
        name: Estimate(
            name=name,
            value=value,
            replicates=np.array([others.get(name, math.nan) for others in without_each]),
            n_counted=len(related.ids) if name in _OF_POSITIONS else n_groups,
            is_exact=rows is intact and name in _FROM_INTACT,
        )
        for name, value in figures.compute(related, data).items()
        if math.isfinite(value)
    }


def groups_of(data: Dataset) -> Int[Tensor, " example"]:
    """Returns for each example the first of those that are judged together, such as a pair."""
    first_of: dict[object, int] = {}
    firsts = [
        i if key is None else first_of.setdefault(key, i) for i, key in enumerate(data.groups)
    ]
    return torch.tensor(firsts)
