"""Shares the output of a norm, or of a plain scale, among the parts that its input is a sum of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.tolerances import pass_tolerance, relative_error

_LARGE = 64.0  # So that no epsilon inside a norm shows.
# The function may round to 16 bits inside. One that does not centre misses by order one.
_CENTRING_TOLERANCE = pass_tolerance(torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Scaling:
    """Describes a function `factor(x) * gain * x + bias`, with `x` centred first if it `centres`.

    `factor` is one number for each position. With that held fixed, the function is linear in `x`.
    """

    gain: Float[Tensor, " d_model"]  # Only up to a constant, which `factor` absorbs.
    bias: Float[Tensor, " d_model"]
    centres: bool

    @staticmethod
    def of(function: Callable[[Tensor], Tensor], like: Tensor) -> "Scaling":
        """Measures `function` by calling it on tensors `like` its input.

        It takes for granted that the function has this form, so the caller must check the fit.
        """

        def response_to(vector: Tensor) -> Tensor:
            at_every_position = vector.to(like).expand_as(like).clone()
            return function(at_every_position).flatten(0, -2)[0]

        # This vector is centred already, and has no zero that would hide a gain.
        alternating = _LARGE * (-1.0) ** torch.arange(like.shape[-1])
        alternating = alternating - alternating.mean()
        bias = response_to(torch.zeros_like(alternating))
        scaled = response_to(alternating) - bias
        scaled_after_shift = response_to(alternating + _LARGE) - bias
        centres = relative_error(scaled_after_shift, scaled) < _CENTRING_TOLERANCE
        return Scaling(scaled / alternating.to(scaled), bias, centres)

    def shares(
        self,
        parts: Float[Tensor, "part *positions d_model"],
        whole: Float[Tensor, "*positions d_model"],
        result: Float[Tensor, "*positions d_model"],
    ) -> Float[Tensor, "part *positions d_model"]:
        """Returns what each of `parts` adds to `result`, which the function made of `whole`."""
        # Each position's factor is the least-squares multiple that takes `whole` to `result`.
        direction = self._linear_part(whole)
        squared_norm = direction.square().sum(-1, keepdim=True)
        squared_norm = squared_norm.clamp_min(torch.finfo(direction.dtype).tiny)
        factor = ((result - self.bias) * direction).sum(-1, keepdim=True) / squared_norm
        return self._linear_part(parts) * factor

    def _linear_part(self, x: Tensor) -> Tensor:
        if self.centres:
            x = x - x.mean(-1, keepdim=True)
        return x * self.gain
