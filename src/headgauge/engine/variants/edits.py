"""The one kind of intervention. Ablation, probes, pruning drafts and users' edits are all edits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headgauge.heads import Head
from headgauge.models.attached.model import Attached, Point
from headgauge.models.hooking.tap import Activations

# A constant; values that broadcast to the units' activations; or a function of those.
Source: TypeAlias = float | Tensor | Callable[[Activations], Activations]


@dataclass(frozen=True, eq=False)
class Donor:
    """A source that gives the activations on other inputs. A shorter row repeats its last."""

    values: Activations
    last: Int[Tensor, "batch 1"]

    def __call__(self, own: Activations) -> Activations:
        rows, positions = (torch.arange(n, device=own.device) for n in own.shape[:2])
        return self.values[rows[:, None], positions.minimum(self.last)]


@dataclass(frozen=True, eq=False)
class Edit:
    """At `point`, `units` take their values from `source`, at `positions` or at all of them.

    Units count those that are present: heads, key-value heads for "k" and "v", or neurons.
    """

    point: Point
    units: tuple[int, ...]
    source: Source = 0.0
    positions: Bool[Tensor, "#batch #seq"] | None = None

    @property
    def is_pointwise(self) -> bool:
        """Whether what it writes at one position is sure not to depend on the others."""
        return not callable(self.source) or isinstance(self.source, Donor)

    @property
    def is_uniform(self) -> bool:
        """Whether it is also sure to treat all examples alike."""
        by_row = isinstance(self.source, Tensor) and self.source.ndim == 4 and len(self.source) > 1
        everywhere = self.positions is None or len(self.positions) == 1
        return everywhere and not by_row and not callable(self.source)

    def __call__(self, activations: Activations) -> Activations:
        first = self.units[0]  # A slice needs no index, whose copy would wait for the device.
        units = slice(first, first + 1) if len(self.units) == 1 else list(self.units)
        source = self.source
        new = source(activations[:, :, units].clone()) if callable(source) else source
        new = new.to(activations) if isinstance(new, Tensor) else new
        if self.positions is not None:
            chosen = self.positions.to(activations.device)[..., None, None]
            new = torch.where(chosen, new, activations[:, :, units])
        edited = activations.clone()
        edited[:, :, units] = new
        return edited


def head_units(model: Attached, heads: Sequence[Head]) -> dict[Point, tuple[int, ...]]:
    """Heads as the units at the output of each of their layers."""
    units: dict[Point, tuple[int, ...]] = {}
    for layer, number in heads:
        point = Point(layer)
        units[point] = (*units.get(point, ()), model.sites[layer].heads.index(number))
    return units


def zeroing(model: Attached, heads: Sequence[Head]) -> list[Edit]:
    return [Edit(point, units) for point, units in head_units(model, heads).items()]


@contextmanager
def applied(
    model: Attached, edits: Sequence[Edit], n_rows: int | None = None
) -> Iterator[list[Edit]]:
    """Hold `edits` in force, in their order. Yields those that no forward pass has met yet."""
    unmet = list(edits)

    def making(edit: Edit) -> Callable[[Activations], Activations]:
        def make(activations: Activations) -> Activations:
            if edit in unmet:
                unmet.remove(edit)
            return edit(activations)

        return make

    with ExitStack() as stack:
        for edit in edits:
            stack.enter_context(model.tap(edit.point).showing(making(edit), n_rows))
        yield unmet
