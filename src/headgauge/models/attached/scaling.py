"""A norm, or a scale, whose output can be shared out among the parts of its input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.tolerances import relative_error

_LARGE = 64.0  # So that no epsilon inside a norm shows.


@dataclass(frozen=True, eq=False)
class Scaling:
    """`function(x) = factor(x) * gain * x + bias`, with `x` centred first if it `centres`.

    With each position's factor held fixed, that is linear in `x`.
    """

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool

    @staticmethod
    def of(function: Callable[[Tensor], Tensor], like: Tensor) -> "Scaling":
        """Found by calling `function` on tensors `like` its input. The caller checks the fit."""

        def at(vector: Tensor) -> Tensor:
            return function(vector.to(like).expand_as(like).clone()).flatten(0, -2)[0]

        probe = _LARGE * (-1.0) ** torch.arange(like.shape[-1])
        probe = probe - probe.mean()
        bias, plain, shifted = at(0 * probe), at(probe), at(probe + _LARGE)
        centres = relative_error(shifted - bias, plain - bias) < 0.05
        return Scaling((plain - bias) / probe.to(plain), bias, centres)

    def shares(
        self,
        parts: Float[Tensor, "part *positions d_model"],
        whole: Float[Tensor, "*positions d_model"],
        result: Float[Tensor, "*positions d_model"],
    ) -> Float[Tensor, "part *positions d_model"]:
        """What each of `parts` adds to `result`, which the function made of `whole`."""

        def turned(x: Tensor) -> Tensor:
            return (x - x.mean(-1, keepdim=True) if self.centres else x) * self.gain

        along = turned(whole)
        size = along.square().sum(-1, keepdim=True).clamp_min(torch.finfo(along.dtype).tiny)
        return turned(parts) * (((result - self.bias) * along).sum(-1, keepdim=True) / size)
