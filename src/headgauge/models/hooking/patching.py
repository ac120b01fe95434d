"""Temporary changes to a model's modules. Each is undone on exit, also after an error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from headgauge.models.hooking.functional import calling_layers, hands_over_weights

_ABSENT = object()


class StopForward(BaseException):
    """Raised by a hook that has all it needs. No `except Exception` in a model can hide it."""


@contextmanager
def swapped(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    previous = table.get(key, _ABSENT)
    table[key] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del table[key]
        else:
            table[key] = previous


def forward_as(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Context in which this one instance runs `forward`. Its hooks still fire."""
    return swapped(vars(module), "forward", forward)


def submodule(root: nn.Module, path: str | None) -> nn.Module | None:
    try:
        return None if path is None else root.get_submodule(path)
    except AttributeError:
        return None


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """A copy of `value` whose floating-point tensors have `dtype`."""
    return map_tensors(lambda t: t.to(dtype, copy=True) if t.is_floating_point() else t, value)


@contextmanager
def upcast(module: nn.Module, dtype: torch.dtype, *, recurse: bool = True) -> Iterator[None]:
    """Run `module` on copies of its tensors in a wider `dtype`."""
    with ExitStack() as stack:
        for owner in module.modules() if recurse else [module]:
            for table in (owner._parameters, owner._buffers):
                for name, tensor in table.items():
                    if tensor is not None and tensor.is_floating_point():
                        # accelerate brings an offloaded weight in as the dtype and class of this.
                        wide = tensor.detach().to(dtype)
                        wide = nn.Parameter(wide, requires_grad=False) if wide.is_meta else wide
                        stack.enter_context(swapped(table, name, wide))
        yield


@contextmanager
def during_calls(module: nn.Module, context: Callable[[], Any]) -> Iterator[None]:
    """Enter `context()` around each call of `module`, so its cost is held for that call only."""
    original = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    with forward_as(module, forward):
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, no gradients, and every submodule really called."""
    with torch.no_grad(), hookable(model), ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(swapped(vars(module), "training", False))
        yield


@contextmanager
def hookable(model: nn.Module) -> Iterator[None]:
    """No compiled or fused code, in which hooks on submodules would never fire."""
    with ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("_compiled_call_impl"):
                stack.enter_context(swapped(vars(module), "_compiled_call_impl", None))
            if hasattr(module, "_orig_mod"):
                stack.enter_context(forward_as(module, module.get_submodule("_orig_mod")))
            if "forward" in vars(module):
                continue
            if isinstance(module, nn.MultiheadAttention):
                stack.enter_context(forward_as(module, MethodType(_calling_out_proj, module)))
            elif hands_over_weights(module):
                stack.enter_context(forward_as(module, MethodType(calling_layers, module)))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def matmul_precision(*, tf32: bool) -> Iterator[None]:
    """Compute in the model's own dtype, whatever the caller has switched on.

    TF32 keeps ten bits of a float32 product and autocast eight, which is less than many heads'
    effects. torch has an older and a newer switch for TF32. Reading the older raises while the two
    disagree, so both are set.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    before = [backend.fp32_precision for backend in newer]
    matmul, cudnn = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32

    def switch(matmul: str, cudnn: bool, precisions: Sequence[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for backend, precision in zip(newer, precisions, strict=True):
            backend.fp32_precision = precision

    with ExitStack() as stack:
        stack.callback(switch, matmul, cudnn, before)
        switch("high" if tf32 else "highest", tf32, ["tf32" if tf32 else "ieee"] * len(newer))
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _calling_out_proj(attention: nn.MultiheadAttention, *args: Any, **kwargs: Any) -> Any:
    """MultiheadAttention only reads `out_proj`'s weights. This version calls the module."""
    out = attention.out_proj
    identity = torch.eye(out.in_features).to(out.weight)
    with swapped(out._parameters, "weight", identity), swapped(out._parameters, "bias", None):
        z, weights = type(attention).forward(attention, *args, **kwargs)
    return out(z), weights
