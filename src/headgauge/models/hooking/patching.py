"""Changes a model's modules temporarily. Each change is undone on exit, also after an error."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from headgauge.models.hooking.functional import forward_calling_layers, hands_over_weights

_ABSENT = object()
_open_contexts: dict[Hashable, ExitStack] = {}
_n_holders: Counter[Hashable] = Counter()


class StopForward(BaseException):
    """Ends a forward pass from a hook that has all it needs.

    It is a `BaseException`, so that no `except Exception` in a model can hide it.
    """


@contextmanager
def swapped(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Sets `table[key]` to `value`, and on exit restores the entry or its absence."""
    previous = table.get(key, _ABSENT)
    table[key] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del table[key]
        else:
            table[key] = previous


@contextmanager
def held_jointly(key: Hashable, context: Callable[[], Any]) -> Iterator[None]:
    """Holds one `context()` open for all blocks with this `key`, in whatever order they end."""
    if key not in _open_contexts:
        stack = ExitStack()
        stack.enter_context(context())
        _open_contexts[key] = stack
    _n_holders[key] += 1
    try:
        yield
    finally:
        _n_holders[key] -= 1
        if not _n_holders[key]:
            del _n_holders[key]
            _open_contexts.pop(key).close()


def forward_as(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Makes this one instance run `forward` in place of its own. Its hooks still fire."""
    return swapped(vars(module), "forward", forward)


def submodule(root: nn.Module, path: str | None) -> nn.Module | None:
    """Returns the module at `path`, or None if there is no such module or no path."""
    if path is None:
        return None
    try:
        return root.get_submodule(path)
    except AttributeError:
        return None


def outermost(root: nn.Module, matches: Callable[[nn.Module], bool]) -> dict[str, nn.Module]:
    """Returns the modules that match, by path, without those that lie inside another match."""
    modules: dict[str, nn.Module] = {}
    last_match = None
    for path, module in root.named_modules():  # A module's descendants follow it directly.
        is_inside_match = last_match is not None and path.startswith(f"{last_match}.")
        if not is_inside_match and matches(module):
            modules[path] = module
            last_match = path
    return modules


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `function` to each tensor in `value`, which may nest tuples, lists and dicts."""
    return _pytree.tree_map_only(Tensor, function, value)


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors in `value`, which may nest tuples, lists and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def first_tensor(value: Any) -> Tensor | None:
    tensors = tensors_in(value)
    return tensors[0] if tensors else None


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Returns `value` with a copy in `dtype` of each of its floating-point tensors."""
    return map_tensors(lambda t: t.to(dtype, copy=True) if t.is_floating_point() else t, value)


@contextmanager
def upcast(module: nn.Module, dtype: torch.dtype, *, recurse: bool = True) -> Iterator[None]:
    """Runs `module` on copies of its parameters and buffers in another `dtype`."""
    owners = module.modules() if recurse else [module]
    with ExitStack() as stack:
        for owner in owners:
            for table in (owner._parameters, owner._buffers):
                for name, tensor in table.items():
                    if tensor is not None and tensor.is_floating_point():
                        stack.enter_context(swapped(table, name, _in_dtype(tensor, dtype)))
        yield


def _in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.detach().to(dtype)
    if cast.is_meta:
        # accelerate brings an offloaded weight in with the dtype and class of its placeholder.
        return nn.Parameter(cast, requires_grad=False)
    return cast


@contextmanager
def during_calls(module: nn.Module, context: Callable[[], Any]) -> Iterator[None]:
    """Enters `context()` around each call of `module`, so it holds memory for that call only."""
    original = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    with forward_as(module, forward):
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Runs `model` in eval mode, without gradients, and so that all its hooks fire."""
    with torch.no_grad(), hookable(model), eval_mode(model):
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switches every module to eval mode, and on exit gives each the mode that it had."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(swapped(vars(module), "training", False))
        yield


@contextmanager
def hookable(model: nn.Module) -> Iterator[None]:
    """Switches off compiled and fused code, in which hooks on submodules would never fire."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(held_jointly(module, partial(_calling_submodules, module)))
        stack.enter_context(held_jointly("fast path", _without_fast_path))
        if "torch._dynamo" in sys.modules:  # Importing it is slow, and nothing is compiled without.
            stack.enter_context(uncompiled())
        yield


def uncompiled() -> AbstractContextManager[None]:
    """Runs all that `torch.compile` has made as plain Python. Compiled code ignores new hooks."""
    return held_jointly("stance", partial(torch.compiler.set_stance, "force_eager"))


@contextmanager
def _without_fast_path() -> Iterator[None]:
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _calling_submodules(module: nn.Module) -> AbstractContextManager[None]:
    forward = _forward_that_calls_submodules(module)
    return nullcontext() if forward is None else forward_as(module, forward)


def _forward_that_calls_submodules(module: nn.Module) -> Callable[..., Any] | None:
    """Returns a stand-in for a `forward` that goes around the module's layers, or else None."""
    if "forward" in vars(module):  # It has a stand-in already, which must stay in force.
        return None
    if isinstance(module, nn.MultiheadAttention):
        return MethodType(_forward_calling_out_proj, module)
    if hands_over_weights(module):
        return MethodType(forward_calling_layers, module)
    return None


def _forward_calling_out_proj(attention: nn.MultiheadAttention, *args: Any, **kwargs: Any) -> Any:
    """Runs `attention` and really calls its `out_proj`, of which torch only reads the weights."""
    out = attention.out_proj
    identity = torch.eye(out.in_features).to(out.weight)
    with swapped(out._parameters, "weight", identity), swapped(out._parameters, "bias", None):
        z, pattern = type(attention).forward(attention, *args, **kwargs)
    return out(z), pattern


@contextmanager
def matmul_precision(*, tf32: bool) -> Iterator[None]:
    """Computes in the model's own dtype, with TF32 only if asked, whatever the caller has set.

    TF32 keeps ten bits of a float32 product and autocast eight, which is less than many heads'
    effects. torch has an older and a newer switch for TF32. Reading the older raises while the two
    disagree, so both are set.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]

    def switch(matmul: str, cudnn_tf32: bool, precisions: Sequence[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn_tf32
        for backend, precision in zip(newer, precisions, strict=True):
            backend.fp32_precision = precision

    precisions_before = [backend.fp32_precision for backend in newer]
    matmul_before = "highest"  # torch's defaults stand in for a switch that cannot be read.
    cudnn_tf32_before = True
    with suppress(RuntimeError):
        matmul_before = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_tf32_before = backends.cudnn.allow_tf32

    with ExitStack() as stack:
        stack.callback(switch, matmul_before, cudnn_tf32_before, precisions_before)
        if tf32:
            switch("high", True, ["tf32"] * len(newer))
        else:
            switch("highest", False, ["ieee"] * len(newer))
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
