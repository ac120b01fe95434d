"""A variant is a model with some changes in force. The model's own tensors are never touched."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from headgauge.engine.variants.edits import Edit
from headgauge.engine.variants.rewiring import Rewiring
from headgauge.models.attached.model import Attached, Moment
from headgauge.models.attached.points import Point
from headgauge.models.hooking.patching import forward_as
from headgauge.models.hooking.projection import Affine
from headgauge.models.hooking.tap import Activations, Observer
from headgauge.models.hooking.tracing import Call


@dataclass(frozen=True, eq=False)
class Variant:
    """Describes the changes, which a runner puts in force for one forward pass at a time."""

    edits: Sequence[Edit] = ()  # Those at one point are made in this order.
    # A weight and bias in place of those of the linear layer that reads each point.
    weights: Mapping[Point, Affine] = field(default_factory=dict)
    edges: Rewiring | None = None
    skipped_blocks: Sequence[int] = ()  # They hand on the residual stream as they receive it.

    @property
    def is_intact(self) -> bool:
        return not (self.edits or self.weights or self.edges or self.skipped_blocks)

    @property
    def is_pointwise(self) -> bool:
        """Says whether the changes are sure to make no position depend on another."""
        return not self.edges and all(edit.is_pointwise for edit in self.edits)

    @property
    def points(self) -> list[Point]:
        """Returns the points at which the changes begin."""
        points = [*(edit.point for edit in self.edits), *self.weights]
        points += [Point(block, "block_in") for block in self.skipped_blocks]
        return [*points, self.edges.first_point] if self.edges else points

    def before(self, moment: Moment, model: Attached) -> "Variant":
        """Returns the edits, weights and skipped blocks that act before `moment`."""
        skipped = [Point(block, "block_in") for block in self.skipped_blocks]
        return Variant(
            edits=[edit for edit in self.edits if model.moment(edit.point) < moment],
            weights={p: affine for p, affine in self.weights.items() if model.moment(p) < moment},
            skipped_blocks=[p.layer for p in skipped if model.moment(p) < moment],
        )

    def is_same(self, other: "Variant") -> bool:
        """Says whether the two are sure to have the same edits, weights and skipped blocks."""
        if set(self.skipped_blocks) != set(other.skipped_blocks):
            return False
        if len(self.edits) != len(other.edits) or self.weights.keys() != other.weights.keys():
            return False
        same_weights = all(affine is other.weights[p] for p, affine in self.weights.items())
        return same_weights and all(map(Edit.is_same, self.edits, other.edits))

    @contextmanager
    def applied(self, model: Attached, n_rows: int | None = None) -> Iterator[set[Edit]]:
        """Holds the changes in force, and yields the set of the edits that have been made."""
        made: set[Edit] = set()

        def making(edit: Edit) -> Observer:
            def make(activations: Activations) -> Activations:
                made.add(edit)
                return edit(activations)

            return make

        with ExitStack() as stack:
            for point, affine in self.weights.items():
                stack.enter_context(model.reader(point).substituted(*affine))
            for block in self.skipped_blocks:
                stack.enter_context(_skipped(model.blocks[block].module))
            for edit in self.edits:
                stack.enter_context(model.tap(edit.point).showing(making(edit), n_rows))
            if self.edges:
                stack.enter_context(self.edges.applied(model, n_rows))
            yield made


def _skipped(block: nn.Module) -> AbstractContextManager[None]:
    """Makes a block return its input. It still runs, since it may return more than the stream."""
    original = block.forward

    def hand_on(*args: Any, **kwargs: Any) -> Any:
        stream = Call(args, kwargs).first.clone()  # The block may change it in place.
        output = original(*args, **kwargs)
        return stream if isinstance(output, Tensor) else (stream, *output[1:])

    return forward_as(block, hand_on)


INTACT = Variant()
