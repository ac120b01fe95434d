"""A pruned model in the making: edits and other readers, on a model that stays untouched."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.engine.variants.edits import Edit, applied, head_units
from headgauge.heads import Head
from headgauge.models.attached.model import Attached, Point
from headgauge.models.hooking.projection import Affine, Projection
from headgauge.pruning.units import Units

Removal = Mapping[Point, Sequence[int]]  # Units, by their places among those that are present.


@dataclass(frozen=True, eq=False)
class Draft:
    model: Attached
    gone: Removal = field(default_factory=dict)
    refits: Mapping[Point, Affine] = field(default_factory=dict)

    @property
    def edits(self) -> list[Edit]:
        return [Edit(point, tuple(units)) for point, units in self.gone.items() if units]

    @property
    def heads(self) -> list[Head]:
        """Those that are gone."""
        return [
            Head(layer, self.model.sites[layer].heads[place])
            for (layer, kind), places in self.gone.items()
            for place in (places if kind == "z" else ())
        ]

    def reader(self, point: Point) -> Projection:
        return Units.at(self.model, point).reader

    def kept(self, point: Point) -> list[int]:
        gone = set(self.gone.get(point, ()))
        return [unit for unit in range(Units.at(self.model, point).count) if unit not in gone]

    def columns(self, point: Point) -> Int[Tensor, " kept"]:
        """The coordinates of the reader's input that stay."""
        units = Units.at(self.model, point)
        by_unit = torch.arange(units.count * units.width).view(-1, units.width)
        return by_unit[self.kept(point)].flatten()

    def output(self, point: Point) -> tuple[Float[Tensor, "kept d_model"], Tensor | None]:
        """The reader's rows that stay, and its bias."""
        weight, bias = self.refits.get(point) or self.reader(point).read()
        return weight.T[self.columns(point)], bias

    def with_output(
        self, point: Point, rows: Float[Tensor, "kept d_model"], bias: Tensor | None
    ) -> "Draft":
        return replace(self, refits={**self.refits, point: self._spread(point, rows, bias)})

    def masked(self, point: Point) -> "Draft":
        """With the original reader at this point."""
        return replace(self, refits={p: fit for p, fit in self.refits.items() if p != point})

    def without(self, more: Removal | Iterable[Head]) -> "Draft":
        """With more units gone, and nothing done to make up for them."""
        more = more if isinstance(more, Mapping) else head_units(self.model, list(more))
        joined = {point: (*self.gone.get(point, ()), *units) for point, units in more.items()}
        return replace(self, gone={**self.gone, **joined})

    @contextmanager
    def refitted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for point, affine in self.refits.items():
                stack.enter_context(self.reader(point).substituted(*affine))
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.model.evaluating(), self.refitted(), applied(self.model, self.edits):
            yield

    def write(self, target: Attached) -> None:
        """Into the model itself, or a copy of it. Removed units get rows of zeros."""
        for point in {*self.refits, *self.gone}:
            affine = self._spread(point, *self.output(point))
            Units.at(target, point).reader.write(*affine)

    def _spread(self, point: Point, rows: Tensor, bias: Tensor | None) -> Affine:
        stored, stored_bias = self.reader(point).read()
        weight = stored.new_zeros(stored.shape)
        weight[:, self.columns(point)] = rows.T.to(weight.dtype).to(weight.device)
        if stored_bias is None or bias is None:
            return weight, None
        return weight, bias.to(stored_bias.dtype).to(stored_bias.device)
