"""Compares a model before and after pruning, on data that chose nothing."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import halved_to_fit
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.metrics import METRICS
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.models.attached.model import Attached
from headgauge.progress import progress_bar
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.figures.task_figures import ScoredRows, TaskFigures
from headgauge.results.pruning import ModelFigures, OwnText

# The calibration is narrow if the loss rises this many times as much on the model's own text, by
# this many nats more, and beyond noise.
_NARROW_RATIO, _NARROW_NATS = 2.0, 0.1


def n_parameters(model: Attached) -> int:
    return sum(parameter.numel() for parameter in model.module.parameters())


def kv_cache_size(model: Attached) -> int:
    """Counts the numbers cached for one token. An emptied layer still caches one head of zeros."""
    task = model.spec.task
    growing = ("dec",) if task.has_decoder else ("", "text") if task.causal else ()
    widths = (
        max(len(site.kv_heads), 1)
        * (site.d_head + site.rows.get("k", site.rows["v"]).owned.shape[1])
        for site in model.sites
        if site.architecture.stack in growing
    )
    return sum(widths)


def sizes(model: Attached) -> ModelFigures:
    """Returns the figures that are known without data."""
    return ModelFigures(
        loss=math.nan,
        latency_seconds=math.nan,
        parameters=n_parameters(model),
        heads=sum(len(site.heads) for site in model.sites),
        kv_cache_bytes_per_token=kv_cache_size(model) * model.dtype.itemsize,
    )


@dataclass(frozen=True, eq=False)
class Change:
    """Holds the figures of the intact and of the pruned model."""

    before: ModelFigures
    after: ModelFigures
    margin: float = math.nan  # Half the width of the 95% interval of the change in the metric.

    @property
    def interval(self) -> tuple[float, float]:
        change = self.after.loss - self.before.loss
        return change - self.margin, change + self.margin


def before_and_after(
    before: Attached, after: Attached, data: Dataset, metrics: Sequence[Metric]
) -> Change:
    """Measures the metrics and the task's own figures, in one pass of each model.

    The pruned model gets plain forward passes, as its users will give it.
    """
    engine = Engine(before, data, metrics)
    plain_after = Runner(after, metrics)
    task_figures = TaskFigures.of(data)

    def compare(batch: Batch) -> tuple[np.ndarray, ScoredRows | None]:
        run = engine.runner.on(batch)
        pruned_output = plain_after.on(batch).intact
        sums = reduce_examples(run.score(pruned_output), run.sums(), run.scorer.counts)
        rows = task_figures.rows(run.scorer, run.intact, pruned_output) if task_figures else None
        advance(len(batch))
        return sums.cpu().double().numpy(), rows

    with before.evaluating(), after.evaluating(), progress_bar("Evaluation", data.size) as advance:
        sums, rows = zip(*engine.passes.map(compare), strict=True)
    totals = Totals(np.sum(sums, axis=0))[:, 0]
    tasks = task_figures.before_and_after(rows) if task_figures else ({}, {})

    def figures(model: Attached, values: np.ndarray, task: dict[str, float]) -> ModelFigures:
        accuracy = float(values[1]) if len(values) > 1 else None
        return replace(sizes(model), loss=float(values[0]), accuracy=accuracy, task=task)

    spread = totals.with_a_flip_each_way() if metrics[0].info.name == "accuracy" else totals
    return Change(
        figures(before, totals.baseline, tasks[0]),
        figures(after, totals.baseline + totals.change, tasks[1]),
        float(spread.margin[0]),
    )


def on_own_text(
    before: Attached, after: Attached, samples: Dataset, evaluated: Change, metric: Metric
) -> OwnText:
    """Compares the models on sampled text, and says whether the calibration was too narrow.

    `evaluated` holds their figures on the evaluation data, where `metric` was measured.
    """

    def perplexity(figures: ModelFigures) -> float:
        return (figures.task or {}).get("perplexity", math.nan)

    sampled = before_and_after(before, after, samples, [METRICS["loss"]])
    low, high = sampled.interval
    rise = sampled.after.loss - sampled.before.loss
    evaluated_rise = math.log(perplexity(evaluated.after) / perplexity(evaluated.before))
    has_interval = metric.info == METRICS["loss"].info
    beyond_noise = low > (evaluated.interval[1] if has_interval else evaluated_rise)
    far_more = rise > max(_NARROW_RATIO * evaluated_rise, evaluated_rise + _NARROW_NATS)
    return OwnText(
        description=samples.info.description,
        perplexity_before=perplexity(sampled.before),
        perplexity_after=perplexity(sampled.after),
        loss_increase_low=low,
        loss_increase_high=high,
        narrow=beyond_noise and far_more,
    )


def timed(
    before: Attached, after: Attached, stopwatch: Stopwatch, change: Change
) -> tuple[Change, Float[np.ndarray, "3"]]:
    """Returns `change` with the latencies, and the speed-up between the quartiles of the turns'.

    The speed-up is the ratio of the two latencies, so that a reader can check it.
    """

    def time_both(n_rows: int) -> np.ndarray:
        models = [lambda: nullcontext(before), lambda: nullcontext(after)]
        return stopwatch.with_batch(n_rows).seconds(models)

    # The figures state the batch, so a smaller one misleads nobody.
    seconds, n_rows = halved_to_fit(time_both, stopwatch.batch)

    def with_latency(figures: ModelFigures, times: np.ndarray) -> ModelFigures:
        low, median, high = _quartiles(times).tolist()
        return replace(
            figures,
            latency_seconds=median,
            latency_low=low,
            latency_high=high,
            latency_batch=n_rows,
            latency_length=stopwatch.length,
            latency_threads=torch.get_num_threads(),
            latency_device=str(before.device),
            latency_dtype=str(stopwatch.dtype or before.dtype).removeprefix("torch."),
        )

    old, new = seconds.T
    both = with_latency(change.before, old), with_latency(change.after, new)
    speedup = np.median(old) / np.median(new)
    slow, _, fast = _quartiles(old / new)
    return Change(*both, change.margin), np.array([min(slow, speedup), speedup, max(fast, speedup)])


def _quartiles(values: Float[np.ndarray, " turn"]) -> Float[np.ndarray, "3"]:
    return np.quantile(values, (0.25, 0.5, 0.75))
