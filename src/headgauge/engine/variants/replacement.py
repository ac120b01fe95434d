"""The modes of ablation: what stands in for a head, as edits."""

import typing
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.observing.heads import head_means, real_positions, watch_heads
from headgauge.engine.running.passes import Passes
from headgauge.engine.variants.edits import Donor, Edit, head_units, zeroing
from headgauge.errors import check_choice
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.tap import Activations
from headgauge.options import Mode

Group = tuple[Head, ...]  # Heads replaced together. The empty group is the intact model.


def check_mode(mode: str, model: Attached | None = None) -> None:
    check_choice("mode", mode, typing.get_args(Mode))
    if model and mode != "zero":
        model.require("tap")


@dataclass(frozen=True, eq=False)
class Replacement:
    model: Attached
    mode: str = "zero"
    means: dict[int, Float[Tensor, "head d_head"]] = field(default_factory=dict)

    @staticmethod
    def fitted(model: Attached, mode: str, passes: Passes) -> "Replacement":
        means = head_means(model, passes) if mode == "mean" else {}
        placed = {layer: mean.to(model.dtype).to(model.device) for layer, mean in means.items()}
        return Replacement(model, mode, placed)

    def on(self, batch: Batch) -> Callable[[Group], list[Edit]]:
        """The edits that ablate a group in this batch. Resampling runs its counterfactuals."""
        if self.mode == "zero":
            return lambda group: zeroing(self.model, group)
        donors = self._donors(batch) if self.mode == "resample" else {}

        def source(layer: int, unit: int) -> Tensor | Donor:
            if self.mode == "mean":
                return self.means[layer][unit]
            return Donor(donors[layer].values[:, :, unit, None], donors[layer].last)

        return lambda group: [
            Edit(point, (unit,), source(point.layer, unit))
            for point, units in head_units(self.model, group).items()
            for unit in units
        ]

    def _donors(self, batch: Batch) -> dict[int, Donor]:
        donors, inputs = {}, batch.counterfactual
        assert inputs is not None

        def keep(layer: int, z: Activations) -> None:
            real = real_positions(self.model.sites[layer], inputs, z)
            donors[layer] = Donor(z.clone(), real.sum(1, keepdim=True) - 1)

        watch_heads(self.model, inputs, keep)
        return donors
