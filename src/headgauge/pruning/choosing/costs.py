"""Says what it would cost to remove units at one point, given those that are already gone."""

from collections.abc import Sequence
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.pruning.choosing.statistics import Statistics
from headgauge.pruning.units import Units


class Costs(Protocol):
    """Keeps the costs at one point up to date while units are removed."""

    def of_each(self, units: Sequence[int]) -> list[float]:
        """Returns the cost of removing each of `units` alone."""

    def of_all(self, units: Sequence[int]) -> float:
        """Returns the cost of removing `units` together."""

    def remove(self, units: Sequence[int]) -> None: ...


class FixedCosts:
    """Gives each unit a score that stays the same whatever else is gone."""

    def __init__(self, scores: Sequence[float]) -> None:
        self._scores = scores

    def of_each(self, units: Sequence[int]) -> list[float]:
        return [self._scores[unit] for unit in units]

    def of_all(self, units: Sequence[int]) -> float:
        return sum(self.of_each(units))

    def remove(self, units: Sequence[int]) -> None:
        pass


class LeastSquaresCosts:
    """Gives the loss that is left once the other units have made up for the removed ones.

    To second order, changing the reader's rows by `ΔW` costs `tr(ΔWᵀ C ΔW G)`, where `C` is the
    covariance of the units and `G` the second moment of the gradient at the reader's output. Let
    `R = W √G` and `H = C⁻¹`. The best `ΔW` that zeroes the rows `S` then costs
    `tr(R_Sᵀ H_SS⁻¹ R_S)`, as in the optimal brain surgeon of Hassibi and Stork.

    That takes the errors at different positions to be independent. Within one example they need not
    be, so `G` is scaled by their coherence.

    Without a `repair` nothing is made up for, so the units count as uncorrelated.
    """

    def __init__(self, units: Units, statistics: Statistics, *, repair: bool) -> None:
        self._units = units
        weight, bias = units.reader.read()
        # A sum over the data, where `C` is a mean, so that a cost is summed over the data too.
        g = statistics.coherence() * statistics.of_gradients.xy
        root_of_g = _cholesky_factor(g).to(units.dtype)
        self._r = weight.T.to(root_of_g.device).to(units.dtype) @ root_of_g
        covariance = statistics.of_units.shrunk_covariance(
            units.width,
            shrinkage=statistics.weighting().shrinkage if repair else 1.0,
            centred=repair and bias is not None,  # A bias can take over the units' mean.
        )
        # In place, since an MLP's matrix can take gigabytes.
        torch.linalg.cholesky(covariance.mT, out=covariance.mT)
        self._h = torch.cholesky_inverse(covariance.mT)

    def of_each(self, units: Sequence[int]) -> list[float]:
        count, width = self._units.count, self._units.width
        h_blocks = self._h.unflatten(0, (count, width)).unflatten(2, (count, width))
        h_blocks = h_blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        r_blocks = self._r.view(count, width, -1)
        products = (r_blocks @ r_blocks.mT)[list(units)]
        solved = torch.linalg.solve(h_blocks[list(units)], products)
        return solved.diagonal(dim1=1, dim2=2).sum(1).tolist()

    def of_all(self, units: Sequence[int]) -> float:
        return float(self._whitened_rows(self._r, units).square().sum())

    def remove(self, units: Sequence[int]) -> None:
        """Hands the rows of `units` on to the others, and takes the units out of `H`."""
        h_rows = self._whitened_rows(self._h, units)
        r_rows = self._whitened_rows(self._r, units)
        self._r.addmm_(h_rows.T, r_rows, alpha=-1)
        self._h.addmm_(h_rows.T, h_rows, alpha=-1)

    def _whitened_rows(self, matrix: Tensor, units: Sequence[int]) -> Tensor:
        """Returns `L⁻¹ matrix_S`, where `S` are the rows of `units` and `L Lᵀ = H_SS`."""
        rows = self._units.coordinates(units).to(matrix.device)
        factor = torch.linalg.cholesky(self._h[rows[:, None], rows])
        return torch.linalg.solve_triangular(factor, matrix[rows], upper=False)


def _cholesky_factor(second_moment: Float[Tensor, "d d"]) -> Float[Tensor, "d d"]:
    # Its products were rounded to float32, which can make a singular matrix look indefinite.
    diagonal = second_moment.diagonal()
    jitter = 1e-6 * (len(diagonal) * diagonal + diagonal.mean()) + 1e-30
    return torch.linalg.cholesky(second_moment + torch.diag(jitter))
