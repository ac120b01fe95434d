"""Presents any linear layer as one weight matrix with a row for each output."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from headgauge.errors import Unsupported
from headgauge.models.hooking.adapters import is_adapter
from headgauge.models.hooking.offloading import fetched, is_offloaded
from headgauge.models.hooking.patching import eval_mode, forward_as, outermost, swapped
from headgauge.tolerances import pass_tolerance, relative_error, step_tolerance

Affine = tuple[Tensor, Tensor | None]  # A weight as (out, in), and a bias.

# These clauses end a sentence which says that some weights cannot be rewritten.
OFFLOADED = "since some are offloaded; load the model whole, on the CPU if no device holds it"
QUANTISED = "since they are quantised; use the unquantised checkpoint, and quantise the result"

# A quantised layer may round its input to 8 bits, which is as many as bfloat16 keeps.
_QUANTISED_TOLERANCE = pass_tolerance(torch.bfloat16)
# In 16 bits, adding the bias would round small responses away. A power of two divides out exactly.
_LARGE_INPUT = 64


@dataclass(frozen=True)
class Projection:
    """Reads, writes or replaces the weights of one linear map, however its module stores them."""

    module: nn.Module
    n_in: int
    n_out: int
    weight_name: str = "weight"
    bias_name: str = "bias"
    transposed: bool = False  # The module stores its weight as (in, out).

    @staticmethod
    def of(module: Any) -> "Projection | None":
        """Returns the projection that `module` holds, or None if it is no linear layer."""
        if isinstance(module, nn.MultiheadAttention):
            if module.in_proj_weight is None:
                return None
            width = module.embed_dim
            return Projection(module, width, 3 * width, "in_proj_weight", "in_proj_bias")
        # GPT-2's linear layer stores (in, out). Its copies keep no `nx`, and convolutions no `nf`.
        if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):
            shape: tuple[int, ...] = getattr(getattr(module, "weight", None), "shape", ())
            if shape[1:] == (module.nf,):
                return Projection(module, shape[0], module.nf, transposed=True)
        n_in = getattr(module, "in_features", None)
        n_out = getattr(module, "out_features", None)
        if isinstance(n_in, int) and isinstance(n_out, int):
            return Projection(module, n_in, n_out)
        return None

    @property
    def is_module(self) -> bool:
        """Returns whether calling `module` applies this projection and nothing else."""
        return self.weight_name == "weight"

    @property
    def is_packed(self) -> bool:
        """Returns whether the layer holds a quantised weight."""
        if is_adapter(self.module):
            return False
        weight = self.module._parameters.get(self.weight_name)
        if weight is None:  # GPTQ and AWQ hold matrices of integers under other names.
            tensors = (*self.module.parameters(recurse=False), *self.module.buffers(recurse=False))
            return any(tensor.ndim > 1 and not tensor.is_floating_point() for tensor in tensors)
        is_narrow = not weight.is_floating_point() or weight.element_size() < 2
        # A tensor class with arithmetic of its own, as torchao's are, may report any dtype.
        overrides_arithmetic = type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return is_narrow or overrides_arithmetic or hasattr(weight, "quant_state")

    @property
    def _has_known_class(self) -> bool:
        """Returns whether the module's class is one that only multiplies and adds its bias."""
        return type(self.module) is nn.Linear or self.transposed or not self.is_module

    @cached_property
    def is_plain(self) -> bool:
        """Returns whether the layer computes with its stored weight and bias, and nothing else.

        That rules out adapters, quantisation and offloading.
        """
        weight = self.module._parameters.get(self.weight_name)
        if weight is None or type(weight) not in (Tensor, nn.Parameter):
            return False
        if self.is_packed or weight.is_meta:
            return False
        if self._has_known_class:
            return True
        if weight.shape != (self.n_out, self.n_in):
            return False
        if weight.numel() == 0:
            return True
        return self._error_of(self._stored()) <= step_tolerance(weight.dtype)

    def read(self) -> Affine:
        """Returns the weight and bias in effect, with any adapter or quantisation applied."""
        if self.is_plain:
            return self._stored()
        if self._has_known_class and is_offloaded(self.module) and not self.is_packed:
            return self._stored()
        affine = self._measured()
        if self._error_of(affine) > _QUANTISED_TOLERANCE:
            raise Unsupported(
                f"The weights of {type(self.module).__name__} cannot be read, because it does "
                "not act as a matrix."
            )
        return affine

    def require_plain(self) -> None:
        """Raises `Unsupported`, with the reason, unless the stored weights can be rewritten."""
        if self.is_plain:
            return
        if packed_linears(self.module):
            reason = QUANTISED
        elif is_offloaded(self.module):
            reason = OFFLOADED
        elif is_adapter(self.module):
            reason = "since an adapter adds to them; merge it first, with `merge_and_unload()`"
        else:
            reason = "since the layer does more than multiply its input by them"
        raise Unsupported(
            f"The weights of {type(self.module).__name__} cannot be rewritten, {reason}."
        )

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        """Overwrites the stored weight, and the stored bias if there is one and `bias` is given."""
        self.require_plain()
        stored_weight, stored_bias = self._stored()
        stored_weight.copy_(weight.to(stored_weight.dtype))
        if stored_bias is not None and bias is not None:
            stored_bias.copy_(bias.to(stored_bias.dtype))

    @contextmanager
    def substituted(self, weight: Tensor, bias: Tensor | None) -> Iterator[None]:
        """Runs the layer on other weights. The model's own tensors are never touched."""

        def dense_forward(x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
            return functional.linear(x.to(weight), weight, bias)

        with ExitStack() as stack:
            if self.is_plain:
                parameters = self.module._parameters
                as_stored = weight.T if self.transposed else weight
                stack.enter_context(swapped(parameters, self.weight_name, as_stored))
                if bias is not None:
                    stack.enter_context(swapped(parameters, self.bias_name, bias))
            else:
                stack.enter_context(forward_as(self.module, dense_forward))
            yield

    def _stored(self) -> Affine:
        weight = fetched(self.module, self.weight_name)
        if self.transposed:
            weight = weight.T
        has_bias = getattr(self.module, self.bias_name, None) is not None
        bias = fetched(self.module, self.bias_name) if has_bias else None
        return weight, bias

    def _measured(self) -> Affine:
        """Reads the bias and the weight off the layer's responses to zero and to the identity."""
        bias = self._respond_to(torch.zeros(1, self.n_in))[0]
        has_bias = bool(bias.any())
        size = _LARGE_INPUT if has_bias and bias.element_size() < 4 else 1
        response = self._respond_to(size * torch.eye(self.n_in))
        weight = ((response - bias) / size).T
        return weight, (bias if has_bias else None)

    def _respond_to(self, x: Tensor) -> Tensor:
        """Calls the layer on `x`, in the layer's dtype and on its device, without its hooks."""
        tensors = [*self.module.parameters(), *self.module.buffers()]
        dtypes = (t.dtype for t in tensors if t.is_floating_point() and t.element_size() > 1)
        devices = (t.device for t in tensors if not t.is_meta)
        x = x.to(next(dtypes, torch.float32)).to(next(devices, "cpu"))
        with torch.no_grad(), eval_mode(self.module):  # An adapter has dropout of its own.
            return self.module.forward(x)

    def _error_of(self, affine: Affine) -> float:
        """Measures how far the layer is from `affine`, on random input."""
        weight, bias = affine
        x = torch.randn(4, self.n_in, generator=torch.Generator().manual_seed(0))
        return relative_error(self._respond_to(x), functional.linear(x.to(weight), weight, bias))


def all_linears(root: nn.Module) -> dict[nn.Module, Projection]:
    """Returns the projection of every module in or below `root` that holds one."""
    projections = {module: Projection.of(module) for module in root.modules()}
    return {module: projection for module, projection in projections.items() if projection}


def packed_linears(root: nn.Module) -> list[Projection]:
    """Returns the quantised linear layers in or below `root`."""
    return [projection for projection in all_linears(root).values() if projection.is_packed]


def outermost_linears(root: nn.Module) -> dict[str, Projection]:
    """Returns the linear layers by path. Those inside an adapter count as part of the adapter."""
    linears = {module: linear for module, linear in all_linears(root).items() if linear.is_module}
    layers = outermost(root, lambda module: module in linears)
    return {path: linears[module] for path, module in layers.items()}


@contextmanager
def rows_apart(root: nn.Module) -> Iterator[None]:
    """Makes quantised layers round each position by itself.

    LLM.int8() keeps a feature unrounded at all positions if it is large at any. That lets later
    tokens move earlier outputs a little, which would make a causal model look like a masked one.
    """
    with ExitStack() as stack:
        for projection in packed_linears(root):
            state = vars(projection.module).get("state")
            if hasattr(state, "threshold"):
                stack.enter_context(swapped(vars(state), "threshold", 0.0))
        yield
