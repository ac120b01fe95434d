"""Any linear layer, seen as one weight matrix with a row for each output."""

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
from headgauge.models.hooking.patching import forward_as, swapped
from headgauge.tolerances import relative_error

Affine = tuple[Tensor, Tensor | None]  # Weight as (out, in), and bias.
OFFLOADED = "since some are offloaded; load the model whole, on the CPU if no device holds it"
QUANTISED = "since they are quantised; use the unquantised checkpoint, and quantise the result"


@dataclass(frozen=True)
class Projection:
    module: nn.Module
    n_in: int
    n_out: int
    weight_name: str = "weight"
    bias_name: str = "bias"
    transposed: bool = False

    @staticmethod
    def of(module: Any) -> "Projection | None":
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
        sizes = [getattr(module, name, None) for name in ("in_features", "out_features")]
        if isinstance(sizes[0], int) and isinstance(sizes[1], int):
            return Projection(module, sizes[0], sizes[1])
        return None

    @property
    def is_module(self) -> bool:
        """Whether calling `module` applies this projection and nothing else."""
        return self.weight_name == "weight"

    @property
    def is_packed(self) -> bool:
        """Whether the layer holds a quantised weight."""
        if is_adapter(self.module):
            return False
        weight = self.module._parameters.get(self.weight_name)
        if weight is None:  # As in GPTQ and AWQ.
            held = (*self.module.parameters(recurse=False), *self.module.buffers(recurse=False))
            return any(t.ndim > 1 and not t.is_floating_point() for t in held)
        narrow = not weight.is_floating_point() or weight.element_size() < 2
        # A tensor class with arithmetic of its own, as torchao's are, may report any dtype.
        own_arithmetic = type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return narrow or own_arithmetic or hasattr(weight, "quant_state")

    @property
    def _is_stock(self) -> bool:
        return type(self.module) is nn.Linear or self.transposed or not self.is_module

    @cached_property
    def is_plain(self) -> bool:
        """Whether the stored tensors are the whole story: no adapter, packing or offloading."""
        weight = self.module._parameters.get(self.weight_name)
        if type(weight) not in (Tensor, nn.Parameter) or weight is None:
            return False
        if self.is_packed or weight.is_meta:
            return False
        if self._is_stock:
            return True
        if weight.shape != (self.n_out, self.n_in):
            return False
        return (
            not weight.numel() or self._misfit(self._stored()) < 4 * torch.finfo(weight.dtype).eps
        )

    def read(self) -> Affine:
        """The weights in effect. Adapters and quantisation are read off the layer's response."""
        if self.is_plain or (self._is_stock and is_offloaded(self.module) and not self.is_packed):
            return self._stored()
        zero = self._apply(torch.zeros(1, self.n_in))[0]
        # Large, so that in 16 bits the bias does not round the weights away. A power of two.
        size = 64 if zero.any() and zero.element_size() < 4 else 1
        response = (self._apply(size * torch.eye(self.n_in)) - zero) / size
        found = (response.T, zero if zero.any() else None)
        if self._misfit(found) > 0.05:
            raise Unsupported(
                f"The weights of {type(self.module).__name__} cannot be read, because it does "
                "not act as a matrix."
            )
        return found

    def require_plain(self) -> None:
        if self.is_plain:
            return
        if packed_linears(self.module):
            why = QUANTISED
        elif is_offloaded(self.module):
            why = OFFLOADED
        elif is_adapter(self.module):
            why = "since an adapter adds to them; merge it first, with `merge_and_unload()`"
        else:
            why = "since it computes more than their product"
        raise Unsupported(
            f"The weights of {type(self.module).__name__} cannot be rewritten, {why}."
        )

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        self.require_plain()
        for stored, new in zip(self._stored(), (weight, bias), strict=True):
            if stored is not None and new is not None:
                stored.copy_(new.to(stored.dtype))

    @contextmanager
    def substituted(self, weight: Tensor, bias: Tensor | None) -> Iterator[None]:
        """Run on other weights. The model's own tensors are never touched."""
        with ExitStack() as stack:
            if self.is_plain:
                table = self.module._parameters
                stored = weight.T if self.transposed else weight
                stack.enter_context(swapped(table, self.weight_name, stored))
                if bias is not None:
                    stack.enter_context(swapped(table, self.bias_name, bias))
            else:

                def dense(x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
                    return functional.linear(x.to(weight), weight, bias)

                stack.enter_context(forward_as(self.module, dense))
            yield

    def _stored(self) -> Affine:
        weight = fetched(self.module, self.weight_name)
        has_bias = getattr(self.module, self.bias_name, None) is not None
        bias = fetched(self.module, self.bias_name) if has_bias else None
        return weight.T if self.transposed else weight, bias

    def _apply(self, x: Tensor) -> Tensor:
        held = [*self.module.parameters(), *self.module.buffers()]
        dtypes = [t.dtype for t in held if t.is_floating_point() and t.element_size() > 1]
        device = next((t.device for t in held if not t.is_meta), "cpu")
        x = x.to(dtypes[0] if dtypes else torch.float32).to(device)
        with torch.no_grad(), ExitStack() as stack:
            for module in self.module.modules():  # An adapter has dropout of its own.
                stack.enter_context(swapped(vars(module), "training", False))
            return self.module.forward(x)

    def _misfit(self, affine: Affine) -> float:
        x = torch.randn(4, self.n_in, generator=torch.Generator().manual_seed(0))
        return relative_error(self._apply(x), functional.linear(x.to(affine[0]), *affine))


def packed_linears(root: nn.Module) -> list[Projection]:
    found = map(Projection.of, root.modules())
    return [projection for projection in found if projection and projection.is_packed]


@contextmanager
def rows_apart(root: nn.Module) -> Iterator[None]:
    """Context in which quantised layers round each position by itself.

    LLM.int8() keeps a feature unrounded at all positions if it is large at any. That lets later
    tokens move earlier outputs a little, which would make a causal model look like a masked one.
    """
    with ExitStack() as stack:
        for projection in packed_linears(root):
            if hasattr(state := vars(projection.module).get("state"), "threshold"):
                stack.enter_context(swapped(vars(state), "threshold", 0.0))
        yield


def outermost_linears(root: nn.Module) -> dict[str, Projection]:
    """By path. The linear layers inside an adapter are part of the layer that it wraps."""
    linears: dict[str, Projection] = {}
    outer = None
    for path, module in root.named_modules():
        projection = Projection.of(module)
        if projection and projection.is_module and not (outer and path.startswith(outer)):
            linears[path], outer = projection, f"{path}."
    return linears
