"""A mode of ablation says what stands in for a head: zero, its mean, or its value elsewhere."""

import typing
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.engine.observing.heads import (
    HeadMeans,
    head_means,
    head_points,
    real_positions,
    watch_each_use,
)
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.run import Run
from headgauge.engine.running.runner import Runner
from headgauge.engine.variants.edits import Donor, Edit, head_units, zeroing
from headgauge.engine.variants.variant import Variant
from headgauge.errors import check_choice
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations
from headgauge.options import Mode

Group = tuple[Head, ...]  # Heads replaced together. The empty group is the intact model.


def check_mode(mode: str, model: Attached | None = None) -> None:
    check_choice("mode", mode, typing.get_args(Mode))
    if model and mode != "zero":
        model.require("tap")


@dataclass(frozen=True, eq=False)
class Replacement:
    """Turns a group of heads into the variant of the model in which they are ablated."""

    model: Attached
    mode: str = "zero"
    means: HeadMeans = field(default_factory=dict)

    @staticmethod
    def fitted(
        runner: Runner, mode: str, passes: Passes, means: HeadMeans | None = None
    ) -> "Replacement":
        """Returns the replacement for `mode`. Unless given, the means are taken over `passes`."""
        model = runner.model
        if mode != "mean":
            return Replacement(model, mode)
        means = means or head_means(runner, passes)
        placed = {point: mean.to(model.dtype).to(model.device) for point, mean in means.items()}
        return Replacement(model, mode, placed)

    def on(self, run: Run) -> Callable[[Group], Variant]:
        """Returns the function that ablates a group in the batch of `run`."""
        if self.mode == "zero":
            return lambda group: Variant(zeroing(self.model, group))
        donors = _donors(run.on_counterfactuals()) if self.mode == "resample" else {}

        def edits_of(point: Point, units: tuple[int, ...]) -> list[Edit]:
            if self.mode == "mean":
                return [
                    Edit(use, units, _of_units(mean, units))
                    for use, mean in self.means.items()
                    if use.layer == point.layer
                ]
            return [
                Edit(use, units, Donor(_of_units(z.values, units), z.last))
                for use, z in donors.items()
                if use.layer == point.layer
            ]

        def ablated(group: Group) -> Variant:
            places = head_units(self.model, group).items()
            return Variant([edit for point, units in places for edit in edits_of(point, units)])

        return ablated


def _of_units(values: Float[Tensor, "... head d_head"], units: tuple[int, ...]) -> Tensor:
    """Picks heads by slices, since copying an index to the device would wait for it."""
    return torch.cat([values[..., unit, None, :] for unit in units], dim=-2)


def _donors(run: Run) -> dict[Point, Donor]:
    """Returns the heads' output in every layer, for each use of the layer."""
    donors: dict[Point, Donor] = {}

    def keep(point: Point, z: Activations) -> None:
        real = real_positions(run.model.sites[point.layer], run.batch.inputs, z)
        donors[point] = Donor(z.clone(), real.sum(1, keepdim=True) - 1)

    watch_each_use(run, head_points(run.model), keep)
    return donors
