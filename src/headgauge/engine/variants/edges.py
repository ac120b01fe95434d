"""Records the sources of the residual stream, and patches edges with their values in another run.

`EdgePatch` suits a few patched edges, and `CircuitPatch` a few that are not patched.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.engine.variants.graph import Graph
from headgauge.engine.variants.rewiring import Rewiring, SourceValues, Streams
from headgauge.models.attached.steps import BlockSteps, Residual, Step
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tap import Activations

EdgeShares = Float[Tensor, "target source"]  # A share of each edge, from 0 to 1.


class SourceRecorder(Rewiring):
    """Changes nothing, and keeps what each source adds to the stream and what each step reads."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, torch.zeros(len(graph.targets), dtype=torch.bool))
        self.values: SourceValues
        self.biases: Any = 0  # Their sum, which the stream holds beside the sources.
        self.read: dict[Step | None, Residual] = {}  # Under None, the stream after the last block.

    @property
    def n_bytes(self) -> int:
        return self.values.nbytes + sum(stream.nbytes for stream in self.read.values())

    def _hooked_blocks(self) -> Sequence[BlockSteps]:
        return self.graph.blocks

    def _enter(self, block: BlockSteps, stream: Activations) -> None:
        super()._enter(block, stream)
        if block is self.graph.blocks[0]:
            self.values = self._stream.new_empty(len(self.graph.sources), *self._stream.shape)
            self.values[0] = self._stream

    def _wrote(self, step: Step, output: Residual, written: Residual) -> None:
        values = self._source_values(step, output, written, range(len(step.sources)))
        self.values[self.graph.written_by(step)] = values.to(self.values.device)
        self.biases = self.biases + (written - values.sum(0)).to(self.values)
        self.read[step] = self._own_stream(step)

    def _leave(self, stream: Activations) -> None:
        self.read[None] = stream[:, :, 0].clone()


class EdgePatch(Rewiring):
    """Makes each target read `shares @ differences` more than it would.

    The differences are fixed beforehand, so nothing before the first patched target runs again.
    """

    def __init__(self, graph: Graph, shares: EdgeShares, differences: SourceValues) -> None:
        patched = graph.edges if shares.requires_grad else shares != 0
        super().__init__(graph, patched.any(1))
        self._shares = shares
        self._differences = differences

    def _streams(self, step: Step | None, targets: Sequence[int]) -> Streams:
        n_sources = self.graph.targets[targets[0]].n_sources
        shares = self._shares[list(targets), :n_sources].to(self._differences)
        stream = self._own_stream(step)
        return stream + torch.tensordot(shares, self._differences[:n_sources], 1).to(stream)


class CircuitPatch(Rewiring):
    """Patches every edge with its value in the `donor` run, but for the share of it that is `kept`.

    So a target reads the donor's stream, plus what the sources of its kept edges write otherwise
    than they did there. A head or MLP with no kept edge is not computed at all. It writes what it
    wrote in the donor and nothing reads it, so the gradient for its edges is zero too.
    """

    def __init__(self, graph: Graph, kept: EdgeShares, donor: SourceRecorder) -> None:
        is_kept = kept != 0
        takes_part = is_kept.any(0)  # For each source.
        takes_part[graph.owners[is_kept[:-1].any(1)]] = True
        for step in graph.steps:
            if step.scaling:  # A head's share of a norm's output depends on the other heads.
                takes_part[graph.written_by(step)] = takes_part[graph.written_by(step)].any()
        takes_part[0] = True
        super().__init__(graph, torch.cat([takes_part[graph.owners], torch.tensor([True])]))
        self._kept = kept
        self._donor = donor
        self._sources = takes_part.nonzero()[:, 0]
        # Their differences from the donor: in parts, which a gradient can follow, and joined.
        self._parts: list[SourceValues] = []
        self._joined = donor.values.new_empty(len(self._sources), *donor.values.shape[1:])

    def _hooked_blocks(self) -> Sequence[BlockSteps]:
        return self.graph.blocks

    def _idle_linears(self, step: Step) -> Sequence[Projection]:
        return step.head_readers if self._rewired_parts(step) else step.linears

    def _enter(self, block: BlockSteps, stream: Activations) -> None:
        super()._enter(block, stream)
        if block is self.graph.blocks[0]:
            self._keep([0], self._stream[None])

    def _wrote(self, step: Step, output: Residual, written: Residual) -> None:
        if places := list(self._rewired_parts(step)):
            sources = [self.graph.written_by(step).start + place for place in places]
            self._keep(sources, self._source_values(step, output, written, places))

    def _keep(self, sources: list[int], values: SourceValues) -> None:
        start = sum(map(len, self._parts))
        self._parts.append(values.to(self._joined.device) - self._donor.values[sources])
        self._joined[start : start + len(sources)] = self._parts[-1].detach()

    def _streams(self, step: Step | None, targets: Sequence[int]) -> Streams:
        sources = self._sources[self._sources < self.graph.targets[targets[0]].n_sources]
        parts: list[SourceValues] = []
        for part in self._parts:
            if sum(map(len, parts)) < len(sources):
                parts.append(part)
        kept = self._kept[torch.tensor(targets)[:, None], sources].to(self._joined)
        stream = self._donor.read[step]
        return stream + _WeightedSum.apply(kept, [self._joined[: len(sources)]], *parts).to(stream)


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
        return torch.tensordot(shares, rows, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_shares = gradient.flatten(1) @ context.rows.flatten(1).T
        of_parts = torch.tensordot(context.shares.T, gradient, 1)
        return of_shares, None, *of_parts.split(context.sizes)
