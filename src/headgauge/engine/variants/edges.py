"""Patching edges: a reader of the residual stream gets a source's value from another run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headgauge.models.attached.steps import ROLES, Block, Replay, Residual, Step
from headgauge.models.hooking.tap import Activations
from headgauge.models.hooking.tracing import Call

EMBED, OUTPUT = "embed", "output"
Values = Float[Tensor, "source batch seq d_model"]
Weights = Float[Tensor, "target source"]  # How much of each edge is patched, from 0 to 1.


class Target(NamedTuple):
    name: str
    input: str | None  # Of a head: q, k or v.
    n_sources: int  # It reads the first so many.
    block: int


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes of a stream in order of execution. The output is the last target."""

    blocks: Sequence[Block]

    @cached_property
    def steps(self) -> list[Step]:
        return [step for block in self.blocks for step in block.steps]

    @cached_property
    def sources(self) -> list[str]:
        return [EMBED, *(name for step in self.steps for name in step.sources)]

    @cached_property
    def targets(self) -> list[Target]:
        targets = []
        for number, block in enumerate(self.blocks):
            for step in block.steps:
                visible = self.written_by(block.steps[0] if step.parallel else step).start
                inputs = ROLES if step.site else (None,)
                targets += [Target(n, i, visible, number) for n in step.sources for i in inputs]
        return [*targets, Target(OUTPUT, None, len(self.sources), len(self.blocks) - 1)]

    @cached_property
    def edges(self) -> Bool[Tensor, "target source"]:
        visible = torch.tensor([target.n_sources for target in self.targets])
        return torch.arange(len(self.sources)) < visible[:, None]

    def written_by(self, step: Step) -> slice:
        start = self.sources.index(step.sources[0])
        return slice(start, start + len(step.sources))

    def read_by(self, step: Step) -> range:
        start = next(i for i, target in enumerate(self.targets) if target.name == step.sources[0])
        return range(start, start + len(step.sources) * (len(ROLES) if step.site else 1))


class _Mix(torch.autograd.Function):
    """`weights @ rows`, where `rows` is a buffer that holds `parts` one after another.

    Joining the parts anew for each reader would keep a copy of them all for each.
    """

    @staticmethod
    def forward(context: Any, weights: Tensor, rows: list[Tensor], *parts: Tensor) -> Tensor:
        context.weights, context.rows, context.sizes = weights, rows[0], [len(p) for p in parts]
        if not weights.any():
            return rows[0].new_zeros(()).expand(len(weights), *rows[0].shape[1:])
        return torch.tensordot(weights, rows[0], 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_weights = gradient.flatten(1) @ context.rows.flatten(1).T
        if not context.sizes:
            return of_weights, None
        of_parts = torch.tensordot(context.weights.T, gradient, 1)
        return of_weights, None, *of_parts.split(context.sizes)


class Patch:
    """One forward pass, in which each target reads `weights @ (donor - present values)` more.

    With `fixed` differences in place of a `donor`, the present values are not needed. With neither,
    nothing is patched, and `values` are the sources' own.
    """

    def __init__(
        self,
        graph: Graph,
        n_rows: int,
        weights: Weights | None = None,
        *,
        donor: Values | None = None,
        fixed: Values | None = None,
    ) -> None:
        self.graph, self.n_rows, self.donor, self.values = graph, n_rows, donor, fixed
        self.records = fixed is None
        self.weights = torch.zeros(graph.edges.shape) if weights is None else weights
        patched = graph.edges if self.weights.requires_grad else self.weights.cpu() != 0
        self.touched = patched.any(1).tolist()
        self.parts: list[Tensor] = []  # What `values` holds so far, for the gradient's sake.
        self.constant: Any = 0  # The sum of the biases, which are no source's.
        self.replaying = False  # Our hooks rest while a block is called again.

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.graph.blocks:
                places = [i for step in block.steps for i in self.graph.read_by(step)]
                if self.records or any(self.touched[i] for i in places):
                    for hook in self._hooks(block):
                        stack.enter_context(hook)
            last = self.graph.blocks[-1].tap(at_input=False)
            stack.enter_context(last.showing(self._leave, self.n_rows))
            yield

    def _hooks(self, block: Block) -> Iterator[Any]:
        def note_call(_module: Any, args: Any, kwargs: Any) -> None:
            self.replay = Replay(block, Call(args, kwargs))

        def guarded(hook: Callable[..., Any], *first: Any) -> Callable[..., Any]:
            def run(*arguments: Any) -> Any:
                if self.replaying:
                    return None
                self.replaying = True
                try:
                    return hook(*first, *arguments)
                finally:
                    self.replaying = False

            return run

        yield block.module.register_forward_pre_hook(note_call, with_kwargs=True)
        yield block.tap(at_input=True).showing(partial(self._enter, block), self.n_rows)
        for step in block.steps:
            if step.site:
                yield step.site.tap().showing(guarded(self._attend, step), self.n_rows)
            elif self.touched[self.graph.read_by(step).start]:
                for inlet in step.inlets:
                    yield inlet.register_forward_pre_hook(
                        guarded(self._feed, step), with_kwargs=True
                    )
            yield step.outlet.showing(guarded(self._write, step), self.n_rows)

    def _enter(self, block: Block, stream: Activations) -> None:
        self.entering = self.stream = stream[:, :, 0].clone()
        if self.records and block is self.graph.blocks[0]:
            self.values = self.stream.new_empty(len(self.graph.sources), *self.stream.shape)
            self._record(slice(0, 1), self.stream[None])

    def _record(self, places: slice, values: Values) -> None:
        assert self.values is not None
        values = values.to(self.values.device)
        self.parts.append(values if self.donor is None else self.donor[places] - values)
        self.values[places] = self.parts[-1].detach()

    def _streams(self, targets: Sequence[int], present: Residual) -> Sequence[Residual]:
        """What each of `targets`, which belong to one step, reads in place of `present`."""
        assert self.values is not None
        size, parts = self.graph.targets[targets[0]].n_sources, list[Tensor]()
        for part in self.parts:
            parts += [part] if sum(map(len, parts)) < size else []
        weights = self.weights[list(targets), :size].to(self.values)
        return (present + _Mix.apply(weights, [self.values[:size]], *parts).to(present)).unbind()

    def _present(self, step: Step) -> Residual:
        return self.entering if step.parallel else self.stream

    def _attend(self, step: Step, z: Activations) -> Activations:
        threes = torch.tensor(self.graph.read_by(step)).view(-1, len(ROLES)).tolist()
        units = [unit for unit, three in enumerate(threes) if any(self.touched[i] for i in three)]
        if units:
            streams = self._streams([i for u in units for i in threes[u]], self._present(step))
            by_unit = {unit: streams[3 * at : 3 * at + 3] for at, unit in enumerate(units)}
            new = self.replay.heads(step, by_unit, apart=step.heads_apart)
            z = torch.stack([new.get(unit, own) for unit, own in enumerate(z.unbind(2))], dim=2)
        self.z = z
        return z

    def _feed(self, step: Step, inlet: Any, args: Any, kwargs: Any) -> Any:
        (stream,) = self._streams(self.graph.read_by(step), self._present(step))
        return Call(args, kwargs).with_first(self.replay.arriving(step, stream, inlet))

    def _write(self, step: Step, output: Activations) -> None:
        output = output.flatten(2)
        written = self.replay.written(step, output) if step.scaling else output
        self.stream = self.stream.to(written.device) + written
        if not self.records:
            return
        values = step.head_writes(self.z) if step.site else written[None]
        if step.site and step.scaling:
            values = step.scaling.shares(values, output, written)
        if self.donor is None:
            self.constant = self.constant + (written - values.sum(0)).to(self.values)
        self._record(self.graph.written_by(step), values)

    def _leave(self, stream: Activations) -> Activations | None:
        self.final = stream[:, :, 0].clone()
        if not self.touched[-1]:
            return None
        return self._streams([len(self.touched) - 1], self.final)[0][:, :, None]
