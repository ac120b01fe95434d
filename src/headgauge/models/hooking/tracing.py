"""Records what modules receive and return in a real forward pass."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headgauge.models.hooking.patching import first_tensor, forward_as, map_tensors, tensors_in

_ATTENTION_WORDS = ("softmax", "attention", "attn")


@dataclass(frozen=True)
class Call:
    """Holds the arguments of one call of a module, so that the call can be made again."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        """Returns the first argument, whether it was passed by position or by name."""
        return next(iter((*self.args, *self.kwargs.values())))

    def with_first(self, value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns `args` and `kwargs`, with `value` in the place of the first argument."""
        if self.args:
            return (value, *self.args[1:]), self.kwargs
        first_name = next(iter(self.kwargs))
        return (), self.kwargs | {first_name: value}

    def cloned(self) -> "Call":
        """Returns the same call on copies of its tensors."""
        args, kwargs = map_tensors(Tensor.clone, (self.args, self.kwargs))
        return Call(args, kwargs)

    def repeat(self, module: nn.Module) -> Any:
        """Calls `module` on copies of the arguments, since it may change them in place."""
        copy = self.cloned()
        return module(*copy.args, **copy.kwargs)


@dataclass(frozen=True)
class Flow:
    """Holds the first tensor that went into one call of a module, and the first that came out.

    They are not copies, so `a.output is b.input` shows that one module feeds another.
    """

    input: Tensor | None
    output: Tensor | None


class SoftmaxWatch(TorchFunctionMode):
    """Notes whether code inside it calls an attention kernel, or a softmax that could be one."""

    was_called = False

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        # A softmax over a mere matrix belongs to a router or a classifier.
        has_room_for_heads = any(tensor.ndim > 2 for tensor in tensors_in(args))
        if has_room_for_heads and any(word in name for word in _ATTENTION_WORDS):
            self.was_called = True
        return function(*args, **(kwargs or {}))


@contextmanager
def hooks_firing(modules: Iterable[nn.Module]) -> Iterator[set[nn.Module]]:
    """Makes `module.forward(x)` fire the hooks of each of `modules`, as `module(x)` does.

    It yields a set, which gathers the modules whose `forward` is called directly.
    """
    in_ordinary_call: set[nn.Module] = set()
    bypassed: set[nn.Module] = set()

    def note_ordinary_call(module: nn.Module, _args: Any) -> None:
        in_ordinary_call.add(module)

    def rerouted(module: nn.Module) -> Callable[..., Any]:
        original = module.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            try:
                if module in in_ordinary_call:
                    return original(*args, **kwargs)
                bypassed.add(module)
                with forward_as(module, original):
                    return module(*args, **kwargs)
            finally:
                in_ordinary_call.discard(module)

        return forward

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(forward_as(module, rerouted(module)))
            stack.enter_context(module.register_forward_pre_hook(note_ordinary_call))
        yield bypassed


def record_calls(modules: Iterable[nn.Module], run: Callable[[], Any]) -> dict[nn.Module, Call]:
    """Returns a copy of the first call of each module that `run` reaches, in order of execution."""
    calls: dict[nn.Module, Call] = {}

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in calls:
            calls[module] = Call(args, kwargs).cloned()

    with ExitStack() as stack:
        for module in modules:
            hook = module.register_forward_pre_hook(record, with_kwargs=True, prepend=True)
            stack.enter_context(hook)
        run()
    return calls


@contextmanager
def recording_flow(modules: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[Flow]]]:
    """Yields a dict that gathers every call of `modules`, in the order of their first returns."""
    flows: dict[nn.Module, list[Flow]] = {}

    def record(module: nn.Module, args: Any, output: Any) -> None:
        flows.setdefault(module, []).append(Flow(first_tensor(args), first_tensor(output)))

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(record))
        yield flows


def record_flow(
    modules: Iterable[nn.Module], run: Callable[[], Any]
) -> dict[nn.Module, list[Flow]]:
    """Returns every call of each module that `run` reaches, in the order of their first returns."""
    with recording_flow(modules) as flows:
        run()
    return flows
