"""A variant is a model with some changes in force. The model's own tensors are never touched."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from headgauge.engine.variants.edges import EdgePatch
from headgauge.engine.variants.edits import Edit
from headgauge.models.attached.model import Attached, Moment
from headgauge.models.attached.points import Point
from headgauge.models.hooking.projection import Affine
from headgauge.models.hooking.tap import Activations, Observer


@dataclass(frozen=True, eq=False)
class Variant:
    """Describes the changes, which a runner puts in force for one forward pass at a time."""

    edits: Sequence[Edit] = ()  # Those at one point are made in this order.
    # A weight and bias in place of those of the linear layer that reads each point.
    weights: Mapping[Point, Affine] = field(default_factory=dict)
    edges: EdgePatch | None = None

    @property
    def is_intact(self) -> bool:
        return not (self.edits or self.weights or self.edges)

    @property
    def is_pointwise(self) -> bool:
        """Says whether the changes are sure to make no position depend on another."""
        return not self.edges and all(edit.is_pointwise for edit in self.edits)

    @property
    def points(self) -> list[Point]:
        """Returns the points at which the changes begin."""
        points = [*(edit.point for edit in self.edits), *self.weights]
        return [*points, self.edges.first_point] if self.edges else points

    def before(self, moment: Moment, model: Attached) -> "Variant":
        """Returns the edits and weights that act before `moment`."""
        return Variant(
            edits=[edit for edit in self.edits if model.moment(edit.point) < moment],
            weights={p: affine for p, affine in self.weights.items() if model.moment(p) < moment},
        )

    def is_same(self, other: "Variant") -> bool:
        """Says whether the two are sure to have the same edits and weights."""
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
            for edit in self.edits:
                stack.enter_context(model.tap(edit.point).showing(making(edit), n_rows))
            if self.edges:
                stack.enter_context(self.edges.applied(model, n_rows))
            yield made


INTACT = Variant()
