"""Chooses the metrics that suit a task and its data, or wraps a function of the user's as one."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from headgauge import tasks
from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.scoring.metrics import FORMS, METRICS, SQUARED_CHANGE
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.scorer import Metric, Scorer
from headgauge.errors import HeadgaugeError, check_choice
from headgauge.models.hooking.patching import map_tensors
from headgauge.results.ablation import MetricInfo
from headgauge.spelling import option
from headgauge.tasks import Targets, Task

# From the model's output and the batch to a value for each position, each example, or the batch.
MetricFunction: TypeAlias = Callable[[Tensor, Batch], Tensor | float]
_NEED_DISTRACTORS = ("logit_diff", "prob_diff")


def scored_task(data: Dataset) -> Task:
    """Returns the model's task, unless that is a guess and the labels show it to be wrong."""
    spec = data.spec
    claims_logits = spec.task.targets is Targets.YES_OR_NO
    if data.get(0).targets is None or not (claims_logits or spec.may_be_logit):
        return spec.task
    targets = (data.get(i).targets for i in range(data.size))
    labels = torch.cat([labels for labels in targets if labels is not None])
    fitting = (labels >= 0) & (labels <= 1) if claims_logits else (labels == 0) | (labels == 1)
    if spec.task_is_declared and not fitting.all():
        raise HeadgaugeError(
            f"{option('task', spec.task.name)} needs labels from 0 to 1, and {data.source} has "
            f"{labels[~fitting][0]:g}; for other numbers, use {option('task', 'regress')}."
        )
    if not spec.task_is_declared:
        return tasks.BINARY if fitting.all() else tasks.REGRESS
    if claims_logits and not fitting.all():
        raise HeadgaugeError(
            f"With {option('task', spec.task.name)} the labels must lie between 0 and 1, and "
            f"{data.source} has {float(labels[~fitting][0]):g}."
        )
    return spec.task


def choose_metrics(
    wanted: str | MetricFunction | None, data: Dataset, *, higher_is_better: bool = False
) -> tuple[Metric, ...]:
    """Returns the metric to report, and where there are labels of classes, the accuracy too."""
    if callable(wanted):
        return (_users_metric(wanted, data.spec.task, higher_is_better),)
    task = scored_task(data)
    possible = _possible_metrics(task, data)
    name = (wanted or possible[0]).replace("-", "_")
    check_choice("metric", name, METRICS)
    if name not in possible:
        raise HeadgaugeError(
            f"The metric {name} does not suit this model and data; use {' or '.join(possible)}."
        )
    names = [name]
    if "accuracy" in possible and name in ("loss", "kl") and not task.predicts_tokens:
        names.append("accuracy")
    has_labels = data.get(0).targets is not None
    return tuple(
        replace(
            _built_in(name, task, has_labels=has_labels),
            all_or_nothing=name == "accuracy" and data.answers,
        )
        for name in names
    )


def distance_metric(task: Task) -> Metric:
    """Returns the task's usual distance from the intact model's output, which reads no labels."""
    return _built_in(task.unlabelled_metrics[0], task, has_labels=False)


def _built_in(name: str, task: Task, *, has_labels: bool) -> Metric:
    if name == "squared_error" and not has_labels:
        return SQUARED_CHANGE
    return replace(
        METRICS[name], values=FORMS.get(task.targets, {}).get(name, METRICS[name].values)
    )


def _possible_metrics(task: Task, data: Dataset) -> list[str]:
    """Returns the names of the metrics that suit a task and its data, the default first."""
    example = data.get(0)
    labelled = task.labelled_metrics if example.targets is not None else ()
    if example.distractors is None:
        labelled = tuple(name for name in labelled if name not in _NEED_DISTRACTORS)
    return [*labelled, *task.unlabelled_metrics]


def _users_metric(function: MetricFunction, task: Task, higher_is_better: bool) -> Metric:
    def on_one_example(output: Output, scorer: Scorer, i: int) -> Tensor:
        example = scorer.placed(output.device, i)
        spans_input = task.targets is Targets.SPAN
        like = example.inputs["input_ids"] if spans_input else next(iter(example.masks.values()))
        unpadded = (slice(i, i + 1), *map(slice, like.shape[1:]))

        def cut(tensor: Tensor) -> Tensor:
            return tensor[unpadded] if tensor.shape[:1] == (len(scorer.batch),) else tensor

        return torch.as_tensor(function(map_tensors(cut, output.whole), example)).reshape(())

    def values(output: Output, intact: Output, scorer: Scorer) -> Tensor:
        batch = scorer.batch
        result = torch.as_tensor(function(output.whole, scorer.placed(output.device)))
        # A mean over the batch, or over padding, would depend on the batching.
        is_padded = any(key.endswith("attention_mask") for key in batch.inputs)
        if result.ndim == 0 or (is_padded and result.shape == (len(batch),)):
            result = torch.stack([on_one_example(output, scorer, i) for i in range(len(batch))])
        if result.shape == batch.scored.shape:
            return scorer.select(result)
        if result.shape != (len(batch),):
            raise HeadgaugeError(
                f"The metric returned the shape {list(result.shape)}; it must return one number, "
                f"one for each example, or one for each position ({list(batch.scored.shape)})."
            )
        # Spread over the example's positions, so that it counts as often as they do.
        return result.to(scorer.counts)[scorer.where[0]]

    name = getattr(function, "__name__", type(function).__name__)
    info = MetricInfo(name=name, unit="", higher_is_better=higher_is_better)
    return Metric(info, values, needs_whole_output=True)
