"""Paired differences, reduced to the few sums that a mean and its interval need."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

N_SUMS = 7


def reduce_examples(sums: Tensor, intact: Tensor, counts: Tensor) -> Tensor:
    """From (metric, mask, example) to (metric, mask, N_SUMS). Batches then simply add up."""
    change, counts = sums - intact, counts.expand_as(sums)
    terms = [(counts > 0).to(sums), counts, counts**2, change, change**2, change * counts, intact]
    return torch.stack(terms, dim=-1).sum(-2)


@dataclass(frozen=True, eq=False)
class Totals:
    """`sums[..., N_SUMS]`. A mean is over scored positions, and examples are its samples."""

    sums: np.ndarray

    def __getitem__(self, index: object) -> "Totals":
        return Totals(self.sums[index])  # type: ignore[call-overload]

    @property
    def n_examples(self) -> np.ndarray:
        return self.sums[..., 0]

    @property
    def n_scored(self) -> np.ndarray:
        return self.sums[..., 1]

    @property
    def baseline(self) -> np.ndarray:
        return self._per_scored(self.sums[..., 6])

    @property
    def change(self) -> np.ndarray:
        return self._per_scored(self.sums[..., 3])

    @property
    def standard_error(self) -> np.ndarray:
        """Of a ratio of sums, by the delta method. NaN below two examples."""
        n, _, count_squares, _, squares, products, _ = np.moveaxis(self.sums, -1, 0)
        with np.errstate(all="ignore"):
            spread = squares - 2 * self.change * products + self.change**2 * count_squares
            scaled = np.where(n > 1, np.maximum(spread, 0) * n / (n - 1), np.nan)
            return self._per_scored(np.sqrt(scaled))

    @property
    def margin(self) -> np.ndarray:
        """Half the width of the 95% interval."""
        return special.stdtrit(np.maximum(self.n_examples - 1, 1), 0.975) * self.standard_error

    @property
    def look_counted(self) -> bool:
        """Whether the sums are those of a metric that is 0 or 1 at each scored position."""
        finite = self.sums[np.isfinite(self.sums).all(-1)]
        _, scored, count_squares, _, squares, _, intact = finite.T
        in_range = (intact >= 0) & (intact <= scored) & (squares <= count_squares)
        return bool(in_range.all() and (finite == finite.round()).all())

    def with_a_flip_each_way(self) -> "Totals":
        """Two more scored positions, of which one turns right and one wrong.

        A sample in which no answer changes has no spread, though another sample would have some.
        With one position an example, this is Bonett and Price's adjustment for paired proportions.
        The number of examples stays, since nothing was learnt about their spread.
        """
        return Totals(self.sums + np.array([0, 2, 2, 0, 2, 0, 0]) * (self.sums[..., :1] > 0))

    def _per_scored(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            ratio = values / self.n_scored
        return np.where(np.isfinite(ratio), ratio, np.nan)
