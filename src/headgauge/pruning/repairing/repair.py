"""Refitting the readers of heads and neurons by least squares, one point after another.

Each fit aims at the intact model's residual stream, so it also corrects the damage that came
from earlier layers. It is kept only where the model's held-out output gets closer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import real_positions
from headgauge.engine.running.passes import Passes
from headgauge.engine.scheduling.journal import Journal, digest
from headgauge.models.attached.model import Point
from headgauge.models.hooking.projection import Affine
from headgauge.progress import track
from headgauge.pruning.choosing.statistics import Weighting
from headgauge.pruning.draft import Draft, Removal
from headgauge.pruning.moments import Moments, shrink
from headgauge.pruning.repairing.judge import Judge
from headgauge.pruning.repairing.replay import Tapes
from headgauge.pruning.units import Units

_SHARES = (1.0, 0.0)  # Of the stream's error that a fit takes on, in the order tried.
_LEAST_SHRINKAGE = 0.1  # Between heads.
_FLOAT32_NOISE = 1e-6


def repair(
    draft: Draft,
    pending: Removal,
    data: Dataset,
    weightings: Mapping[Point, Weighting],
    judge: Judge,
    journal: Journal,
) -> tuple[Draft, list[Point]]:
    """The repaired draft, and the points that hold more than a mask.

    The units in `pending` go only when their turn comes. Damage that nothing has mended yet would
    drown out the judgement of the fits before it.
    """
    model, final = draft.model, draft.without(pending).gone
    first = min((model.moment(point) for point in final if final[point]), default=None)
    points = sorted((p for p in weightings if first and model.moment(p) >= first), key=model.moment)
    tapes, passes, name = Tapes(model), Passes.over(model, data), digest(sorted(final.items()))
    repaired: list[Point] = []
    best: float | None = None
    judge.restart()

    def decide(draft: Draft, point: Point, best: float | None) -> tuple[Affine | None, float]:
        fits = _Fit(draft, point, passes, tapes, weightings[point]).candidates()
        best = judge.distance(draft, point) if best is None else best
        mended = point in draft.refits
        for candidate in fits:
            if (distance := judge.distance(candidate, point)) < best:
                draft, best = candidate, distance
                if point not in pending:  # Nearly any fit beats a mask, so there both are tried.
                    break
        if mended and (distance := judge.distance(draft.masked(point), point)) <= best:
            return None, distance
        return draft.refits.get(point), best

    with track("Repair", len(points)) as advance:
        for point in points:
            if pending.get(point):
                draft, best = draft.without({point: pending[point]}), None
            step = partial(decide, draft, point, best)
            refit, best = journal.stored(f"repair {name} {point}", step)
            draft = draft.masked(point)
            if refit is not None:
                draft = replace(draft, refits={**draft.refits, point: refit})
                repaired.append(point)
            advance(1)
    return replace(draft, gone=final), repaired


class _Fit:
    """Moments of the kept units with themselves, what the reader lost, and the stream's error."""

    def __init__(
        self, draft: Draft, point: Point, passes: Passes, tapes: Tapes, weighting: Weighting
    ) -> None:
        model, self.draft, self.point = draft.model, draft, point
        columns, units = draft.columns(point), Units.at(model, point)
        self.width, neurons = units.width, point.kind == "mlp"
        self.shrinkage = max(weighting.shrinkage, 0 if neurons else _LEAST_SHRINKAGE)
        self.moments = Moments(torch.float32 if neurons else torch.float64)
        weight = units.reader.read()[0]

        def observe(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
            with model.evaluating():
                intact_z, intact_x = tapes.look(("intact", batch.ids), batch, point)
            with draft.running():
                z, x = tapes.look(("draft", batch.ids), batch, point)
            real, kept = real_positions(units.site, batch.inputs, z), z[..., columns].float()
            change = intact_z.float().index_add(2, columns.to(z.device), kept, alpha=-1)
            lost = change[real] @ weight.T.float()
            error = torch.zeros_like(lost)
            if x is not None and intact_x is not None and x.numel() == real.numel() * len(weight):
                error = (intact_x - x).to(lost).view(*real.shape, -1)[real]
            weights = weighting.by_position(real.shape[1]).to(z.device).expand(real.shape)[real]
            return kept[real], torch.cat([kept[real], lost, error], dim=1), weights

        for observed in passes.map(observe):
            self.moments.add(*observed)

    def candidates(self, shares: tuple[float, ...] = _SHARES) -> Iterator[Draft]:
        """Ridge regression towards the original rows, for each share of the stream's error."""
        rows, bias = self.draft.masked(self.point).output(self.point)
        rows, centred = rows.cpu().to(self.moments.dtype), bias is not None
        size, d_model = rows.shape
        mean, mean_lost, mean_error = self.moments.means()[1].split([size, d_model, d_model])
        lost, error = self._solved(size, centred).split(d_model, dim=1)
        for share in shares:
            change = lost + share * error
            shift = mean_lost + share * mean_error - mean @ change
            shifted = None if bias is None else bias.cpu() + shift
            yield self.draft.with_output(self.point, rows + change, shifted)

    def _solved(self, size: int, centred: bool) -> Float[Tensor, "kept two_d_model"]:
        own, wanted = (
            self.moments.covariance(centred=centred, columns=columns)
            for columns in (slice(size), slice(size, None))
        )
        means, self.moments.xy = self.moments.means()[0], None
        if not size:
            return wanted
        if own.dtype == torch.float32:  # Centring may have rounded a variance to below zero.
            own.diagonal().clamp_(min=0).add_(10 * _FLOAT32_NOISE * means.square())
        shrink(own, self.width, self.shrinkage, _FLOAT32_NOISE)
        return torch.linalg.solve(own, wanted.mul_(1 - self.shrinkage))
