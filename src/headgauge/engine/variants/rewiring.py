"""Hooks a forward pass so that each target of the residual stream can read a stream of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headgauge.engine.variants.graph import Graph
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.attached.steps import (
    HEAD_INPUTS,
    BlockCall,
    BlockSteps,
    Residual,
    Step,
    zeroed,
)
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tap import Activations
from headgauge.models.hooking.tracing import Call

SourceValues = Float[Tensor, "source batch seq d_model"]
Streams = Float[Tensor, "target batch seq d_model"]


class Rewiring:
    """Gives the targets that are `rewired` other streams to read, for one forward pass.

    A subclass says what those streams are, and is shown what each step then writes.
    """

    def __init__(self, graph: Graph, rewired: Bool[Tensor, " target"]) -> None:
        self.graph = graph
        self._is_rewired = rewired.tolist()
        self._replaying = False

    def _streams(self, step: Step | None, targets: Sequence[int]) -> Streams:
        """Returns what some targets of a step read. The step None stands for the output."""
        stream = self._own_stream(step)
        return stream.expand(len(targets), *stream.shape)

    def _wrote(self, step: Step, output: Residual, written: Residual) -> None:
        """Is told what a step put out, and what that adds to the stream."""

    def _hooked_blocks(self) -> Sequence[BlockSteps]:
        return [block for block in self.graph.blocks if any(map(self._rewired_parts, block.steps))]

    def _idle_linears(self, step: Step) -> Sequence[Projection]:
        """Returns the step's linear layers whose own output nothing will read."""
        return step.head_readers if len(self._rewired_parts(step)) == len(step.sources) else ()

    @property
    def first_point(self) -> Point:
        """Returns the earliest point from which a forward pass must really run."""
        blocks = self._hooked_blocks()
        return blocks[0].input if blocks else self.graph.blocks[-1].output

    @contextmanager
    def applied(self, model: Attached, n_rows: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self._hooked_blocks():
                for hook in self._hooks(model, block, n_rows):
                    stack.enter_context(hook)
            last_tap = model.tap(self.graph.blocks[-1].output)
            stack.enter_context(last_tap.showing(self._leave, n_rows))
            yield

    def _rewired_parts(self, step: Step) -> dict[int, range]:
        """Returns the step's heads or MLP that have a rewired target: by place, their targets."""
        return {
            place: targets
            for place, targets in enumerate(self.graph.read_by(step))
            if any(self._is_rewired[target] for target in targets)
        }

    def _hooks(
        self, model: Attached, block: BlockSteps, n_rows: int | None
    ) -> Iterator[AbstractContextManager[Any]]:
        def note_call(_module: nn.Module, args: Any, kwargs: Any) -> None:
            self._call = BlockCall(block.block, block.steps, Call(args, kwargs))

        yield block.block.module.register_forward_pre_hook(note_call, with_kwargs=True)
        yield model.tap(block.input).showing(partial(self._enter, block), n_rows)
        for step in block.steps:
            yield zeroed(self._idle_linears(step))
            if step.site:
                yield step.site.tap().showing(self._in_real_pass(self._attend, step), n_rows)
            elif self._rewired_parts(step):
                feed = self._in_real_pass(self._feed, step)
                for inlet in step.inlets:
                    yield inlet.register_forward_pre_hook(feed, with_kwargs=True)
            yield step.outlet.showing(self._in_real_pass(self._write, step), n_rows)

    def _in_real_pass(self, hook: Callable[..., Any], step: Step) -> Callable[..., Any]:
        """Keeps a hook from firing while it calls its own block again."""

        def guarded(*arguments: Any) -> Any:
            if self._replaying:
                return None
            self._replaying = True
            try:
                return hook(step, *arguments)
            finally:
                self._replaying = False

        return guarded

    def _enter(self, block: BlockSteps, stream: Activations) -> None:
        self._block_input = self._stream = stream[:, :, 0].clone()

    def _attend(self, step: Step, z: Activations) -> Activations:
        """Computes anew each head that has a rewired query, key or value."""
        if heads := self._rewired_parts(step):
            targets = [target for of_head in heads.values() for target in of_head]
            streams = self._streams(step, targets).unbind()
            n_inputs = len(HEAD_INPUTS)
            by_head = {
                head: streams[n_inputs * place : n_inputs * (place + 1)]
                for place, head in enumerate(heads)
            }
            new = self._call.heads(step, by_head, apart=step.heads_apart)
            z = torch.stack([new.get(head, old) for head, old in enumerate(z.unbind(2))], dim=2)
        self._z = z
        return z

    def _feed(self, step: Step, inlet: nn.Module, args: Any, kwargs: Any) -> Any:
        """Gives the first layer of an MLP what it would get from its own stream."""
        (stream,) = self._streams(step, self.graph.read_by(step)[0])
        return Call(args, kwargs).with_first(self._call.arriving(step, stream, inlet))

    def _write(self, step: Step, output: Activations) -> None:
        output = output.flatten(2)
        written = self._call.written(step, output) if step.scaling else output
        self._wrote(step, output, written)
        self._stream = self._stream.to(written.device) + written

    def _leave(self, stream: Activations) -> Activations | None:
        self._stream = stream[:, :, 0].clone()
        if not self._is_rewired[-1]:
            return None
        (read,) = self._streams(None, [len(self._is_rewired) - 1])
        return read[:, :, None]

    def _own_stream(self, step: Step | None) -> Residual:
        """Returns what a step, or the output, would read in this pass if it were not rewired."""
        return self._block_input if step and step.parallel else self._stream

    def _source_values(
        self, step: Step, output: Residual, written: Residual, places: Sequence[int]
    ) -> SourceValues:
        """Returns what the sources at some places in the step, which has just run, have added."""
        if not step.site:
            return written[None]
        values = step.head_writes(self._z, places)
        return step.scaling.shares(values, output, written) if step.scaling else values
