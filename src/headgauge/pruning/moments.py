"""Adds up weighted first and second moments, from which both costs and repairs are solved."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

# The share of a unit's variance that is added to it. One whose coordinates depend on each other
# would otherwise leave the covariance singular.
_RIDGE = 1e-6
_LEAST_VARIANCE = 1e-20  # For a unit that is always zero.


def place_of_sums(device: torch.device) -> torch.device:
    """Returns where sums are kept and solved: on the device itself, unless it lacks float64."""
    return torch.device("cpu") if device.type == "mps" else device


@dataclass(eq=False)
class Moments:
    """Adds up `x`, `y` and `xᵀy` over positions, each with a weight."""

    dtype: torch.dtype = torch.float64
    total_weight: float = 0.0
    x: Any = 0.0
    y: Any = 0.0
    xy: Any = 0.0

    def add(
        self, x: Float[Tensor, "n x"], y: Float[Tensor, "n y"], weights: Float[Tensor, " n"]
    ) -> None:
        """Adds some positions. The products are taken in the dtype of `weights`, on its device."""
        y = y.to(weights)
        weighted_x = x.to(weights) * weights[:, None]
        place = place_of_sums(weights.device)
        if not isinstance(self.xy, Tensor):
            self.xy = torch.zeros(x.shape[1], y.shape[1], dtype=self.dtype, device=place)
        if (weights.dtype, weights.device) == (self.dtype, place):
            self.xy.addmm_(weighted_x.T, y)  # In place, since an MLP's can take gigabytes.
        else:
            self.xy += (weighted_x.T @ y).to(place)
        self.total_weight += float(weights.sum())
        self.x = self.x + weighted_x.sum(0).to(place).to(self.dtype)
        self.y = self.y + (weights @ y).to(place).to(self.dtype)

    def means(self) -> tuple[Tensor, Tensor]:
        return self.x / self._divisor, self.y / self._divisor

    def covariance(self, *, centred: bool) -> Float[Tensor, "x y"]:
        """Returns the covariance of `x` with `y`, or if not `centred` the mean of `xᵀy`."""
        second = self.xy / self._divisor
        return second.addr_(*self.means(), alpha=-1) if centred else second

    def shrunk_covariance(
        self, width: int, shrinkage: float, *, centred: bool
    ) -> Float[Tensor, "x x"]:
        """Returns the covariance of units, with a share taken off all entries between two units.

        The usual damping by the identity would depend on a head's gauge, and this does not. `x` and
        `y` must both be the units, each of `width` coordinates.
        """
        covariance = self.covariance(centred=centred)
        n_units = len(covariance) // width
        blocks = covariance.view(n_units, width, n_units, width).diagonal(dim1=0, dim2=2)
        unshrunk_blocks = blocks.clone()
        covariance.mul_(1 - shrinkage)
        blocks.copy_(unshrunk_blocks)

        variances = covariance.diagonal().clamp_(min=0)
        of_units = variances.view(n_units, width).mean(1).repeat_interleave(width)
        rounding_of_centring = 100 * torch.finfo(self.dtype).eps * self.means()[0].square()
        variances.add_(_RIDGE * of_units + rounding_of_centring + _LEAST_VARIANCE)
        return covariance

    @property
    def _divisor(self) -> float:
        return max(self.total_weight, 1e-30)
