"""Builds the graph of a model's residual stream.

A *source* adds to the stream: the embedding, a head or an MLP. A *target* reads the stream: a
head's query, key or value, an MLP, or the output. An *edge* joins a source to a later target.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool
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
    def sources(self) -> list[str]:
        steps = [step for block in self.blocks for step in block.steps]
        return [EMBED, *(name for step in steps for name in step.sources)]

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

    def written_by(self, step: Step) -> slice:
        """Returns the places of a step's sources."""
        start = self.sources.index(step.sources[0])
        return slice(start, start + len(step.sources))

    def read_by(self, step: Step) -> range:
        """Returns the places of a step's targets."""
        start = next(i for i, target in enumerate(self.targets) if target.name == step.sources[0])
        return range(start, start + len(step.sources) * (len(HEAD_INPUTS) if step.site else 1))
