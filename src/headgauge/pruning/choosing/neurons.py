"""The least-squares cost of neurons: that of heads, for thousands of units of width one."""

import torch

from headgauge.models.attached.model import Point
from headgauge.pruning.choosing.statistics import Sensitivity
from headgauge.pruning.draft import Draft
from headgauge.pruning.moments import shrink
from headgauge.pruning.units import neurons_at_once

_FLOAT32_NOISE = 1e-5
_MOST_UPDATES = 128  # Of the inverse, each of which reads all of it.


def neuron_steps(
    draft: Draft, point: Point, statistics: Sensitivity, depth: float, *, repair: bool
) -> list[tuple[float, tuple[int, ...]]]:
    """The cheapest neurons, a few at a time, until the share `depth` is gone.

    A neuron's cost is `w G wᵀ / (C⁻¹)ⱼⱼ`, with `w` its row of the reader. Each step hands the
    removed rows on to the others, and takes the removed neurons out of `C⁻¹`.
    """
    rows, bias = draft.output(point)
    count, tile = len(rows), neurons_at_once(len(rows))
    # In these coordinates, G is the identity.
    second = statistics.gradients.xy
    # Its products were rounded to float32, which can make a singular G look indefinite.
    jitter = torch.diag(1e-6 * (len(second) * second.diagonal() + second.diagonal().mean()) + 1e-30)
    rows = rows.cpu().float() @ torch.linalg.cholesky(second + jitter).float()
    share = statistics.weighting().shrinkage if repair else 1.0
    inverse = statistics.folds[0].covariance(centred=repair and bias is not None)
    floor = _FLOAT32_NOISE * statistics.folds[0].means()[0].square()  # What centring may be off by.
    inverse.diagonal().clamp_(min=0).add_(floor)
    del statistics
    scales = inverse.diagonal().clamp_min(1e-20).sqrt()  # Neurons differ in size by many orders.
    rows *= scales[:, None]
    shrink(inverse.div_(scales).div_(scales[:, None]), 1, share, _FLOAT32_NOISE)
    inverse.diagonal().clamp_(min=1)
    inverse = torch.linalg.cholesky(inverse)
    inverse = torch.cholesky_inverse(inverse)

    steps, gone = [], torch.zeros(count, dtype=torch.bool)
    at_once = tile * -(-count // (tile * _MOST_UPDATES))
    while (left := count - int(gone.sum())) > max(tile, (1 - depth) * count):
        singles = (rows.square().sum(1) / inverse.diagonal()).masked_fill(gone, torch.inf)
        at = singles.topk(min(left % tile or at_once, left - tile), largest=False).indices
        # Row by row, this factor gives what each neuron costs once those before it are gone.
        root = torch.linalg.cholesky(inverse[at][:, at])
        handed, lost = (
            torch.linalg.solve_triangular(root, matrix[at], upper=False)
            for matrix in (inverse, rows)
        )
        rows.addmm_(handed.T, lost, alpha=-1)
        inverse.addmm_(handed.T, handed, alpha=-1)
        gone[at] = True
        pieces = zip(lost.square().sum(1).split(tile), at.split(tile), strict=True)
        steps += [(float(costs.sum()), tuple(units.tolist())) for costs, units in pieces]
    return steps
