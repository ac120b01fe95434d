"""Adds up metrics over the scored positions of each example of a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import NO_TOKEN, Batch
from headgauge.engine.scoring.outputs import Output
from headgauge.results.ablation import MetricInfo

_ROWS_AT_ONCE = 128  # Of an output, whose rows may each be as long as a vocabulary.


@dataclass(frozen=True)
class Metric:
    """Scores each row of an output. A row is a scored position, or a whole example."""

    info: MetricInfo
    values: Callable[[Output, Output, "Scorer"], Float[Tensor, " row"]]  # Given the intact one too.
    is_distance: bool = False  # It compares with the intact output, where it is zero and flat.
    needs_whole_output: bool = False
    all_or_nothing: bool = False  # An example scores one if all its positions do.


class Scorer:
    """Holds one batch's targets and masks on the device, so that scoring waits for nothing."""

    def __init__(self, batch: Batch, metrics: Sequence[Metric], device: torch.device) -> None:
        self.batch = batch
        self.metrics = metrics
        self.exact = torch.float32 if device.type == "mps" else torch.float64
        where = batch.scored.nonzero(as_tuple=True)
        # For each scored row, its example and, if positions are scored, its position.
        self.where = tuple(index.to(device) for index in where)
        masks = torch.stack(list(batch.masks.values()))
        self.in_mask = masks[:, batch.scored].to(device)  # As (mask, row).
        self._n_rows = masks.reshape(len(masks), len(batch), -1).sum(2).to(device, self.exact)
        by_example = all(metric.all_or_nothing for metric in metrics)
        # What the sums must be divided by to give means, as (mask, example).
        self.counts = self._n_rows.clamp_max(1) if by_example else self._n_rows

        def of_scored_rows(values: Tensor | None) -> Tensor:
            return torch.empty(0) if values is None else values[where].to(device)

        self.targets = of_scored_rows(batch.targets)
        # All that is right in each row, and all that is wrong, along a last axis.
        self.answers = _with_others(self.targets, batch.other_answers, where[0])
        distractors = of_scored_rows(batch.distractors)
        self.distractors = _with_others(distractors, batch.other_distractors, where[0])
        real = batch.inputs.get("attention_mask")
        self._padding = None if real is None else (real == 0)[where[0], ..., None].to(device)
        self._placed: dict[tuple[torch.device, int | None], Batch] = {}

    def select(self, tensor: Tensor) -> Tensor:
        """Returns the scored rows. In a row that spans all positions, padding is ruled out."""
        rows = tensor.to(self.counts.device)[self.where]
        if rows.ndim == 3 and self._padding is not None:
            return rows.masked_fill(self._padding, -torch.inf)
        return rows

    def placed(self, device: torch.device, example: int | None = None) -> Batch:
        """Returns the batch, or one example without padding, as a user's function gets it."""
        if (device, example) not in self._placed:
            batch = self.batch if example is None else self.batch.row(example)
            self._placed[device, example] = batch.to(device)
        return self._placed[device, example]

    def sums(self, output: Output, intact: Output) -> Float[Tensor, "metric mask example"]:
        return torch.stack([self._sums_of(metric, output, intact) for metric in self.metrics])

    def _sums_of(
        self, metric: Metric, output: Output, intact: Output
    ) -> Float[Tensor, "mask example"]:
        values = metric.values(output, intact, self).to(self.counts).where(self.in_mask, 0)
        sums = torch.zeros_like(self.counts).index_add_(1, self.where[0], values)
        if metric.all_or_nothing:
            return (sums / self._n_rows.clamp_min(1)).floor() * self.counts
        return sums

    def side_by_side(self, output: Output, intact: Output) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the same few rows of both outputs at a time, in full precision."""
        for rows in self.slices():
            yield output.dense(rows).to(self.exact), intact.dense(rows).to(self.exact)

    def slices(self) -> list[slice]:
        starts = range(0, max(len(self.where[0]), 1), _ROWS_AT_ONCE)
        return [slice(start, start + _ROWS_AT_ONCE) for start in starts]


def _with_others(first: Tensor, others: Tensor | None, example_of_row: Tensor) -> Tensor:
    """Joins each example's `others` to the `first` token of its last row, and pads the rest."""
    if others is None:
        return first[..., None]
    is_last = example_of_row.diff(append=torch.tensor([-1])) != 0
    others = others[example_of_row].where(is_last[:, None], NO_TOKEN)
    return torch.cat([first[:, None], others.to(first.device)], dim=1)
