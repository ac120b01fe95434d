"""Resuming a forward pass at a point: every module call that ended before is answered from tape.

The model's own forward pass still runs, so masks, positions and whatever else it hands to its
blocks stay its business. Only the outermost finished calls are kept. A call that leaves tensors
in one of its arguments, as a layer does whose keys and values later layers reuse, is made again,
and only the calls inside it are answered.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

from torch import Tensor, nn

from headgauge.models.attached.model import Attached, Point
from headgauge.models.hooking.patching import StopForward, forward_as, map_tensors

Finished = list[tuple[nn.Module, Any]]


def _copy(value: Any) -> Any:
    """Models change tensors in place, so the tape never shares one with them."""
    return map_tensors(Tensor.clone, value)


def _held(value: Any, depth: int = 6) -> list[Tensor]:
    """The tensors in any nest of containers and plain objects."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or isinstance(value, nn.Module):
        return []
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for item in value for tensor in _held(item, depth - 1)]


class Tape:
    def __init__(self, model: Attached, run: Callable[[], Any]) -> None:
        self.model, self.run = model, run
        self.modules = list(model.module.modules())
        self.moment: tuple[int, int] | None = None
        self.finished: Finished = []

    def wind_to(self, point: Point) -> None:
        """Record all that no edit at `point` can change. Going forward reuses what is on tape."""
        moment = self.model.moment(point)
        if moment == self.moment:
            return
        if self.moment and moment < self.moment:
            self.finished = []
        open_calls: list[Finished] = [[]]

        def recording(module: nn.Module) -> Callable[..., Any]:
            original = module.forward

            def forward(*args: Any, **kwargs: Any) -> Any:
                open_calls.append([])
                before = _held((args, kwargs))
                output = original(*args, **kwargs)
                inner = open_calls.pop()
                pure = [*map(id, before)] == [*map(id, _held((args, kwargs)))]
                open_calls[-1] += [(module, _copy(output))] if pure else inner
                return output

            return forward

        def stop(*_args: Any, **_kwargs: Any) -> NoReturn:
            raise StopForward

        with self.playing(), ExitStack() as stack, suppress(StopForward):
            for module in self.modules:
                stack.enter_context(forward_as(module, recording(module)))
            if point.kind in ("q", "k", "v"):  # Models compute the three in any order.
                stack.enter_context(forward_as(self.model.sites[point.layer].attention, stop))
            else:
                earlier = {"out": Point(point.layer), "mlp_out": Point(point.layer, "mlp")}
                first = earlier.get(point.kind, point)
                stack.enter_context(self.model.tap(first).raw(stop))
            self.run()
        self.finished = [call for calls in open_calls for call in calls]
        self.moment = moment

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Context for one forward pass."""
        answers: dict[nn.Module, deque[Any]] = {}
        for module, output in self.finished:
            answers.setdefault(module, deque()).append(output)

        def answering(original: Callable[..., Any], queue: deque[Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: (
                _copy(queue.popleft()) if queue else original(*args, **kwargs)
            )

        with ExitStack() as stack:
            for module, queue in answers.items():
                stack.enter_context(forward_as(module, answering(module.forward, queue)))
            yield
