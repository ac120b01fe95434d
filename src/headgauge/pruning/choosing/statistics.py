"""Gathers what choosing and repairing need to know of each point, in a backward pass over the data.

That is the covariance of the units, the second moment of the gradient at their reader's output, and
how far errors add up over positions. The gradients come from the model's own predictions, so no
labels are needed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import real_positions
from headgauge.engine.running.gradients import Gradients
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.models.attached.points import Point
from headgauge.pruning.moments import Moments, place_of_sums
from headgauge.pruning.units import Units
from headgauge.tasks import Targets, Task

_SHRINKAGE_PER_CROWDING = 0.1
_LEAST_SHRINKAGE, _MOST_SHRINKAGE = 0.01, 0.5
_SOFTENING = 2.0  # A sure classifier's gradients vanish, though large changes still sway it.


@dataclass(frozen=True, eq=False)
class Weighting:
    """Says how a fit at one point should weigh positions, and how far it can trust the data."""

    by_index: Float[Tensor, " seq"]  # How large the gradient is at each position; 1 is average.
    shrinkage: float  # The share that is taken off the covariance between different units.

    def by_position(self, length: int) -> Float[Tensor, " length"]:
        return torch.cat([self.by_index, torch.ones(length)])[:length]


class Statistics:
    """Adds up the moments of the units at one point, and those of the gradient after their reader.

    A position counts by the size of its gradient, so those that the output depends on, such as a
    class token, are not drowned by the rest.
    """

    def __init__(self, units: Units) -> None:
        self.of_units = Moments(units.dtype)
        self.of_gradients = Moments()
        self._sizes = torch.zeros(0)  # The summed sizes of the gradient at each position.
        self._counts = torch.zeros(0)  # How many examples reach each position.
        self._squared_sizes = 0.0
        # The squared effects of the units, summed over positions before and after squaring.
        self._effects_together = self._effects_apart = 0.0

    @staticmethod
    def n_bytes(units: Units) -> int:
        """Returns the memory that the sums for `units` take."""
        return units.dtype.itemsize * units.reader.n_in**2 + 8 * units.reader.n_out**2

    def add(
        self,
        values: Float[Tensor, "batch seq coordinate"],
        gradient: Float[Tensor, "batch seq d_model"],
        effects: Float[Tensor, "batch seq unit"],
        real: Bool[Tensor, "batch seq"],
    ) -> None:
        """Adds a batch. `effects` are the first-order changes from zeroing a unit there."""
        effects = effects.where(real[..., None], 0)
        self._effects_together += float(effects.sum(1).square().sum())
        self._effects_apart += float(effects.square().sum())
        sizes = gradient.float().norm(dim=2) * real
        self._sizes = _padded_sum(self._sizes, sizes.sum(0).cpu())
        self._counts = _padded_sum(self._counts, real.sum(0).cpu())
        self._squared_sizes += float(sizes.cpu().double().square().sum())
        counted = sizes > 0
        values, gradient, weights = values[counted], gradient[counted], sizes[counted]
        self.of_gradients.add(gradient, gradient, torch.ones_like(weights))
        if self.of_units.dtype == torch.float64:
            place = place_of_sums(weights.device)
            values, weights = values.to(place), weights.to(place).double()
        self.of_units.add(values, values, weights)

    def coherence(self) -> float:
        """Returns by what factor the loss exceeds that of errors at independent positions.

        It is near one in most layers. But just before an output is pooled, a unit may write the
        same at every position, and all of that adds up. Effects that cancel earn no discount, since
        they are those of zeroing, and the errors that a repair leaves need not cancel too.
        """
        if self._effects_together > self._effects_apart > 0:
            return self._effects_together / self._effects_apart
        return 1.0

    def weighting(self) -> Weighting:
        """Returns the weighting, whose shrinkage grows with the coordinates per position.

        Where few positions count, least squares would seem to make up for anything.
        """
        total_size = float(self._sizes.sum())
        n_effective = total_size**2 / max(self._squared_sizes, 1e-300)
        crowding = len(self.of_units.x) / max(n_effective, 1)
        shrinkage = min(max(_SHRINKAGE_PER_CROWDING * crowding, _LEAST_SHRINKAGE), _MOST_SHRINKAGE)
        if not total_size > 0:
            return Weighting(torch.ones(0), shrinkage)
        relative_sizes = self._sizes / self._counts.clamp_min(1) * self._counts.sum() / total_size
        return Weighting(relative_sizes.where(self._counts > 3, 1), shrinkage)


def gather_statistics(
    engine: Engine,
    ids: Sequence[int],
    all_units: Sequence[Units],
    *,
    seed: int,
    advance: Callable[[float], None],
) -> dict[Point, Statistics]:
    """Returns the statistics of each of `all_units` on the examples `ids`."""
    statistics = {units.point: Statistics(units) for units in all_units}
    points = [point for units in all_units for point in (units.point, units.written)]
    for batch, gradients in backward_passes(engine, ids, points, seed):
        for units in all_units:
            uses = zip(gradients.at.pop(units.point), gradients.at.pop(units.written), strict=True)
            for at_units, at_output in uses:
                statistics[units.point].add(
                    values=at_units.activation.flatten(2),
                    gradient=at_output.gradient[:, :, 0],
                    effects=at_units.effect_of(0),
                    real=real_positions(units.site, batch.inputs, at_units.activation),
                )
        advance(len(batch))
    return statistics


def backward_passes(
    engine: Engine, ids: Sequence[int], points: Sequence[Point], seed: int
) -> Iterator[tuple[Batch, Gradients]]:
    """Yields each batch with the gradients at `points`, along each example's random direction."""

    def backward_pass(batch: Batch) -> tuple[Batch, Gradients]:
        run = engine.runner.on(batch)
        rows_per_example = batch.scored.reshape(len(batch), -1).sum(1).tolist()

        def along_random_direction(output: Output) -> Tensor:
            rows = output.dense(ALL_ROWS)
            directions = [
                random_direction(
                    example_rows, engine.data.spec.task, np.random.default_rng([seed, i])
                )
                for i, example_rows in zip(
                    batch.ids, rows.detach().split(rows_per_example), strict=True
                )
            ]
            return torch.dot(rows.flatten(), torch.cat(directions).flatten())

        return batch, run.gradients(along_random_direction, points=points)

    # A backward pass needs more memory than a forward pass, so its batches are smaller.
    return engine.passes_over(ids, engine.budget // 2).map(backward_pass)


def random_direction(rows: Tensor, task: Task, random: np.random.Generator) -> Tensor:
    """Returns a direction in one example's output, to take the gradient along.

    Its second moment is the curvature of the distance from that output. The second axis of `rows`
    holds the tokens or classes, or for a span the positions.
    """
    if task.targets is Targets.TOKENS:
        return _loss_gradient_of_a_sample(rows, random)
    signs = torch.from_numpy(np.sign(random.random(rows.shape, dtype=np.float32) - 0.5)).to(rows)
    if task.targets is Targets.YES_OR_NO:
        chances = (rows / _SOFTENING).sigmoid()
        return signs * (chances * (1 - chances)).sqrt()
    if task.targets in (Targets.CLASS, Targets.TAGS, Targets.SPAN):
        chances = (rows / _SOFTENING).softmax(1)
        noise = signs * chances.sqrt()
        return noise - chances * noise.sum(1, keepdim=True)
    return signs


def _loss_gradient_of_a_sample(
    logits: Float[Tensor, "row vocabulary"], random: np.random.Generator
) -> Float[Tensor, "row vocabulary"]:
    """Returns the gradient of the loss on tokens that are sampled from `logits` themselves."""
    n_rows, n_tokens = logits.shape
    # Gumbel noise picks the same tokens despite rounding, which a running sum does not. Each row
    # takes another window of one long draw, since drawing is slow.
    gumbel = torch.from_numpy(random.gumbel(size=n_rows + n_tokens)).to(logits)
    sampled = (logits + gumbel.unfold(0, n_tokens, 1)[:n_rows]).argmax(1, keepdim=True)
    chances = logits.softmax(1)
    return chances.scatter_add_(1, sampled, -torch.ones_like(sampled).to(chances))


def _padded_sum(first: Tensor, second: Tensor) -> Tensor:
    length = max(len(first), len(second))
    return torch.add(*(functional.pad(t, (0, length - len(t))) for t in (first, second)))
