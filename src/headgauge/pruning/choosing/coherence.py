"""Errors that add up, in a model with one output for each example.

Layer by layer, positions count as independent. But a pooled output sums what a head writes at all
positions, and heads of different layers write the same evidence. So such models are also charged
the squared first-order change of the output under all removed heads together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.heads import Head, all_heads
from headgauge.models.attached.model import Attached

_TRUST = 0.5  # In the entries between heads, which rest on one number for each example.


@dataclass(eq=False)
class Coherence:
    places: dict[Head, int]
    counts: list[int]  # Of each layer's heads.
    products: Float[Tensor, "head head"]
    left: Float[Tensor, " head"]  # Of a head, once repaired.
    gone: Float[Tensor, " head"]
    pull: Float[Tensor, " head"]

    @staticmethod
    def of(model: Attached) -> "Coherence":
        places = {head: place for place, head in enumerate(all_heads(model.layers))}
        zeros = torch.zeros(len(places), dtype=torch.float64)
        counts = [len(site.heads) for site in model.sites]
        return Coherence(places, counts, zeros.diag(), zeros + 1, zeros.clone(), zeros)

    def add(self, effects: Mapping[int, Float[Tensor, "example head"]]) -> None:
        """By layer, each head's first-order effect on each example."""
        n_examples = len(next(iter(effects.values())))
        rows = [effects.get(i, torch.zeros(n_examples, n)) for i, n in enumerate(self.counts)]
        every = torch.cat([row.cpu().double() for row in rows], dim=1)
        products = every.T @ every
        self.products += _TRUST * products + (1 - _TRUST) * products.diag().diag()
        self.pull = self.products @ self.gone

    def fade(self, factor: float) -> None:
        self.products *= factor

    def expect_left(self, shares: Mapping[Head, float]) -> None:
        """How much of each head's writes a repair would fail to make up for."""
        places = [self.places[head] for head in shares]
        self.left[places] = torch.tensor([*shares.values()]).double()

    def cost(self, heads: Sequence[Head]) -> float:
        at = [self.places[head] for head in heads]
        left = self.left[at]
        return float(left @ self.products[at][:, at] @ left + 2 * left @ self.pull[at])

    def remove(self, heads: Sequence[Head]) -> None:
        at = [self.places[head] for head in heads]
        self.gone[at] = self.left[at]
        self.pull = self.products @ self.gone
