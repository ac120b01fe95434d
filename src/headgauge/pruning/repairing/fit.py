"""Fits one reader by least squares, so that the units that stay write what is now missing."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.observing.heads import real_positions
from headgauge.engine.running.held_runs import HeldRuns
from headgauge.engine.running.passes import Passes
from headgauge.models.attached.points import Point
from headgauge.models.hooking.projection import Affine
from headgauge.pruning.choosing.statistics import Weighting
from headgauge.pruning.draft import Draft
from headgauge.pruning.moments import Moments
from headgauge.pruning.units import units_at


def fit_reader(
    draft: Draft, point: Point, passes: Passes, runs: HeldRuns, weighting: Weighting
) -> Iterator[Affine]:
    """Yields two new readers for `point`, each a ridge regression towards the original rows.

    Both try to write what the reader writes in the intact model, although some of its units are
    gone and earlier removals have changed the others. The first also tries to cancel the error
    that the residual stream has gathered before this point, and to add what any blocks that were
    removed right after it would have added. The second does neither.
    """
    units = units_at(draft.model, point)
    of_units = Moments(units.dtype)
    with_targets = Moments(units.dtype)
    with draft.model.evaluating():
        for kept, targets, weights in passes.map(_Regression(draft, point, runs, weighting).rows):
            of_units.add(kept, kept, weights)
            with_targets.add(kept, targets, weights)

    rows, bias = draft.kept_rows(point)
    centred = bias is not None  # A bias can take over the means.
    # The targets come from other units, so they get the shrinkage that lies between any two.
    changes = with_targets.covariance(centred=centred) * (1 - weighting.shrinkage)
    if len(rows):
        covariance = of_units.shrunk_covariance(units.width, weighting.shrinkage, centred=centred)
        changes = torch.linalg.solve(covariance, changes)
    mean_kept, mean_targets = with_targets.means()
    shifts = mean_targets - mean_kept @ changes
    lost_change, error_change = changes.chunk(2, dim=1)
    lost_shift, error_shift = shifts.chunk(2)

    def reader(change: Tensor, shift: Tensor) -> Affine:
        new_bias = None if bias is None else bias.to(shift.device) + shift
        return draft.as_reader(point, rows.to(change.device) + change, new_bias)

    yield reader(lost_change + error_change, lost_shift + error_shift)
    yield reader(lost_change, lost_shift)


class _Regression:
    """Turns batches into the rows of the regression at one point, one for each real position."""

    def __init__(self, draft: Draft, point: Point, runs: HeldRuns, weighting: Weighting) -> None:
        self._units = units_at(draft.model, point)
        self._variant = draft.variant
        self._kept = draft.kept_coordinates(point)
        self._weight = self._units.reader.read()[0].float()
        self._skipped = _ends_of_blocks_removed_after(draft, point)
        self._runs = runs
        self._weighting = weighting

    def rows(
        self, batch: Batch
    ) -> tuple[Float[Tensor, "n kept"], Float[Tensor, "n two_d_model"], Float[Tensor, " n"]]:
        """Returns the units that stay, the two targets side by side, and each position's weight."""
        units = self._units
        points = [units.stream, units.point, units.written]
        with self._runs.on(batch, "intact") as run:
            intact = run.read([*points, *self._skipped])
        with self._runs.on(batch, "draft") as run:
            pruned = run.read(points, self._variant)

        real = real_positions(units.site, batch.inputs, pruned[units.point])
        kept = pruned[units.point][real].flatten(1)[:, self._kept].float()
        missing = intact[units.point][real].flatten(1).float()
        missing.index_add_(1, self._kept.to(kept.device), kept, alpha=-1)
        lost = missing @ self._weight.T
        stream_error = torch.zeros_like(lost)
        weights = (
            self._weighting.by_position(real.shape[1]).to(kept.device).expand(real.shape)[real]
        )
        # The stream is of no use where the block reshapes it before the units.
        if units.stream in pruned and pruned[units.stream].shape == (*real.shape, 1, lost.shape[1]):
            stream_error = (intact[units.stream] - pruned[units.stream]).to(lost)[real][:, 0]
            if self._skipped:
                start, end = (intact[point].to(lost)[real][:, 0] for point in self._skipped)
                stream_error += end - start
            afterwards = (
                (run[units.stream].to(lost) + run[units.written].to(lost))[real][:, 0]
                for run in (intact, pruned)
            )
            weights = weights / squared_sizes(*afterwards)
        return kept, torch.cat([lost, stream_error], dim=1), weights


def squared_sizes(
    stream: Float[Tensor, "n d_model"], other: Float[Tensor, "n d_model"]
) -> Float[Tensor, " n"]:
    """Returns what the squared difference of two residual streams is measured against.

    Later layers read the stream through a norm, so an error matters by its share. Some models make
    it many times as large at a few positions, and a cut moves those. Unless the larger of the two
    streams is taken, they would drown all others.
    """
    return torch.maximum(stream.square().sum(1), other.square().sum(1)).clamp_min(1e-20)


def _ends_of_blocks_removed_after(draft: Draft, point: Point) -> list[Point]:
    """Returns the stream before and after the blocks that are gone right after that of `point`."""
    own = draft.model.block_number(point)
    last = draft.last_block_stood_for(own)
    return [Point(own, "block_out"), Point(last, "block_out")] if last > own else []
