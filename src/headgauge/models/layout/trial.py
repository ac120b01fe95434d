"""Runs a site's own attention module on weights that are chosen to test its layout.

A layout belongs to the code and not to the weights, so trials use random weights. Dead heads,
heads that attend alike and a `W_O` of zero can then prove nothing by accident.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headgauge.models.attached.site import Site, ValueGauge
from headgauge.models.attached.weights import LayerWeights
from headgauge.models.hooking.attention_kernel import any_dtype_attention
from headgauge.models.hooking.patching import cast_floats, map_tensors, tensors_in, upcast
from headgauge.models.hooking.projection import outermost_linears
from headgauge.models.hooking.tracing import Call
from headgauge.models.layout.locate import LayoutError
from headgauge.tolerances import relative_error, step_tolerance

HeadOutputs = Float[Tensor, "position head d_head"]  # The `z` of every head, over all examples.

# Values this large meet any clipping in the module, which would otherwise go unnoticed.
_VALUE_SCALE = 100.0
# A module may also return a mask or a bias, whose huge entries would drown its real output.
_LARGEST_OUTPUT = 1e4
_FLOAT32_ROUNDING = step_tolerance(torch.float32)
# An error beyond this is more than 16 bits could explain by rounding.
_MOST_ROUNDING = 1e-2
_LEAST_MIXING = 0.05  # Other attention patterns move what the heads mix by more than this share.


class Trial:
    """Runs a site's attention module in float32, on a recorded call and on random weights.

    Attributes:
        weights: The random weights.
        z: The heads' output on those weights.
        output: All that the module returns on those weights, flattened.
        tolerance: The relative error up to which two runs count as equal.
    """

    def __init__(
        self,
        site: Site,
        call: Call,
        *,
        zero_queries: bool = False,
        without_other_values: bool = False,
    ) -> None:
        """With `zero_queries`, no key can change where a head looks.

        `without_other_values` takes from the heads' output what it is when `W_V` gives only zeros.
        """
        self.site = site
        self.call = call
        self._generator = torch.Generator().manual_seed(0)
        self.weights = self._random_weights()
        if zero_queries:
            zeros = {name: t * 0 for name, t in self.weights.of_role("Q").items()}
            self.weights = replace(self.weights, **zeros)
        # Where Q and K are not known, they are among the other layers. Their real weights could
        # make every head attend alike, so their output gets noise in place of random weights.
        self._noisy_layers = [] if "q" in site.rows else _other_linears(site)
        self._other_values: HeadOutputs | float = 0.0
        if without_other_values:
            self._other_values = self._output_of_other_values()
        self.z, self.output = self.run(self.weights)
        if without_other_values and not self.z.any(0).all():
            raise LayoutError("the rows that should be the values do not reach every head")
        # A gauge changes each product that leads to the output, and not just one of them.
        self.tolerance = 10 * self._rounding_error()

    def _output_of_other_values(self) -> HeadOutputs:
        """Returns the heads' output when `W_V` gives zeros, and refuses unless attention mixed it.

        What is added after the mixing, as the residual stream is, belongs to no head.
        """
        zeros = {name: t * 0 for name, t in self.weights.of_role("V").items()}
        other_queries = {name: -t for name, t in self.weights.of_role("Q").items()}
        z, _ = self.run(replace(self.weights, **zeros))
        looking_elsewhere, _ = self.run(replace(self.weights, **zeros | other_queries), seed=1)
        if not relative_error(looking_elsewhere, z) > _LEAST_MIXING:
            raise LayoutError("more than the heads' output arrives where that should be")
        return z

    def run(self, weights: LayerWeights, *, seed: int = 0) -> tuple[HeadOutputs, Tensor]:
        """Returns the heads' output on `weights`, and all that the module returns, flattened."""
        site = self.site
        tapped: list[Tensor] = []

        def record(z: Tensor) -> Tensor:
            tapped.append(z.clone())
            return z

        args, kwargs = cast_floats((self.call.args, self.call.kwargs), torch.float32)
        with (
            any_dtype_attention(site.attention),
            upcast(site.attention, torch.float32),
            site.substituted(weights),
            _with_noise(self._noisy_layers, seed, until=lambda: bool(tapped)),
            site.tap().raw(record),
        ):
            output = site.attention(*args, **kwargs)

        n_heads = len(site.heads)
        if not tapped or not _ends_in_heads(tapped[0], n_heads, site.d_head):
            raise LayoutError(f"the output of {n_heads} heads was not seen where it should be")
        z = tapped[0].reshape(-1, n_heads, site.d_head).float() - self._other_values
        returned = [tensor.flatten() for tensor in tensors_in(output) if tensor.is_floating_point()]
        return z, torch.cat(returned).clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)

    def random_gauge(self, kind: ValueGauge, size: int) -> Float[Tensor, "kv_head size size"]:
        """Returns a well-conditioned random matrix of one kind for each key-value head."""
        shape = (len(self.site.kv_heads), size)
        signs = torch.randint(2, shape, generator=self._generator) * 2.0 - 1
        signs[:, 0] = -1  # So that none is the identity, which every layout would survive.
        if kind == "sign":
            return torch.diag_embed(signs)
        scales = torch.diag_embed(signs * (0.5 + torch.rand(shape, generator=self._generator)))
        if kind == "diagonal":
            return scales
        rotations = torch.linalg.qr(torch.randn(*shape, size, generator=self._generator)).Q
        return rotations @ scales

    def value_gauge_errors(self, r: Float[Tensor, "kv_head d_head d_head"]) -> tuple[float, float]:
        """Runs on `W_V R` and `R⁻¹ W_O`, and returns two relative errors.

        The first is the distance of the heads' output from `z R`. The second is the distance of
        the module's output from what it was.
        """
        z, output = self.run(self.weights.with_value_gauge(r))
        r_of_head = r[self.site.kv_head_of].to(self.z)
        expected_z = torch.einsum("phd,hde->phe", self.z, r_of_head)
        return relative_error(z, expected_z), relative_error(output, self.output)

    def _rounding_error(self) -> float:
        """Returns the rounding error of float32, or a larger one if the module shows it.

        A module may round to 16 bits inside. Doubling the values is exact even then. So if
        doubling carries through, the error under another factor is rounding and nothing else.
        """
        identity = torch.eye(self.site.d_head).expand(len(self.site.kv_heads), -1, -1)
        inexact_error, _ = self.value_gauge_errors(1.37 * identity)
        if not _FLOAT32_ROUNDING < inexact_error < _MOST_ROUNDING:
            return _FLOAT32_ROUNDING
        doubling_error, _ = self.value_gauge_errors(2 * identity)
        doubling_is_exact = doubling_error < _FLOAT32_ROUNDING / 10
        return inexact_error if doubling_is_exact else _FLOAT32_ROUNDING

    def _random_weights(self) -> LayerWeights:
        """Returns weights that give queries and keys of size one, and large values.

        `W_O` takes the output back to the size of the input, to which the module may add it.
        """
        real_weights = self.site.read().to(torch.float32)
        input_size = self._input_size(d_model=real_weights.W_V.shape[1])
        # Values that are also keys must stay small, or the softmax would saturate.
        value_size = 1.0 if self.site.architecture.fusion == "tied" else _VALUE_SCALE
        scale_of_role = {"Q": 1.0, "K": 1.0, "V": value_size, "O": input_size / value_size}
        random_tensors = {}
        for name, tensor in real_weights.tensors().items():
            scale = scale_of_role[name[-1]]
            if name.startswith("W_"):
                n_inputs = tensor.shape[1]
                scale /= math.sqrt(n_inputs) * (1.0 if name == "W_O" else input_size)
            # A uniform draw of width one has a variance of 1/12.
            uniform = torch.rand(tensor.shape, generator=self._generator).sub_(0.5)
            random_tensors[name] = uniform.mul_(scale * math.sqrt(12)).to(tensor)
        return replace(real_weights, **random_tensors)

    def _input_size(self, d_model: int) -> float:
        """Returns the root mean square of the hidden states in the recorded call."""
        for tensor in tensors_in((self.call.args, self.call.kwargs)):
            if tensor.is_floating_point() and tensor.shape[-1:] == (d_model,):
                return float(_root_mean_square(tensor.float()))
        return 1.0


def first_position_disturbed(
    module: nn.Module, columns: Tensor | slice
) -> AbstractContextManager[Any]:
    """Changes `columns` of the output of `module`, at the first position of the first example."""

    def disturb(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        by_position = output.reshape(-1, output.shape[-1]).clone()
        by_position[0, columns] = by_position.std() - by_position[0, columns]
        return by_position.view(output.shape)

    return module.register_forward_hook(disturb)


def several_positions_moved(after: Tensor, before: Tensor) -> bool:
    """Returns whether the two differ at more than one position, which is their first axis."""
    change = (after - before).flatten(1).float().norm(dim=1)
    size = before.flatten(1).float().norm(dim=1)
    return int((change > _FLOAT32_ROUNDING * size).sum()) > 1


def _ends_in_heads(tensor: Tensor, n_heads: int, d_head: int) -> bool:
    return tensor.shape[-1] == n_heads * d_head or tensor.shape[-2:] == (n_heads, d_head)


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt().clamp_min(1e-6)


def _other_linears(site: Site) -> list[nn.Module]:
    """Returns the linear layers of the attention module to which the layout gives no role."""
    with_role = {module for linear in site.projections for module in linear.module.modules()}
    linears = outermost_linears(site.attention).values()
    return [linear.module for linear in linears if linear.module not in with_role]


@contextmanager
def _with_noise(layers: list[nn.Module], draw: int, *, until: Callable[[], bool]) -> Iterator[None]:
    """Makes half of the output of each of `layers` noise, which is the same for one `draw`.

    The other half is its own output, since a layer that reads the values must go on doing so.
    """

    def add_noise(seed: int, output: Tensor) -> Tensor:
        if until() or not output.is_floating_point():
            return output
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
        return output / _root_mean_square(output) + noise.to(output)

    def hook(seed: int, _module: nn.Module, _args: Any, output: Any) -> Any:
        return map_tensors(partial(add_noise, seed), output)

    with ExitStack() as stack:
        for seed, layer in enumerate(layers, 1 + draw * len(layers)):
            stack.enter_context(layer.register_forward_hook(partial(hook, seed)))
        yield
