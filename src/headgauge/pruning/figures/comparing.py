"""Compares a model before and after pruning, on data that chose nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.metrics import METRICS
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.models.attached.model import Attached
from headgauge.progress import progress_bar
from headgauge.pruning.cache import kv_cache_size
from headgauge.pruning.figures.estimates import Estimates, estimates
from headgauge.pruning.figures.task_figures import ScoredRows, TaskFigures
from headgauge.results.pruning import ModelFigures, OwnText

# The calibration is narrow if the loss rises this many times as much on the model's own text, by
# this many nats more, and beyond noise.
_NARROW_RATIO, _NARROW_NATS = 2.0, 0.1


def n_parameters(model: Attached) -> int:
    return sum(parameter.numel() for parameter in model.module.parameters())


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
    plan: Sequence[Sequence[int]] = ()  # The batches in which the examples were run.
    intact_rows: ScoredRows | None = None  # Where the task has figures of its own.
    intact: Estimates = field(default_factory=dict)
    pruned: Estimates = field(default_factory=dict)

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

    def compare(batch: Batch) -> tuple[np.ndarray, list[ScoredRows]]:
        run = engine.runner.on(batch)
        outputs = run.intact, plain_after.on(batch).intact
        sums = reduce_examples(run.score(outputs[1]), run.sums(), run.scorer.counts)
        rows = [task_figures.rows(run.scorer, output) for output in outputs] if task_figures else []
        advance(len(batch))
        return sums.cpu().double().numpy(), rows

    with before.evaluating(), after.evaluating(), progress_bar("Evaluation", data.size) as advance:
        sums, rows = zip(*engine.passes.map(compare), strict=True)
    totals = Totals(np.sum(sums, axis=0))[:, 0]
    intact_rows = None
    intact: Estimates = {}
    pruned: Estimates = {}
    if task_figures:
        intact_rows, pruned_rows = map(ScoredRows.joined, zip(*rows, strict=True))
        intact = estimates(task_figures, intact_rows, intact_rows)
        pruned = estimates(task_figures, pruned_rows, intact_rows)

    def figures(model: Attached, values: np.ndarray, task: Estimates) -> ModelFigures:
        intervals = {name: estimate.interval for name, estimate in task.items()}
        return replace(
            sizes(model),
            loss=float(values[0]),
            accuracy=float(values[1]) if len(values) > 1 else None,
            task={name: interval.value for name, interval in intervals.items()},
            task_low={name: float(interval.low) for name, interval in intervals.items()},
            task_high={name: float(interval.high) for name, interval in intervals.items()},
        )

    spread = totals.with_a_flip_each_way() if metrics[0].info.name == "accuracy" else totals
    return Change(
        figures(before, totals.baseline, intact),
        figures(after, totals.baseline + totals.change, pruned),
        float(spread.margin[0]),
        engine.passes.plan,
        intact_rows,
        intact,
        pruned,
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
