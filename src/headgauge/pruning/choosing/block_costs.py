"""Says what it would cost to skip each whole block, on the scale of the costs of units."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.data.sampling import take
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import real_positions
from headgauge.engine.running.runner import Runner
from headgauge.models.attached.points import Point
from headgauge.pruning.blocks import WholeBlock
from headgauge.pruning.choosing.statistics import backward_passes
from headgauge.pruning.draft import Draft
from headgauge.pruning.units import Removal
from headgauge.tolerances import relative_error, step_tolerance

_MOST_POSITIONS = 8192  # One number for each block needs less data than a covariance does.


def block_costs(
    engine: Engine, ids: Sequence[int], blocks: Sequence[WholeBlock], all_units: Removal, seed: int
) -> dict[Point, float]:
    """Returns the cost of each block, or zero if it costs no more than `all_units` in it do.

    The cost is the squared first-order effect of skipping the block, summed over the examples
    `ids`. That is the same second-order estimate of the loss as `costs.py` makes for units.
    """
    idle = _idle_without(Draft(engine.model, all_units), [block.point for block in blocks])
    effects = {block.point: _Effects() for block in blocks if block.point not in idle}
    share = min(_MOST_POSITIONS / sum(engine.data.lengths[i] for i in ids), 1)
    sample = list(take(ids, max(round(share * len(ids)), 1), seed)) if effects else []
    points = [point for block in effects for point in (block, _output_of(block))]
    for batch, gradients in backward_passes(engine, sample, points, seed):
        for block, of_block in effects.items():
            (entering,), (leaving,) = gradients.at[block], gradients.at[_output_of(block)]
            site = engine.model.blocks[block.layer].site
            real = real_positions(site, batch.inputs, leaving.activation)[..., None]
            added = (leaving.activation.float() - entering.activation.float())[:, :, 0]
            of_block.add(added.where(real, 0), leaving.gradient[:, :, 0].float().where(real, 0))

    costs = dict.fromkeys(idle, 0.0)
    for block, of_block in effects.items():
        reader = engine.model.blocks[block.layer].site.out
        has_bias = reader is not None and reader.read()[1] is not None
        costs[block] = of_block.squares(centred=has_bias) * len(ids) / len(sample)
    return costs


def _output_of(block: Point) -> Point:
    return Point(block.layer, "block_out")


def _idle_without(emptied: Draft, blocks: Sequence[Point]) -> set[Point]:
    """Returns the blocks that only add a constant in this draft, which a bias can take over.

    A block that ends in a norm is never among them.
    """
    model = emptied.model
    with model.evaluating():
        run = Runner(model).on_inputs(model.example)
        stream = run.read([*blocks, *map(_output_of, blocks)], emptied.variant)
    idle = set()
    for block in blocks:
        entering, leaving = stream[block], stream[_output_of(block)]
        constant = (leaving - entering)[:1, :1]
        if relative_error(entering + constant, leaving) <= step_tolerance(model.dtype):
            idle.add(block)
    return idle


class _Effects:
    """Holds, for each example, the first-order effect of all that one block adds to the stream."""

    def __init__(self) -> None:
        self._effects: list[Tensor] = []
        self._gradients: list[Tensor] = []  # Summed over positions, to give a constant's effect.
        self._weighted_sum = torch.zeros(())
        self._total_weight = 0.0

    def add(
        self,
        added: Float[Tensor, "batch seq d_model"],
        gradient: Float[Tensor, "batch seq d_model"],
    ) -> None:
        weights = gradient.norm(dim=2, keepdim=True)
        self._effects.append((added * gradient).sum((1, 2)).cpu())
        self._gradients.append(gradient.sum(1).cpu())
        self._weighted_sum = self._weighted_sum + (weights * added).sum((0, 1)).cpu()
        self._total_weight += float(weights.sum())

    def squares(self, *, centred: bool) -> float:
        """Returns the sum of the squared effects; if `centred`, without that of the mean."""
        effects = torch.cat(self._effects)
        if centred and self._total_weight:
            effects -= torch.cat(self._gradients) @ self._weighted_sum / self._total_weight
        return float(effects.double().square().sum())
