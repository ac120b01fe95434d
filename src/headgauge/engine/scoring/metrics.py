"""Metrics, and their sums for each example and mask."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from headgauge import tasks
from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.scoring.outputs import Output
from headgauge.errors import HeadgaugeError, check_choice
from headgauge.models.hooking.patching import map_tensors
from headgauge.results.ablation import MetricInfo
from headgauge.results.pruning import DISTANCES
from headgauge.tasks import Targets, Task

_ROWS_AT_ONCE = 128
# From the model's output and the batch to a value for each position, each example, or the batch.
MetricFunction: TypeAlias = Callable[[Tensor, Batch], Tensor | float]


@dataclass(frozen=True)
class Metric:
    info: MetricInfo
    values: Callable[[Output, Output, "Scorer"], Float[Tensor, " row"]]  # Given the intact one too.
    needs_whole_output: bool = False
    all_or_nothing: bool = False  # An example scores one if all its positions do.


class Scorer:
    """One batch, ready on the device, so that scoring an output waits for nothing."""

    def __init__(self, batch: Batch, metrics: Sequence[Metric], device: torch.device) -> None:
        self.batch, self.metrics = batch, metrics
        masks = torch.stack(list(batch.masks.values()))
        self.scored = batch.scored
        where = self.scored.nonzero(as_tuple=True)
        self.where = tuple(index.to(device) for index in where)
        self.exact = torch.float32 if device.type == "mps" else torch.float64
        self.weights = masks[:, self.scored].to(device)
        self._sizes = masks.reshape(len(masks), len(batch), -1).sum(2).to(device, self.exact)
        by_example = all(metric.all_or_nothing for metric in metrics)
        self.counts = self._sizes.clamp_max(1) if by_example else self._sizes
        self.targets, self.distractors = (
            torch.empty(0) if given is None else given[where].to(device)
            for given in (batch.targets, batch.distractors)
        )
        real = batch.inputs.get("attention_mask")
        self._padding = None if real is None else (real == 0)[where[0], ..., None].to(device)
        self._shown: dict[tuple[torch.device, int | None], Batch] = {}

    def select(self, tensor: Tensor) -> Tensor:
        """The scored rows. Where a row spans an example's positions, its padding is ruled out."""
        rows = tensor.to(self.weights.device)[self.where]
        if rows.ndim == 3 and self._padding is not None:
            return rows.masked_fill(self._padding, -torch.inf)
        return rows

    def shown(self, device: torch.device, row: int | None = None) -> Batch:
        """The batch, or one example without padding, as a user's function gets it."""
        if (device, row) not in self._shown:
            self._shown[device, row] = (self.batch if row is None else self.batch.row(row)).to(
                device
            )
        return self._shown[device, row]

    def sums(self, output: Output, intact: Output) -> Float[Tensor, "metric mask example"]:
        def total(metric: Metric) -> Tensor:
            values = metric.values(output, intact, self).to(self.counts).where(self.weights, 0)
            totals = torch.zeros_like(self.counts).index_add_(1, self.where[0], values)
            if metric.all_or_nothing:
                return (totals / self._sizes.clamp_min(1)).floor() * self.counts
            return totals

        return torch.stack([*map(total, self.metrics)])

    def side_by_side(self, output: Output, intact: Output) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in self.slices():
            yield output.dense(rows).to(self.exact), intact.dense(rows).to(self.exact)

    def slices(self) -> list[slice]:
        starts = range(0, max(len(self.where[0]), 1), _ROWS_AT_ONCE)
        return [slice(start, start + _ROWS_AT_ONCE) for start in starts]


def _loss(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return output.log_partition() - output.pick(scorer.targets.to(output.rows.device))


def _logit_difference(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    answers, rivals = (ids.to(output.rows.device) for ids in (scorer.targets, scorer.distractors))
    return output.pick(answers) - output.pick(rivals)


def _accuracy(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    best = [output.dense(rows).max(1) for rows in scorer.slices()]
    right = torch.cat([b.indices for b in best]).to(scorer.targets.device) == scorer.targets
    return right.float().where(torch.cat([b.values for b in best]).isfinite().to(right), torch.nan)


def _kl(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    def divergence(after: Tensor, before: Tensor) -> Tensor:
        log_p = before.log_softmax(1)
        return (log_p.exp() * (log_p - after.log_softmax(1))).where(before > -torch.inf, 0).sum(1)

    return torch.cat([divergence(*pair) for pair in scorer.side_by_side(output, intact)])


def _cosine(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    pairs = scorer.side_by_side(output, intact)
    return torch.cat([1 - functional.cosine_similarity(a, b, eps=1e-30) for a, b in pairs])


def _squared_error(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    if scorer.batch.targets is None:
        return torch.cat([(a - b).square().mean(1) for a, b in scorer.side_by_side(output, intact)])
    return (output.dense(slice(None)) - scorer.targets).square().mean(1)


def _output_change(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    def change(after: Tensor, before: Tensor) -> Tensor:
        kept = before > torch.finfo(output.rows.dtype).min  # The rest the model has ruled out.
        size = before.where(kept, 0).square().sum(1).clamp_min(1e-30)
        return (after - before).where(kept, 0).square().sum(1) / size

    return torch.cat([change(*pair) for pair in scorer.side_by_side(output, intact)])


def _span_loss(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return -output.dense(slice(None)).log_softmax(1).gather(1, scorer.targets[:, None]).mean((1, 2))


def _span_accuracy(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return _accuracy(output, intact, scorer).prod(1)


def _span_kl(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return _kl(output, intact, scorer).mean(1)


def _binary_loss(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    logits = output.dense(slice(None))
    labels = scorer.targets.to(logits)
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)


def _binary_accuracy(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    logits = output.dense(slice(None))
    right = (logits > 0) == (scorer.targets > 0.5)
    return right.float().where(logits.isfinite(), torch.nan).mean(1)


def _binary_kl(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    def divergence(after: Tensor, before: Tensor) -> Tensor:
        gap = functional.logsigmoid(-before) - functional.logsigmoid(-after)
        return (gap + before.sigmoid() * (before - after)).mean(1)

    return torch.cat([divergence(*pair) for pair in scorer.side_by_side(output, intact)])


def _metric(name: str, unit: str, values: Any, *, higher_is_better: bool = False) -> Metric:
    return Metric(MetricInfo(name=name, unit=unit, higher_is_better=higher_is_better), values)


METRICS = {
    metric.info.name: metric
    for metric in (
        _metric("loss", "nats", _loss),
        _metric("kl", "nats", _kl),
        _metric("accuracy", "fraction", _accuracy, higher_is_better=True),
        _metric("logit_diff", "logits", _logit_difference, higher_is_better=True),
        _metric("cosine", "cosine distance", _cosine),
        _metric("squared_error", "squared units", _squared_error),
        _metric("output_change", "relative squared error", _output_change),
    )
}
# Where the logits of a row are not one distribution over classes.
_FORMS = {
    Targets.SPAN: {"loss": _span_loss, "accuracy": _span_accuracy, "kl": _span_kl},
    Targets.YES_OR_NO: {"loss": _binary_loss, "accuracy": _binary_accuracy, "kl": _binary_kl},
}


def scored_task(data: Dataset) -> Task:
    """The model's task, unless the labels show that its outputs are meant otherwise."""
    spec = data.spec
    if data.get(0).targets is None or not (
        spec.task.targets is Targets.YES_OR_NO or spec.may_be_logit
    ):
        return spec.task
    given = (data.get(i).targets for i in range(data.size))
    labels = torch.cat([targets for targets in given if targets is not None])
    if spec.task.targets is Targets.YES_OR_NO:
        return tasks.BINARY if ((labels >= 0) & (labels <= 1)).all() else tasks.REGRESS
    return tasks.BINARY if ((labels == 0) | (labels == 1)).all() else tasks.REGRESS


def _possible(task: Task, data: Dataset) -> list[str]:
    """The metrics that suit a model and its data, the default first."""
    example = data.get(0)
    labelled = task.labelled_metrics if example.targets is not None else ()
    if example.distractors is None:
        labelled = tuple(name for name in labelled if name != "logit_diff")
    return [*labelled, *task.unlabelled_metrics]


def is_distance(metric: Metric, data: Dataset) -> bool:
    """Whether it compares with the intact model's output, where it is then zero and flat."""
    unlabelled = metric.info.name == "squared_error" and data.get(0).targets is None
    return not metric.needs_whole_output and (metric.info.name in DISTANCES or unlabelled)


def choose_metrics(
    wanted: str | MetricFunction | None, data: Dataset, *, higher_is_better: bool = False
) -> tuple[Metric, ...]:
    """The metric to report, and where there are labels of classes, the accuracy beside it."""
    if callable(wanted):
        return (_custom(wanted, data.spec.task, higher_is_better),)
    task = scored_task(data)
    possible = _possible(task, data)
    name = (wanted or possible[0]).replace("-", "_")
    check_choice("metric", name, METRICS)
    if name not in possible:
        raise HeadgaugeError(
            f"The metric {name} does not suit this model and data; use {' or '.join(possible)}."
        )

    def for_task(name: str) -> Metric:
        values = _FORMS.get(task.targets, {}).get(name, METRICS[name].values)
        whole = name == "accuracy" and data.answers
        return replace(METRICS[name], values=values, all_or_nothing=whole)

    beside = (
        "accuracy" in possible and name in ("loss", "kl") and not data.spec.task.predicts_tokens
    )
    return (for_task(name), for_task("accuracy")) if beside else (for_task(name),)


def _custom(function: MetricFunction, task: Task, higher_is_better: bool) -> Metric:
    def alone(output: Output, scorer: Scorer, i: int) -> Tensor:
        row = scorer.shown(output.device, i)
        like = (
            row.inputs["input_ids"]
            if task.targets is Targets.SPAN
            else next(iter(row.masks.values()))
        )
        cut = (slice(i, i + 1), *map(slice, like.shape[1:]))
        own = map_tensors(
            lambda t: t[cut] if t.shape[:1] == (len(scorer.batch),) else t, output.whole
        )
        return torch.as_tensor(function(own, row)).reshape(())

    def values(output: Output, intact: Output, scorer: Scorer) -> Tensor:
        batch = scorer.batch
        result = torch.as_tensor(function(output.whole, scorer.shown(output.device)))
        # A mean over the batch, or over padding, would depend on the batching.
        padded = any(key.endswith("attention_mask") for key in batch.inputs)
        if result.ndim == 0 or (padded and result.shape == (len(batch),)):
            result = torch.stack([alone(output, scorer, i) for i in range(len(batch))])
        if result.shape == scorer.scored.shape:
            return scorer.select(result)
        if result.shape != (len(batch),):
            raise HeadgaugeError(
                f"The metric returned the shape {list(result.shape)}; it must return one number, "
                f"one for each example, or one for each position ({list(scorer.scored.shape)})."
            )
        # Spread over the example's positions, so that it counts as often as they do.
        return result.to(scorer.counts)[scorer.where[0]]

    name = getattr(function, "__name__", type(function).__name__)
    info = MetricInfo(name=name, unit="", higher_is_better=higher_is_better)
    return Metric(info, values, needs_whole_output=True)
