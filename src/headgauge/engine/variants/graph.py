"""Builds the graph of a model's residual stream.

A *source* adds to the stream: the embedding, a head or an MLP. A *target* reads the stream: a
head's query, key or value, an MLP, or the output. An *edge* joins a source to a later target.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headgauge.models.attached.steps import HEAD_INPUTS, BlockSteps, Step

EMBED, OUTPUT = "embed", "output"


class Target(NamedTuple):
    name: str
    input: str | None  # Of a head: q, k or v.
    n_sources: int  # It reads the first so many sources.
    block: int  # Its place among the graph's blocks.


@dataclass(frozen=True, eq=False)
class Graph:
    """Lists the sources and the targets in order of execution. The output is the last target."""

    blocks: Sequence[BlockSteps]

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
                n_sources = self.written_by(block.steps[0] if step.parallel else step).start
                inputs = HEAD_INPUTS if step.site else (None,)
                for name in step.sources:
                    targets += [Target(name, role, n_sources, number) for role in inputs]
        return [*targets, Target(OUTPUT, None, len(self.sources), len(self.blocks) - 1)]

    @cached_property
    def edges(self) -> Bool[Tensor, "target source"]:
        n_sources = torch.tensor([target.n_sources for target in self.targets])
        return torch.arange(len(self.sources)) < n_sources[:, None]

    @cached_property
    def n_edges(self) -> int:
        return int(self.edges.sum())

    @cached_property
    def owners(self) -> Int[Tensor, " target"]:
        """Returns, for each target but the output, the source whose input it is."""
        return torch.tensor([self._source_places[target.name] for target in self.targets[:-1]])

    def ends(self, edge: int) -> tuple[str, Target]:
        """Returns the source and the target of an edge, given its place in `edges.flatten()`."""
        target, source = divmod(edge, len(self.sources))
        return self.sources[source], self.targets[target]

    def written_by(self, step: Step) -> slice:
        """Returns the places of a step's sources."""
        start = self._source_places[step.sources[0]]
        return slice(start, start + len(step.sources))

    def read_by(self, step: Step) -> list[range]:
        """Returns, for each of a step's sources, the places of its targets."""
        n_inputs = len(HEAD_INPUTS) if step.site else 1
        ends = [self._last_targets[name] + 1 for name in step.sources]
        return [range(end - n_inputs, end) for end in ends]

    @cached_property
    def _source_places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.sources)}

    @cached_property
    def _last_targets(self) -> dict[str, int]:
        return {target.name: place for place, target in enumerate(self.targets)}
