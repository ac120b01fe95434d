"""Faster stand-ins for a model's linear layers. The only user of torch's private oneDNN calls."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from headgauge.engine.running.row_skipping import RowSkipper
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import forward_as
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tracing import record_flow

Linear = Callable[[Tensor], Tensor]
Activation = tuple[str, str]  # As oneDNN names it: the operation and its variant.
_NONE: Activation = ("none", "")
_ACTIVATIONS: dict[Activation, Linear] = {
    ("gelu", "none"): functional.gelu,
    ("gelu", "tanh"): functools.partial(functional.gelu, approximate="tanh"),
    ("swish", ""): functional.silu,
    ("relu", ""): functional.relu,
}
_TYPICAL_ROWS, _FEW_ROWS = 512, 64  # With few, packing the weight on every call costs most.


def linear(kernel: str, weight: Tensor, bias: Tensor | None, then: Activation = _NONE) -> Linear:
    """`x @ weight.T + bias`, and `then` an activation. A "packed" kernel copies the weight.

    A gradient reaches `x`, and never the weight.
    """
    activation = _ACTIVATIONS.get(then, lambda x: x)
    if kernel == "default" or not weight.numel():
        return lambda x: activation(functional.linear(x, weight, bias))
    onednn, held = torch.ops.mkldnn, weight
    if kernel == "onednn-packed":
        held = onednn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    # Unpacked, memory is short, and oneDNN would copy the transposed weight on every call.
    back = functools.cache(lambda: linear("default" if held is weight else kernel, weight.T, None))

    def product(x: Tensor, then: Activation = _NONE) -> Tensor:
        return onednn._linear_pointwise(x, held, bias, then[0], [], then[1])

    return lambda x: (
        activation(_Product.apply(x, product, back)) if x.requires_grad else product(x, then)
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, product: Linear, back: Callable[[], Linear]) -> Tensor:
        context.back = back
        return product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back()(gradient.contiguous()), None, None


def choose_kernel(model: Attached, n_positions: int) -> str:
    rows = _FEW_ROWS if n_positions < 3 * _FEW_ROWS else _TYPICAL_ROWS
    if model.device.type != "cpu" or cpu_kernel(model.dtype, rows) == "default":
        return "default"
    size = sum(p.numel() * p.element_size() for p in model.module.parameters())
    return "onednn-packed" if 3 * size < psutil.virtual_memory().available else "onednn"


def cpu_kernel(dtype: torch.dtype, rows: int = _TYPICAL_ROWS) -> str:
    """The faster one for a weight that is used once. Torch's own switch turns oneDNN off."""
    return "onednn" if torch.backends.mkldnn.enabled and _onednn_wins(dtype, rows) else "default"


@functools.cache
def _onednn_wins(dtype: torch.dtype, rows: int) -> bool:
    """It is absent from some builds and no gain on some CPUs, so it is tried."""
    x, weight = torch.ones(rows, 768, dtype=dtype), torch.ones(3072, 768, dtype=dtype)
    best: dict[str, float] = {}
    try:
        kernels = {name: linear(name, weight, None) for name in ("default", "onednn-packed")}
        for name in [*kernels] * 8:
            start = time.perf_counter()
            kernels[name](x)
            best[name] = min(best.get(name, 1.0), time.perf_counter() - start)
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
    return best["onednn-packed"] < 0.92 * best["default"]


class FastLinears:
    """Every plain linear layer on `kernel`, fused with the activation that follows it."""

    def __init__(self, model: Attached, kernel: str, rows: RowSkipper, skip: Any = None) -> None:
        projections = {
            module: projection
            for module in model.module.modules()
            if module is not skip and _replaceable(projection := Projection.of(module))
        }
        fused = _fusable(model, projections)
        self.forwards: dict[nn.Module, Linear] = {}
        for module, projection in projections.items():
            assert projection is not None
            activation, then = fused.get(module, (None, _NONE))
            self.forwards[module] = rows.wrap(linear(kernel, *projection.read(), then))
            if activation is not None:
                self.forwards[activation] = lambda x: x

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, forward in self.forwards.items():
                stack.enter_context(forward_as(module, forward))
            yield


def _replaceable(projection: Projection | None) -> bool:
    if projection is None or not projection.is_module:
        return False
    module = projection.module
    # Subclasses may return more than the product, and dispatch hooks live in `forward`.
    stock = type(module).forward is nn.Linear.forward or projection.transposed
    return stock and "forward" not in vars(module) and projection.is_plain


def _fusable(model: Attached, linears: Any) -> dict[nn.Module, tuple[nn.Module, Activation]]:
    """Linear layers whose output goes straight into a known activation module."""
    leaves = [m for m in model.module.modules() if not m._modules and not m._parameters]
    flows = record_flow([*linears, *leaves], model.run_example)
    once = {m: calls[0] for m, calls in flows.items() if len(calls) == 1 and not m._forward_hooks}
    producers = {id(flow.output): m for m, flow in once.items() if m in linears}
    probe = torch.linspace(-6, 6, 48)
    fusable = {}
    for module, flow in once.items():
        name = type(module).__name__.lower()
        if id(flow.input) in producers and any(part in name for part in ("elu", "silu")):
            for then, function in _ACTIVATIONS.items():
                if torch.allclose(module.forward(probe.clone()), function(probe), atol=2e-6):
                    fusable[producers[id(flow.input)]] = module, then
    return fusable
