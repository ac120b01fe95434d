"""A model before and after pruning, on data that chose nothing."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.running.passes import Passes
from headgauge.engine.scoring.metrics import METRICS, Metric, Scorer
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.errors import is_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.progress import track
from headgauge.pruning.figures.task_figures import Reading, Rows
from headgauge.pruning.speed import Stopwatch
from headgauge.results.pruning import ModelFigures, OwnText

# The calibration is narrow if the loss rises this many times as much on the model's own text, by
# this many nats more, and beyond noise.
_NARROW_RATIO, _NARROW_NATS = 2.0, 0.1


def n_parameters(model: Attached) -> int:
    return sum(parameter.numel() for parameter in model.module.parameters())


def parameters_per_head(site: Site) -> float:
    """With its share of its key-value head."""
    held = sum(rows.owned.numel() * rows.projection.n_in for rows in site.rows.values())
    return held / len(site.heads) + (site.d_head * site.out.n_out if site.out else 0)


def kv_cache_bytes(model: Attached) -> int:
    """For each generated token. An emptied layer still caches one head of zeros."""
    growing = {"causal": ("", "text"), "seq2seq": ("dec",)}.get(model.spec.task.name, ())
    widths = (
        max(len(site.kv_heads), 1)
        * (site.d_head + site.rows.get("k", site.rows["v"]).owned.shape[1])
        for site in model.sites
        if site.architecture.stack in growing
    )
    return sum(widths) * model.dtype.itemsize


def sizes(model: Attached) -> ModelFigures:
    """All that is known without data."""
    return ModelFigures(
        loss=math.nan,
        latency_seconds=math.nan,
        parameters=n_parameters(model),
        heads=sum(len(site.heads) for site in model.sites),
        kv_cache_bytes_per_token=kv_cache_bytes(model),
    )


@dataclass(frozen=True, eq=False)
class Change:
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
    """The metrics and the task's own figures, from one pass of each model."""
    reading, needs_whole = Reading.of(data), any(metric.needs_whole_output for metric in metrics)

    def output(model: Attached, scorer: Scorer) -> Output:
        whole = model.run(scorer.batch.inputs)
        return Output(scorer.select(whole), whole if needs_whole else None)

    def work(batch: Batch) -> tuple[np.ndarray, Rows | None]:
        scorer = Scorer(batch, metrics, before.device)
        outputs = output(before, scorer), output(after, scorer)
        old, new = (scorer.sums(side, outputs[0]) for side in outputs)
        rows = reading.rows(scorer, *outputs) if reading else None
        advance(len(batch))
        return reduce_examples(new, old, scorer.counts).cpu().double().numpy(), rows

    with before.evaluating(), after.evaluating(), track("Evaluation", data.size) as advance:
        sums, parts = zip(*Passes.over(before, data).map(work), strict=True)
    totals = Totals(np.sum(sums, axis=0))[:, 0]
    tasks = reading.before_and_after(parts) if reading else ({}, {})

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
    """`evaluated` holds the figures, by `metric`, that these are set against."""
    found = before_and_after(before, after, samples, [METRICS["loss"]])
    low, high = found.interval
    old, new, given_old, given_new = (
        (side.task or {}).get("perplexity", math.nan)
        for side in (found.before, found.after, evaluated.before, evaluated.after)
    )
    is_loss = metric.info == METRICS["loss"].info
    rise, given_rise = found.after.loss - found.before.loss, math.log(given_new / given_old)
    apart = low > (evaluated.interval[1] if is_loss else given_rise)
    return OwnText(
        description=samples.info.description,
        perplexity_before=old,
        perplexity_after=new,
        loss_increase_low=low,
        loss_increase_high=high,
        narrow=apart and rise > max(_NARROW_RATIO * given_rise, given_rise + _NARROW_NATS),
    )


def timed(
    before: Attached, after: Attached, stopwatch: Stopwatch, change: Change
) -> tuple[Change, Float[np.ndarray, "3"]]:
    """`change` with the latencies, and the quartiles of the speed-up over the turns."""
    try:
        seconds = stopwatch.seconds([lambda: nullcontext(before), lambda: nullcontext(after)])
    except (RuntimeError, MemoryError) as error:
        if stopwatch.batch == 1 or not is_out_of_memory(error):
            raise
        seconds = None
    if seconds is None:  # The figures state the batch, so a smaller one misleads nobody.
        half = stopwatch.batch // 2
        fewer = {key: rows[:half] for key, rows in stopwatch.inputs.items()}
        return timed(before, after, replace(stopwatch, inputs=fewer, batch=half), change)

    def with_latency(figures: ModelFigures, own: np.ndarray) -> ModelFigures:
        low, median, high = _quartiles(own).tolist()
        return replace(
            figures,
            latency_seconds=median,
            latency_low=low,
            latency_high=high,
            latency_batch=stopwatch.batch,
            latency_length=stopwatch.length,
            latency_threads=torch.get_num_threads(),
            latency_device=str(before.device),
        )

    old, new = seconds.T
    both = with_latency(change.before, old), with_latency(change.after, new)
    return Change(*both, change.margin), _quartiles(old / new)


def _quartiles(values: Float[np.ndarray, " turn"]) -> Float[np.ndarray, "3"]:
    return np.quantile(values, (0.25, 0.5, 0.75))
