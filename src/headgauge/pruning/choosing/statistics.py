"""What choosing and repairing need to know about a layer, accumulated over batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import real_positions
from headgauge.engine.running.gradients import Gradient, gradients
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.scoring.metrics import scored_task
from headgauge.models.attached.model import Point
from headgauge.pruning.choosing.coherence import Coherence
from headgauge.pruning.draft import Draft
from headgauge.pruning.moments import Moments
from headgauge.pruning.units import Units
from headgauge.tasks import Targets, Task

_SHRINKAGE_PER_CROWDING = 0.1
_SOFTENING = 2.0  # A sure classifier's gradients vanish, though large changes still sway it.


@dataclass(frozen=True, eq=False)
class Weighting:
    """What a repair needs to know of a point: which positions count, and what to trust."""

    by_index: Float[Tensor, " seq"]  # The mean size of the gradient at each position, over all's.
    shrinkage: float  # How little the covariance between its units can be trusted.

    def by_position(self, length: int) -> Float[Tensor, " length"]:
        return torch.cat([self.by_index, torch.ones(length)])[:length]


@dataclass(eq=False)
class Sensitivity:
    """`folds` are moments of the units on parts of the examples, and `gradients` those of the
    gradient at their reader's output.

    Positions count by the size of their gradient, so those that the output depends on (such as
    a class token) are not drowned by the rest.
    """

    folds: tuple[Moments, ...]
    gradients: Moments = field(default_factory=Moments)
    position_sums: Tensor = field(default_factory=lambda: torch.zeros(2, 0))
    squares: float = 0.0  # Of the positions' weights.

    @staticmethod
    def of(point: Point) -> "Sensitivity":
        """In float32, a gauge could push a head's weak directions under the rounding. Neurons have
        no such gauge, and are too many for float64 or for a second fold."""
        neurons = point.kind == "mlp"
        return Sensitivity((Moments(torch.float32),) if neurons else (Moments(), Moments()))

    def weighting(self, shrinkage: float | None = None) -> Weighting:
        """By default, the shrinkage grows with the units for each position that counts."""
        sums, counts = self.position_sums
        typical = sums.sum() / counts.sum().clamp_min(1)
        means = (sums / counts.clamp_min(1)).where(counts > 3, typical)
        if shrinkage is None:
            n_effective = float(sums.sum()) ** 2 / max(self.squares, 1e-300)
            crowding = len(self.folds[0].x) / max(n_effective, 1)
            shrinkage = min(max(_SHRINKAGE_PER_CROWDING * crowding, 0.01), 0.5)
        return Weighting(means / typical if typical > 0 else torch.ones(0), shrinkage)

    def add(
        self,
        units: Float[Tensor, "batch seq coordinate"],
        gradient: Float[Tensor, "batch seq d_model"],
        real: Bool[Tensor, "batch seq"],
        turn: Int[Tensor, " batch"],
    ) -> None:
        """`turn` deals the examples out among the folds."""
        sizes = gradient.float().norm(dim=2) * real
        self.gradients.add(gradient[real], gradient[real], torch.ones_like(sizes[real]))
        self.squares += float(sizes.cpu().double().square().sum())
        new = torch.stack([sizes.sum(0), real.sum(0)]).cpu()
        length = max(new.shape[1], self.position_sums.shape[1])
        padded = (
            torch.nn.functional.pad(t, (0, length - t.shape[1])) for t in (new, self.position_sums)
        )
        self.position_sums = torch.add(*padded)
        for number, fold in enumerate(self.folds):
            own = real & (turn.to(real.device) % len(self.folds) == number)[:, None]
            x, weights = units[own], sizes[own]
            if fold.dtype == torch.float64:  # Not every device has it.
                x, weights = x.cpu(), weights.cpu().double()
            fold.add(x, x, weights)

    def fade(self, factor: float) -> None:
        for moments in (*self.folds, self.gradients):
            moments.fade(factor)


def accumulate(
    draft: Draft,
    data: Dataset,
    ids: Sequence[int],
    statistics: Mapping[Point, Sensitivity],
    *,
    seed: Sequence[int],
    advance: Callable[[float], None],
    coherence: Coherence | None = None,
) -> None:
    """Add one forward and backward pass over `ids` to `statistics`. It needs no labels."""
    model, task = draft.model, scored_task(data)
    units = {point: Units.at(model, point) for point in statistics}
    points = [*units, *(own.written for own in units.values())]

    def observe(batch: Batch) -> tuple[Batch, dict[Point, Gradient]]:
        def along_direction(output: Tensor) -> Tensor:
            direction = _random_direction(output.detach(), batch, task, seed)
            return torch.dot(output.flatten(), direction.flatten())

        with draft.refitted():
            return batch, gradients(model, batch.inputs, points, along_direction, draft.edits)

    for batch, at in Passes(data, data.plan(position_budget(model) // 2, ids)).map(observe):
        effects, turn = {}, torch.tensor([ids.index(example) for example in batch.ids])
        for point, own in units.items():
            z, gradient = at.pop(point).activation, at.pop(own.written).gradient[:, :, 0]
            real = real_positions(own.site, batch.inputs, z)
            statistics[point].add(z.flatten(2), gradient, real, turn)
            if coherence:  # Through the original W_O, so that removed heads keep their effect.
                at_heads = (gradient @ own.reader.read()[0]).view(z.shape)
                effects[point.layer] = Gradient(z, at_heads).times_activation().sum(1)
        if coherence:
            coherence.add(effects)
        advance(len(batch))


def _random_direction(output: Tensor, batch: Batch, task: Task, seed: Sequence[int]) -> Tensor:
    """A vector whose second moment is the curvature of the distance from this output."""
    direction = torch.zeros_like(output)
    for row, example in enumerate(batch.ids):
        random = np.random.default_rng([*seed, example])
        scored = torch.stack([mask[row] for mask in batch.masks.values()]).any(0).to(output.device)
        values = output[row][scored].float()
        if task.predicts_tokens:  # The gradient of the loss on a sampled token.
            chances = values.softmax(-1)
            # Gumbel noise picks the same tokens despite rounding, which a running sum does not.
            gumbel = torch.from_numpy(random.gumbel(size=sum(values.shape))).to(values)
            shifted = gumbel.unfold(0, values.shape[1], 1)[: len(values)]
            picks = (values + shifted).argmax(1, keepdim=True)
            noise = chances.scatter_add_(1, picks, -torch.ones_like(picks).to(chances))
        else:
            real = batch.inputs.get("attention_mask") if task.targets is Targets.SPAN else None
            length = values.shape[1] if real is None else int(real[row].sum())
            noise = torch.zeros_like(values)
            noise[:, :length] = _curved_signs(values[:, :length], task, random)
        direction[row][scored] = noise.to(output)
    return direction


def _curved_signs(values: Tensor, task: Task, random: np.random.Generator) -> Tensor:
    """The second axis of `values` holds the classes, or for a span the positions."""
    noise = torch.from_numpy(random.choice([-1.0, 1.0], values.shape)).to(values)
    if task.targets is Targets.YES_OR_NO:
        chances = (values / _SOFTENING).sigmoid()
        return noise * (chances * (1 - chances)).sqrt()
    if task.targets not in (Targets.CLASS, Targets.TAGS, Targets.SPAN):
        return noise
    chances = (values / _SOFTENING).softmax(1)
    noise = noise * chances.sqrt()
    return noise - chances * noise.sum(1, keepdim=True)
