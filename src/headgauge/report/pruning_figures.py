"""Names and formats the figures of a pruning run, for its findings, tables, chart and card."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from headgauge.heads import Layer, parse_head
from headgauge.report.words import metric_name
from headgauge.results.pruning import (
    DISTANCES,
    ONNX_INT8,
    ModelFigures,
    Pruning,
    Runtime,
)
from headgauge.tasks import Task

# The name and the number format of each figure that a task can have.
_TASK_FIGURES = {
    "perplexity": ("perplexity", ",.2f"),
    "accuracy": ("accuracy", ".1%"),
    "exact_match": ("exact match", ".1%"),
    "answer_preferred": ("answers preferred", ".1%"),
    "token_f1": ("token F1", ".1%"),
    "entity_f1": ("entity F1", ".1%"),
    "auc": ("AUC", ".3f"),
    "mrr": ("MRR", ".3f"),
    "spearman": ("Spearman correlation", ".3f"),
    "neighbours_kept": ("nearest neighbours kept", ".1%"),
    "agreement": ("agreement with the intact model", ".1%"),
    "rank_agreement": ("rank correlation with the intact model", ".3f"),
}
# What a metric is called when it measures the distance from the intact model.
_DISTANCE_NAMES = {
    "kl": "KL distance",
    "cosine": "cosine distance",
    "squared_error": "squared distance",
    "output_change": "relative squared distance",
}


class BeforeAndAfter(NamedTuple):
    """Holds the name of a figure, and its value before and after pruning as text."""

    name: str
    before: str
    after: str
    change: str = ""  # With its 95% interval, if that is known.


class UnitCount(NamedTuple):
    """Counts the heads, or the neurons, that a block keeps and that it had."""

    n_kept: int
    n_before: int


class BlockCounts(NamedTuple):
    """Counts what one block keeps. A count is None if the block has no such units."""

    name: str
    heads: UnitCount | None
    neurons: UnitCount | None


def distance_name(metric: str) -> str:
    return _DISTANCE_NAMES.get(metric, "distance")


def evaluation_metric_name(pruning: Pruning, task: Task) -> str:
    """Returns the name of the metric on the evaluation data."""
    if pruning.is_distance:
        return distance_name(pruning.metric)
    return metric_name(pruning.metric, task)


def curve_metric_name(pruning: Pruning, task: Task) -> str:
    """Returns the name of the metric on the calibration data.

    It can differ from that on the evaluation data, since either data set may lack labels.
    """
    metric = pruning.curve_metric or pruning.metric
    if metric == "squared_error":
        # Without labels it is taken against the intact model, and so the curve starts at zero.
        is_distance = bool(pruning.curve) and pruning.curve[0].loss == 0
    elif metric == pruning.metric:
        return evaluation_metric_name(pruning, task)
    else:
        is_distance = metric in DISTANCES
    return _DISTANCE_NAMES[metric] if is_distance else metric_name(metric, task)


def task_figures(pruning: Pruning, task: Task) -> list[BeforeAndAfter]:
    """Returns the figures by which this task is usually judged, with the main one first."""
    after = _task_values(pruning, pruning.after, task)
    figures = []
    for key, value_before in _task_values(pruning, pruning.before, task).items():
        text_after = figure_text(key, after[key]) if key in after else "n/a"
        low, high = (
            (e or {}).get(key) for e in (pruning.task_change_low, pruning.task_change_high)
        )
        change = ""
        if low is not None and high is not None and math.isfinite(low):
            middle, *ends = (_change_text(key, x) for x in (after[key] - value_before, low, high))
            change = f"{middle}{_unit_of_change(key)} ({' to '.join(ends)})"
        name = figure_name(key, task)
        figures.append(BeforeAndAfter(name, figure_text(key, value_before), text_after, change))
    return figures


def figure_name(key: str, task: Task) -> str:
    if key == "accuracy" and task.scores_positions:
        return "token accuracy"
    return _TASK_FIGURES.get(key, (key,))[0]


def figure_text(key: str, value: float) -> str:
    return format(value, _number_format(key)) if math.isfinite(value) else "n/a"


def drop_text(key: str, drop: float, *, with_unit: bool = True) -> str:
    """Writes by how much a figure is worse: in points, or for perplexity as a share."""
    if not math.isfinite(drop):
        return "n/a"
    if key == "perplexity":
        return f"{drop:z.1%}"
    return _change_text(key, drop).removeprefix("+") + _unit_of_change(key) * with_unit


def _number_format(key: str) -> str:
    return _TASK_FIGURES.get(key, (key, ".4g"))[1]


def _change_text(key: str, change: float) -> str:
    number_format = _number_format(key)
    if number_format.endswith("%"):
        return f"{100 * change:+z.1f}"
    return format(change, f"+z{number_format}")


def _unit_of_change(key: str) -> str:
    return " points" if _number_format(key).endswith("%") else ""


def figures_for_runtimes(pruning: Pruning) -> list[str]:
    """Returns the keys by which runtimes are compared: the main one, and an embedder's own."""
    keys = list(pruning.before.task or ())
    return [key for key in keys if key in (keys[0], "neighbours_kept")]


def served_int8(pruning: Pruning) -> Runtime | None:
    """Returns the figures of the pruned model's 8-bit file, if one was written and measured."""
    rows = (row for row in pruning.runtimes if row.pruned and row.runtime == ONNX_INT8)
    return next(rows, None)


def _task_values(pruning: Pruning, model: ModelFigures, task: Task) -> dict[str, float]:
    if model.task is not None:
        return model.task
    # Older files store only the loss and the accuracy.
    if pruning.measured and pruning.metric == "loss" and task.predicts_tokens:
        return {"perplexity": math.exp(min(model.loss, 50))}
    return {} if model.accuracy is None else {"accuracy": model.accuracy}


def block_counts(pruning: Pruning, layers: Sequence[Layer]) -> list[BlockCounts]:
    """Counts what each block keeps of the heads in `layers`, and of its neurons.

    A block's second attention layer, as a decoder has, gets an entry of its own.
    """
    n_removed_by_layer = Counter(parse_head(layers, name).layer for name in pruning.removed)
    heads = {}
    for position, layer in enumerate(layers):
        n_heads = len(layer.present)
        heads[layer.name] = UnitCount(n_heads - n_removed_by_layer[position], n_heads)

    neurons = {}
    for name, n_neurons, n_removed in zip(
        pruning.blocks or (),
        pruning.block_neurons or (),
        pruning.removed_neurons or (),
        strict=False,
    ):
        neurons[name] = UnitCount(n_neurons - n_removed, n_neurons) if n_neurons else None

    names = dict.fromkeys([*neurons, *heads])
    return [BlockCounts(name, heads.get(name), neurons.get(name)) for name in names]
