"""Defines the kinds of unit that pruning removes: the heads of a layer, and the neurons of an MLP.

A unit is a few coordinates that one linear layer, the *reader*, turns into an addition to the
residual stream. Costs, budgets and repairs know only the class `Units`, and no kind of it.
A whole block is no such unit. It holds units, and `blocks.py` says when it may go with them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Int
from torch import Tensor

from headgauge.models.attached.alignment import alignment_heads
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Kind, Point
from headgauge.models.attached.site import Site
from headgauge.models.hooking.projection import Projection

# Some units at each of some points. A unit is given by its place among those that are present.
# A block that goes whole is the one unit at its point of the kind `BLOCK`.
Removal = Mapping[Point, Sequence[int]]
BLOCK: Kind = "block_in"

# Matrix kernels work in tiles, so other widths would be no faster than the next multiple.
_TILE, _TILED_FROM = 32, 512


@dataclass(frozen=True, kw_only=True, eq=False)
class Units(ABC):
    """Describes the units at one point of a model."""

    noun: ClassVar[str]  # Their name in messages, and that of their field in `KeptUnits`.
    dtype: ClassVar[torch.dtype]  # Of their statistics.
    may_exceed_count: ClassVar[bool]  # Whether more may go than asked for, if that is nearer.

    point: Point
    name: str
    count: int
    width: int  # The coordinates of each unit.
    reader: Projection
    written: Point  # The reader's output.
    # The residual stream to which that output is added. For heads it is the block's input, so
    # for cross-attention it lacks what the block's self-attention has added.
    stream: Point
    site: Site  # An attention site whose positions the units share.

    def coordinates(self, units: Sequence[int]) -> Int[Tensor, " coordinate"]:
        """Returns the places of some units in the reader's input."""
        starts = torch.tensor(units, dtype=torch.long) * self.width
        return (starts[:, None] + torch.arange(self.width)).flatten()

    def numbers(self, units: Sequence[int]) -> list[int]:
        """Returns the numbers under which `models/surgery` knows some units."""
        return list(units)

    @abstractmethod
    def next_choices(self, costs: Mapping[int, float]) -> list[tuple[int, ...]]:
        """Returns the sets of units that could go next, given the cost of each that is left."""


@dataclass(frozen=True)
class GroupRule:
    """Says which heads must go together, where several share their keys and values."""

    even: bool = True  # All key-value heads keep equally many heads, as cutting needs.
    kv_heads: int | None = None  # Whole groups go until this many are left, and then no more.


@dataclass(frozen=True, kw_only=True, eq=False)
class Heads(Units):
    """Describes the heads of one attention site, which `W_O` reads."""

    noun = "heads"
    dtype = torch.float64  # In float32, a gauge could push a head's weak directions under rounding.
    may_exceed_count = False

    group_rule: GroupRule
    needed: frozenset[int]  # The places of heads that the model names. They go only if listed.

    @staticmethod
    def of(model: Attached, layer: int, group_rule: GroupRule | None = None) -> "Heads":
        site = model.sites[layer]
        return Heads(
            point=Point(layer, "z"),
            name=site.name,
            count=len(site.heads),
            width=site.d_head,
            reader=model.reader(Point(layer, "z")),
            written=Point(layer, "out"),
            stream=Point(model.block_number(Point(layer)), "block_in"),
            site=site,
            group_rule=group_rule or GroupRule(),
            needed=frozenset(alignment_heads(model, site)),
        )

    def numbers(self, units: Sequence[int]) -> list[int]:
        """Returns the heads' original numbers, which they keep when others go."""
        return [self.site.heads[place] for place in units]

    def next_choices(self, costs: Mapping[int, float]) -> list[tuple[int, ...]]:
        """Offers each group that shares keys and values, and the cheapest head of every group."""
        return [choice for choice in self._choices(costs) if self.needed.isdisjoint(choice)]

    def _choices(self, costs: Mapping[int, float]) -> list[tuple[int, ...]]:
        if not self.group_rule.even:
            return [(head,) for head in costs]
        kv_head_of = self.site.kv_head_of.tolist()
        groups = [
            tuple(head for head in costs if kv_head_of[head] == kv_head)
            for kv_head in sorted({kv_head_of[head] for head in costs})
        ]
        one_of_each = []
        if groups and len(groups[0]) > 1:
            one_of_each = [tuple(min(group, key=costs.__getitem__) for group in groups)]
        if self.group_rule.kv_heads is None:
            return groups + one_of_each
        return groups if len(groups) > self.group_rule.kv_heads else one_of_each


@dataclass(frozen=True, kw_only=True, eq=False)
class Neurons(Units):
    """Describes the neurons of one MLP, which its down projection reads."""

    noun = "neurons"
    dtype = torch.float32  # They have no such gauge, and are too many for float64.
    may_exceed_count = True

    may_all_go: bool

    @staticmethod
    def of(model: Attached, number: int, *, may_all_go: bool = False) -> "Neurons":
        mlp = model.mlps[number]
        return Neurons(
            point=Point(number, "mlp"),
            name=mlp.name,
            count=mlp.reader.n_in,
            width=1,
            reader=mlp.reader,
            written=Point(number, "mlp_out"),
            stream=Point(number, "mlp_in"),
            site=mlp.site,
            may_all_go=may_all_go,
        )

    def next_choices(self, costs: Mapping[int, float]) -> list[tuple[int, ...]]:
        """Offers the cheapest neurons, as many as bring the width down to the next whole tile.

        The last tile stays, unless they `may_all_go`.
        """
        tile = _TILE if self.count >= _TILED_FROM else 1
        if len(costs) <= tile and not self.may_all_go:
            return []
        cheapest_first = sorted(costs, key=costs.__getitem__)
        return [tuple(cheapest_first[: len(costs) % tile or tile])]


# Each kind of unit, under the kind of point at which it lies.
_KINDS: dict[str, Callable[[Attached, int], Units]] = {"z": Heads.of, "mlp": Neurons.of}


def units_at(model: Attached, point: Point) -> Units:
    return _KINDS[point.kind](model, point.layer)


def unit_points(model: Attached) -> list[Point]:
    """Returns every point at which the model has units."""
    of_heads = [Point(layer, "z") for layer, site in enumerate(model.sites) if site.heads]
    return of_heads + [Point(number, "mlp") for number in range(len(model.mlps))]


def n_units(removal: Removal) -> int:
    return sum(map(len, removal.values()))


def of_kind(removal: Removal, kind: str) -> Removal:
    return {point: units for point, units in removal.items() if point.kind == kind}


def joined(*removals: Removal) -> Removal:
    """Returns the units of all `removals` together, each once and in the order of going."""
    whole: dict[Point, tuple[int, ...]] = {}
    for removal in removals:
        for point, units in removal.items():
            whole[point] = tuple(dict.fromkeys((*whole.get(point, ()), *units)))
    return whole
