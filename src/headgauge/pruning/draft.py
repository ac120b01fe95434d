"""A draft is a pruned model in the making. It runs as a variant, and its model stays untouched."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxtyping import Float, Int
from torch import Tensor

from headgauge.engine.variants.edits import Edit
from headgauge.engine.variants.variant import Variant
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.hooking.projection import Affine
from headgauge.pruning.units import BLOCK, Removal, joined, of_kind, units_at
from headgauge.results.pruning import Distillation


@dataclass(frozen=True, eq=False)
class Training:
    """Holds the weights that distilling gave a cut model, under their names in that model."""

    weights: Mapping[str, Tensor]
    summary: Distillation


@dataclass(frozen=True, eq=False)
class Draft:
    """Holds the units that are gone, and the readers that were refitted to make up for them."""

    model: Attached
    gone: Removal = field(default_factory=dict)
    refits: Mapping[Point, Affine] = field(default_factory=dict)
    training: Training | None = None  # It fits only the cut model, so it is no part of `variant`.

    @property
    def variant(self) -> Variant:
        """Returns the variant with units zeroed, blocks skipped, and refitted readers in place."""
        edits = [Edit(point, tuple(self.gone[point])) for point in self.narrowed]
        return Variant(edits, self.refits, skipped_blocks=self.removed_blocks)

    @property
    def removed_blocks(self) -> list[int]:
        return sorted(point.layer for point in of_kind(self.gone, BLOCK))

    @property
    def removed_block_names(self) -> list[str]:
        return [self.model.blocks[number].name for number in self.removed_blocks]

    @property
    def narrowed(self) -> list[Point]:
        """Returns the points that lose units, in the blocks that stay."""
        return [point for point, units in self.gone.items() if units and self.has(point)]

    def last_block_stood_for(self, block: int) -> int:
        """Returns the last of the blocks that are gone right after `block`, or else that one."""
        blocks = self.model.blocks
        while (
            Point(block + 1, BLOCK) in self.gone
            and blocks[block + 1].site.block_list is blocks[block].site.block_list
        ):
            block += 1
        return block

    def has(self, point: Point) -> bool:
        """Says whether `point` lies in a block that stays."""
        return Point(self.model.block_number(point), BLOCK) not in self.gone

    @property
    def removed_heads(self) -> list[Head]:
        return [
            Head(point.layer, self.model.sites[point.layer].heads[place])
            for point, places in of_kind(self.gone, "z").items()
            for place in places
        ]

    def kept_units(self, point: Point) -> list[int]:
        gone = set(self.gone.get(point, ()))
        return [unit for unit in range(units_at(self.model, point).count) if unit not in gone]

    def kept_coordinates(self, point: Point) -> Int[Tensor, " kept"]:
        """Returns the places in the reader's input of the units that stay."""
        return units_at(self.model, point).coordinates(self.kept_units(point))

    def kept_rows(self, point: Point) -> tuple[Float[Tensor, "kept d_model"], Tensor | None]:
        """Returns what the reader writes for each coordinate that stays, and its bias."""
        weight, bias = self.refits.get(point) or self.model.reader(point).read()
        return weight.T[self.kept_coordinates(point)], bias

    def without(self, removal: Removal) -> "Draft":
        """Returns the draft with more units gone, and nothing done to make up for them."""
        return replace(self, gone=joined(self.gone, removal))

    def with_refit(self, point: Point, refit: Affine) -> "Draft":
        return replace(self, refits={**self.refits, point: refit})

    def as_reader(
        self, point: Point, rows: Float[Tensor, "kept d_model"], bias: Tensor | None
    ) -> Affine:
        """Returns a whole weight and bias for the reader, with zeros for the removed units."""
        stored, stored_bias = self.model.reader(point).read()
        weight = stored.new_zeros(stored.shape)
        weight[:, self.kept_coordinates(point)] = rows.T.to(weight.dtype).to(weight.device)
        if stored_bias is None or bias is None:
            return weight, None
        return weight, bias.to(stored_bias.dtype).to(stored_bias.device)

    def write(self, target: Attached) -> None:
        """Writes the readers into the model itself, or into a copy of it."""
        for point in {*self.refits, *self.narrowed}:
            target.reader(point).write(*self.as_reader(point, *self.kept_rows(point)))
