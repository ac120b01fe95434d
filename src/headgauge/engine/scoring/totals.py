"""Reduces the changes on single examples to the few sums that a mean and its interval need."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headgauge.intervals import ratio_standard_error, student_margin

# The sums over examples, in the order in which journals store them. An example's `count` is its
# number of scored positions. Its `change` and its `intact` metric are summed over those.
N_SUMS = 7
_EXAMPLES, _COUNT, _COUNT_SQUARED, _CHANGE, _CHANGE_SQUARED, _PRODUCT, _INTACT = range(N_SUMS)


def reduce_examples(sums: Tensor, intact: Tensor, counts: Tensor) -> Tensor:
    """Replaces the last axis, of examples, by the `N_SUMS` sums. Those of batches add up."""
    change = sums - intact
    counts = counts.expand_as(sums)
    terms = [(counts > 0).to(sums), counts, counts**2, change, change**2, change * counts, intact]
    return torch.stack(terms, dim=-1).sum(-2)


@dataclass(frozen=True, eq=False)
class Totals:
    """Holds the sums of `reduce_examples` on its last axis, and derives means and intervals.

    A mean is over scored positions. Its interval treats whole examples as the sample.
    """

    sums: np.ndarray

    def __getitem__(self, index: object) -> "Totals":
        return Totals(self.sums[index])  # type: ignore[call-overload]

    @property
    def n_examples(self) -> np.ndarray:
        return self.sums[..., _EXAMPLES]

    @property
    def n_scored(self) -> np.ndarray:
        return self.sums[..., _COUNT]

    @property
    def baseline(self) -> np.ndarray:
        """Returns the mean metric of the intact model."""
        return self._per_scored(self.sums[..., _INTACT])

    @property
    def change(self) -> np.ndarray:
        """Returns the mean change of the metric from the intact model."""
        return self._per_scored(self.sums[..., _CHANGE])

    @property
    def standard_error(self) -> np.ndarray:
        """Returns the standard error of `change`, or NaN below two examples."""
        with np.errstate(all="ignore"):
            residual_squares = (
                self.sums[..., _CHANGE_SQUARED]
                - 2 * self.change * self.sums[..., _PRODUCT]
                + self.change**2 * self.sums[..., _COUNT_SQUARED]
            )
        return ratio_standard_error(residual_squares, self.n_scored, self.n_examples)

    @property
    def margin(self) -> np.ndarray:
        """Returns half the width of the 95% interval of `change`."""
        return student_margin(self.standard_error, self.n_examples - 1)

    @property
    def look_counted(self) -> bool:
        """Tells whether the sums are those of a metric that is 0 or 1 at each scored position."""
        finite = self.sums[np.isfinite(self.sums).all(-1)]
        intact_fits = (finite[:, _INTACT] >= 0) & (finite[:, _INTACT] <= finite[:, _COUNT])
        change_fits = finite[:, _CHANGE_SQUARED] <= finite[:, _COUNT_SQUARED]
        return bool(intact_fits.all() and change_fits.all() and (finite == finite.round()).all())

    def with_a_flip_each_way(self) -> "Totals":
        """Adds two scored positions, of which one turns right and one wrong.

        A sample in which no answer changes has no spread, though another sample would have some.
        With one position an example, this is Bonett and Price's adjustment for paired proportions.
        The number of examples stays, since nothing was learnt about their spread.
        """
        flips = np.zeros(N_SUMS)
        flips[[_COUNT, _COUNT_SQUARED, _CHANGE_SQUARED]] = 2
        return Totals(np.where(self.n_examples[..., None] > 0, self.sums + flips, self.sums))

    def _per_scored(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            ratio = values / self.n_scored
        return np.where(np.isfinite(ratio), ratio, np.nan)
