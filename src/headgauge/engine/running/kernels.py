"""Makes faster stand-ins for linear layers. Nothing else uses torch's private oneDNN calls."""

import functools
import time
from collections.abc import Callable, Collection, Iterator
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

Function = Callable[[Tensor], Tensor]
Activation = tuple[str, str]  # As oneDNN names it: the operation and its variant.
_NONE: Activation = ("none", "")
_ACTIVATIONS: dict[Activation, Function] = {
    ("gelu", "none"): functional.gelu,
    ("gelu", "tanh"): functools.partial(functional.gelu, approximate="tanh"),
    ("swish", ""): functional.silu,
    ("relu", ""): functional.relu,
}
_TYPICAL_ROWS, _FEW_ROWS = 512, 64  # With few, packing the weight on every call costs most.


def _identity(x: Tensor) -> Tensor:
    return x


def linear(kernel: str, weight: Tensor, bias: Tensor | None, then: Activation = _NONE) -> Function:
    """Returns the function `x @ weight.T + bias`, followed by the activation `then`.

    A "packed" kernel copies the weight. A gradient reaches `x`, and never the weight.
    """
    activation = _ACTIVATIONS.get(then, _identity)
    if kernel == "default" or not weight.numel():
        return lambda x: activation(functional.linear(x, weight, bias))
    onednn = torch.ops.mkldnn
    is_packed = kernel == "onednn-packed"
    held = (
        onednn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS) if is_packed else weight
    )

    @functools.cache
    def transposed() -> Function:
        # Unpacked, memory is short, and oneDNN would copy the transposed weight on every call.
        return linear(kernel if is_packed else "default", weight.T, None)

    def product(x: Tensor, then: Activation = _NONE) -> Tensor:
        return onednn._linear_pointwise(x, held, bias, then[0], [], then[1])

    def forward(x: Tensor) -> Tensor:
        if x.requires_grad:
            return activation(_Product.apply(x, product, transposed))
        return product(x, then)

    return forward


class _Product(torch.autograd.Function):
    """Gives oneDNN's product, which autograd does not know, a gradient for its input."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, product: Function, transposed: Callable[[], Function]
    ) -> Tensor:
        context.transposed = transposed
        return product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed()(gradient.contiguous()), None, None


def choose_kernel(model: Attached, n_positions: int) -> str:
    """Returns the fastest kernel for this model on this machine, within its free memory."""
    rows = _FEW_ROWS if n_positions < 3 * _FEW_ROWS else _TYPICAL_ROWS
    if model.device.type != "cpu" or cpu_kernel(model.dtype, rows) == "default":
        return "default"
    size = sum(p.numel() * p.element_size() for p in model.module.parameters())
    return "onednn-packed" if 3 * size < psutil.virtual_memory().available else "onednn"


def cpu_kernel(dtype: torch.dtype, rows: int = _TYPICAL_ROWS) -> str:
    """Returns the faster kernel for a weight that is used once. Torch's switch turns oneDNN off."""
    return "onednn" if torch.backends.mkldnn.enabled and _onednn_wins(dtype, rows) else "default"


@functools.cache
def _onednn_wins(dtype: torch.dtype, rows: int) -> bool:
    """Times both kernels, since oneDNN is absent from some builds and no gain on some CPUs."""
    x = torch.ones(rows, 768, dtype=dtype)
    weight = torch.ones(3072, 768, dtype=dtype)
    best: dict[str, float] = {}
    try:
        kernels = {name: linear(name, weight, None) for name in ("default", "onednn-packed")}
        for _ in range(8):
            for name, kernel in kernels.items():
                start = time.perf_counter()
                kernel(x)
                best[name] = min(best.get(name, 1.0), time.perf_counter() - start)
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
    return best["onednn-packed"] < 0.92 * best["default"]


class FastLinears:
    """Puts every plain linear layer on `kernel`, fused with the activation that follows it."""

    def __init__(
        self, model: Attached, kernel: str, skipper: RowSkipper, left_out: nn.Module | None
    ) -> None:
        projections = [Projection.of(module) for module in model.module.modules()]
        replaced = {p.module: p for p in projections if p and _is_replaceable(p)}
        if left_out is not None:
            replaced.pop(left_out, None)
        fused = _fusable(model, replaced)
        self._forwards: dict[nn.Module, Function] = {}
        for module, projection in replaced.items():
            activation_module, activation = fused.get(module, (None, _NONE))
            self._forwards[module] = skipper.wrap(_stand_in(projection, kernel, activation))
            if activation_module is not None:
                self._forwards[activation_module] = _identity

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, forward in self._forwards.items():
                stack.enter_context(forward_as(module, forward))
            yield


def _stand_in(projection: Projection, kernel: str, then: Activation) -> Function:
    """Returns a linear layer on `kernel`, which is prepared for the weights that it has now.

    While a variant has put others in their place, or their gradient is wanted, the layer's own
    code runs instead.
    """
    module = projection.module
    prepared_for = list(module._parameters.values())
    fast = linear(kernel, *projection.read(), then)
    activation = _ACTIVATIONS.get(then, _identity)

    def forward(x: Tensor) -> Tensor:
        for tensor, original in zip(module._parameters.values(), prepared_for, strict=True):
            needs_gradient = tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
            if tensor is not original or needs_gradient:
                return activation(type(module).forward(module, x))
        return fast(x)

    return forward


def _is_replaceable(projection: Projection) -> bool:
    module = projection.module
    # Subclasses may return more than the product, and dispatch hooks live in `forward`.
    stock = type(module).forward is nn.Linear.forward or projection.transposed
    return projection.is_module and stock and "forward" not in vars(module) and projection.is_plain


def _fusable(
    model: Attached, linears: Collection[nn.Module]
) -> dict[nn.Module, tuple[nn.Module, Activation]]:
    """Returns the linear layers whose output goes straight into a known activation module."""
    leaves = [m for m in model.module.modules() if not m._modules and not m._parameters]
    flows = record_flow([*linears, *leaves], model.run_example)
    called_once = {
        module: calls[0]
        for module, calls in flows.items()
        if len(calls) == 1 and not module._forward_hooks
    }
    producers = {id(flow.output): m for m, flow in called_once.items() if m in linears}
    probe = torch.linspace(-6, 6, 48)
    fusable = {}
    for module, flow in called_once.items():
        name = type(module).__name__.lower()
        if id(flow.input) in producers and ("elu" in name or "silu" in name):
            for activation, function in _ACTIVATIONS.items():
                if torch.allclose(module.forward(probe.clone()), function(probe), atol=2e-6):
                    fusable[producers[id(flow.input)]] = module, activation
    return fusable
