"""Patches edges: a target of the residual stream reads a source's value from another run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headgauge.engine.variants.graph import Graph
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.attached.steps import HEAD_INPUTS, BlockCall, BlockSteps, Residual, Step
from headgauge.models.hooking.tap import Activations
from headgauge.models.hooking.tracing import Call

SourceValues = Float[Tensor, "source batch seq d_model"]
EdgeShares = Float[Tensor, "target source"]  # How much of each edge is patched, from 0 to 1.


class EdgePatch:
    """Makes each target read `shares @ differences` more, for one forward pass.

    The differences are between the sources' values in another run and in this one. They are given
    in one of three ways:

    - As a `donor`, the other run's values. This run's are subtracted as they are computed, so a
      source passes on what earlier patches did to it.
    - As `differences` that are known beforehand. Then nothing before the first patched target needs
      to run again.
    - Not at all. Nothing is patched, and `values` records the sources' own values.
    """

    def __init__(
        self,
        graph: Graph,
        shares: EdgeShares | None = None,
        *,
        donor: SourceValues | None = None,
        differences: SourceValues | None = None,
    ) -> None:
        self.graph = graph
        self.shares = torch.zeros(graph.edges.shape) if shares is None else shares
        self.values = differences  # The differences so far, or without a donor the sources' values.
        self.biases: Any = 0  # Their sum, which the stream holds beside the sources.
        self.final: Residual  # The stream after the last block.
        self._donor = donor
        self._records = differences is None
        patched = graph.edges if self.shares.requires_grad else self.shares.cpu() != 0
        self._is_patched = patched.any(1).tolist()  # For each target.
        self._recorded: list[Tensor] = []  # The parts of `values`, which a gradient can follow.
        self._replaying = False

    @property
    def first_point(self) -> Point:
        """Returns the earliest point from which a forward pass must really run."""
        blocks = self.graph.blocks
        if self._records:
            return blocks[0].input
        first = next((block for block in blocks if self._has_patched_target(block)), None)
        return first.input if first else blocks[-1].output

    @contextmanager
    def applied(self, model: Attached, n_rows: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.graph.blocks:
                if self._records or self._has_patched_target(block):
                    for hook in self._hooks(model, block, n_rows):
                        stack.enter_context(hook)
            stack.enter_context(
                model.tap(self.graph.blocks[-1].output).showing(self._leave, n_rows)
            )
            yield

    def _has_patched_target(self, block: BlockSteps) -> bool:
        return any(self._is_patched[i] for step in block.steps for i in self.graph.read_by(step))

    def _hooks(
        self, model: Attached, block: BlockSteps, n_rows: int | None
    ) -> Iterator[AbstractContextManager[Any]]:
        def note_call(_module: nn.Module, args: Any, kwargs: Any) -> None:
            self._call = BlockCall(block.block, block.steps, Call(args, kwargs))

        yield block.block.module.register_forward_pre_hook(note_call, with_kwargs=True)
        yield model.tap(block.input).showing(partial(self._enter, block), n_rows)
        for step in block.steps:
            if step.site:
                yield step.site.tap().showing(self._in_real_pass(self._attend, step), n_rows)
            elif self._is_patched[self.graph.read_by(step).start]:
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
        if self._records and block is self.graph.blocks[0]:
            self.values = self._stream.new_empty(len(self.graph.sources), *self._stream.shape)
            self._record(slice(0, 1), self._stream[None])

    def _attend(self, step: Step, z: Activations) -> Activations:
        """Computes anew each head that has a patched query, key or value."""
        n_inputs = len(HEAD_INPUTS)
        targets_of = torch.tensor(self.graph.read_by(step)).view(-1, n_inputs).tolist()
        patched = {
            head: targets
            for head, targets in enumerate(targets_of)
            if any(self._is_patched[target] for target in targets)
        }
        if patched:
            targets = [target for head_targets in patched.values() for target in head_targets]
            streams = self._patched_streams(targets, self._read_by(step))
            by_head = {
                head: streams[n_inputs * place : n_inputs * (place + 1)]
                for place, head in enumerate(patched)
            }
            new = self._call.heads(step, by_head, apart=step.heads_apart)
            z = torch.stack([new.get(head, old) for head, old in enumerate(z.unbind(2))], dim=2)
        self._z = z
        return z

    def _feed(self, step: Step, inlet: nn.Module, args: Any, kwargs: Any) -> Any:
        """Gives the first layer of an MLP what it would get from the patched stream."""
        (stream,) = self._patched_streams(self.graph.read_by(step), self._read_by(step))
        return Call(args, kwargs).with_first(self._call.arriving(step, stream, inlet))

    def _write(self, step: Step, output: Activations) -> None:
        """Adds a step's output to our copy of the stream, and records its sources."""
        output = output.flatten(2)
        written = self._call.written(step, output) if step.scaling else output
        self._stream = self._stream.to(written.device) + written
        if not self._records:
            return
        values = step.head_writes(self._z) if step.site else written[None]
        if step.site and step.scaling:
            values = step.scaling.shares(values, output, written)
        if self._donor is None:
            self.biases = self.biases + (written - values.sum(0)).to(self.values)
        self._record(self.graph.written_by(step), values)

    def _leave(self, stream: Activations) -> Activations | None:
        self.final = stream[:, :, 0].clone()
        if not self._is_patched[-1]:
            return None
        (patched,) = self._patched_streams([len(self._is_patched) - 1], self.final)
        return patched[:, :, None]

    def _read_by(self, step: Step) -> Residual:
        return self._block_input if step.parallel else self._stream

    def _record(self, sources: slice, values: SourceValues) -> None:
        assert self.values is not None
        values = values.to(self.values.device)
        self._recorded.append(values if self._donor is None else self._donor[sources] - values)
        self.values[sources] = self._recorded[-1].detach()

    def _patched_streams(self, targets: Sequence[int], stream: Residual) -> Sequence[Residual]:
        """Returns what each of `targets`, which belong to one step, reads in place of `stream`."""
        assert self.values is not None
        n_sources = self.graph.targets[targets[0]].n_sources
        visible: list[Tensor] = []
        for part in self._recorded:
            if sum(map(len, visible)) < n_sources:
                visible.append(part)
        shares = self.shares[list(targets), :n_sources].to(self.values)
        added = _WeightedSum.apply(shares, [self.values[:n_sources]], *visible)
        return (stream + added.to(stream)).unbind()


class _WeightedSum(torch.autograd.Function):
    """Computes `shares @ joined[0]`, where that buffer holds `parts` one after another.

    The gradient goes to the parts. Joining them anew for each target would keep a copy of them all
    for each. The buffer comes in a list, so that autograd lets it be filled further.
    """

    @staticmethod
    def forward(context: Any, shares: Tensor, joined: list[Tensor], *parts: Tensor) -> Tensor:
        (rows,) = joined
        context.shares = shares
        context.rows = rows
        context.sizes = [len(part) for part in parts]
        if not shares.any():
            return rows.new_zeros(()).expand(len(shares), *rows.shape[1:])
        return torch.tensordot(shares, rows, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_shares = gradient.flatten(1) @ context.rows.flatten(1).T
        if not context.sizes:
            return of_shares, None
        of_parts = torch.tensordot(context.shares.T, gradient, 1)
        return of_shares, None, *of_parts.split(context.sizes)
