"""A tap is a place in the forward pass where activations can be seen and replaced."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

from jaxtyping import Float, Int
from torch import Tensor, nn

from headgauge.models.hooking.patching import held_jointly, tensors_in
from headgauge.models.hooking.tracing import Call, hooks_firing

# A unit is a head, a neuron (whose width is one), or the residual stream as a whole.
Activations = Float[Tensor, "batch seq unit width"]
# It may return other activations to go on with, and must not change those it gets in place.
Observer: TypeAlias = Callable[[Activations], Activations | None]


class Observable(Protocol):
    """Shows an observer the activations at one place."""

    def showing(self, see: Observer, n_rows: int | None = None) -> AbstractContextManager[None]: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Tap:
    """Taps the first input or the first output of `module`, whose last axis holds the units."""

    module: nn.Module
    at_input: bool
    n_units: int = 1
    width: int | None = None  # Of each unit. By default the units share the last axis equally.
    block: nn.Module  # Its input shows the batch size, where the model has flattened that away.
    seq_first: bool = False
    columns: Int[Tensor, "unit width"] | None = None  # Where the units share it with others.
    bypassed: frozenset[nn.Module] = frozenset()  # The model calls their `forward` itself.

    @contextmanager
    def raw(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Applies `change` to the tapped tensor, in the model's own shape, while it is open."""

        def change_input(_module: nn.Module, args: Any, kwargs: Any) -> Any:
            call = Call(args, kwargs)
            return call.with_first(change(call.first))

        def change_output(_module: nn.Module, _args: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return change(output)
            return (change(output[0]), *output[1:])

        if self.at_input:
            hook = self.module.register_forward_pre_hook(change_input, with_kwargs=True)
        else:
            hook = self.module.register_forward_hook(change_output)
        firing = partial(hooks_firing, self.bypassed & {self.module})
        with hook, held_jointly((self.module, self.module in self.bypassed), firing):
            yield

    @contextmanager
    def showing(self, see: Observer, n_rows: int | None = None) -> Iterator[None]:
        """Shows `see` the activations of every forward pass while it is open.

        Without `n_rows`, the batch is whatever this part of the model takes for one.
        """
        block_rows = 1

        def note_batch(_block: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal block_rows
            hidden = next((t for t in tensors_in((args, kwargs)) if t.is_floating_point()), None)
            batch_axis = 1 if self.seq_first else 0
            block_rows = hidden.shape[batch_axis] if hidden is not None and hidden.ndim > 2 else 1

        def change(raw: Tensor) -> Tensor:
            transposed = self.seq_first and raw.ndim > 2
            whole = raw.transpose(0, 1) if transposed else raw
            units = whole if self.columns is None else whole[..., self.columns]
            rows = n_rows or (len(whole) if whole.ndim > 2 else block_rows)
            width = self.width or whole.shape[-1] // self.n_units
            shown = units.reshape(rows, -1, self.n_units, width)
            changed = see(shown)
            if changed is None or changed is shown:
                return raw
            if self.columns is None:
                whole = changed.reshape(whole.shape)
            else:
                whole = whole.clone()
                whole[..., self.columns] = changed.reshape(units.shape)
            return whole.transpose(0, 1) if transposed else whole

        with ExitStack() as stack:
            if n_rows is None:
                stack.enter_context(
                    self.block.register_forward_pre_hook(note_batch, with_kwargs=True)
                )
            stack.enter_context(self.raw(change))
            yield


@dataclass(frozen=True, eq=False)
class OneUse:
    """Narrows a tap in a block that runs several times to one of those runs.

    The runs are counted from when `showing` is opened, so it serves one forward pass.
    """

    tap: Observable
    use: int

    def showing(self, see: Observer, n_rows: int | None = None) -> AbstractContextManager[None]:
        uses = itertools.count()

        def see_one_use(activations: Activations) -> Activations | None:
            return see(activations) if next(uses) == self.use else None

        return self.tap.showing(see_one_use, n_rows)
