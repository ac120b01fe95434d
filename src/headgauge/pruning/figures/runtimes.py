"""Measures the intact and the pruned model in each runtime: their speed, figures and size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float

from headgauge.data.dataset import Dataset
from headgauge.engine.running.passes import Passes, halved_to_fit
from headgauge.models.attached.model import Attached
from headgauge.models.loading.onnx_files import OnnxFiles
from headgauge.pruning.figures.comparing import Change
from headgauge.pruning.figures.estimates import Estimates, estimates, main_drop
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.figures.task_figures import TaskFigures
from headgauge.results.pruning import TORCH, ModelFigures, Runtime


@dataclass(frozen=True, eq=False)
class Timing:
    """Holds the times of some models that took turns, of which the first is the intact one."""

    seconds: Float[np.ndarray, "turn model"]
    stopwatch: Stopwatch  # With the batch that fitted.
    runtimes: Sequence[str]
    device: str
    dtype: torch.dtype

    @staticmethod
    def of(models: Sequence[Attached], runtimes: Sequence[str], stopwatch: Stopwatch) -> "Timing":
        device, dtype = str(models[0].device), stopwatch.dtype or models[0].dtype
        if runtimes[0] != TORCH:
            stopwatch, device, dtype = replace(stopwatch, dtype=None), "cpu", torch.float32

        def time_all(n_rows: int) -> np.ndarray:
            return stopwatch.with_batch(n_rows).seconds_of(*models)

        # The figures state the batch, so a smaller one misleads nobody.
        seconds, n_rows = halved_to_fit(time_all, stopwatch.batch)
        return Timing(seconds, stopwatch.with_batch(n_rows), runtimes, device, dtype)

    def speedup(self, model: int) -> float:
        """Returns the ratio of the two median times, so that a reader can check it."""
        return float(np.median(self.seconds[:, 0]) / np.median(self.seconds[:, model]))

    def middle_speedups(self, model: int) -> tuple[float, float]:
        """Returns the quartiles of the turns' speed-ups, widened to hold `speedup`."""
        slow, fast = np.quantile(self.seconds[:, 0] / self.seconds[:, model], (0.25, 0.75)).tolist()
        return min(slow, self.speedup(model)), max(fast, self.speedup(model))

    def added_to(self, figures: ModelFigures, model: int) -> ModelFigures:
        low, median, high = np.quantile(self.seconds[:, model], (0.25, 0.5, 0.75)).tolist()
        return replace(
            figures,
            latency_seconds=median,
            latency_low=low,
            latency_high=high,
            latency_batch=self.stopwatch.batch,
            latency_length=self.stopwatch.length,
            latency_threads=torch.get_num_threads(),
            latency_device=self.device,
            latency_dtype=str(self.dtype).removeprefix("torch."),
            latency_runtime=self.runtimes[model],
        )


def in_torch(
    intact: Attached, pruned: Attached, stopwatch: Stopwatch, change: Change
) -> tuple[Timing, list[Runtime]]:
    """Times the two models, whose figures are those of `change`."""
    timing = Timing.of([intact, pruned], [TORCH, TORCH], stopwatch)
    return timing, [
        _row(TORCH, 1.0, change.intact, {}, None, pruned=False),
        _row(TORCH, timing.speedup(1), change.pruned, change.intact, None, pruned=True),
    ]


def in_onnxruntime(
    intact: OnnxFiles, pruned: OnnxFiles, stopwatch: Stopwatch, data: Dataset, change: Change
) -> tuple[Timing, list[Runtime]]:
    """Times every file and scores it on `data`. The pruned model's last file is timed last."""
    entries = [(files, runtime) for runtime in pruned.paths for files in (intact, pruned)]
    models = [files.opened(runtime) for files, runtime in entries]
    timing = Timing.of(models, [runtime for _, runtime in entries], stopwatch)
    task_figures = TaskFigures.of(data)
    rows = []
    for place, (files, runtime) in enumerate(entries):
        figures: Estimates = {}
        if task_figures and change.intact_rows:
            scored = task_figures.rows_of(models[place], Passes(data, change.plan))
            figures = estimates(task_figures, scored, change.intact_rows)
        speedup, n_bytes = timing.speedup(place), files.n_bytes(runtime)
        rows.append(_row(runtime, speedup, figures, change.intact, n_bytes, pruned=files is pruned))
    return timing, rows


def _row(
    runtime: str,
    speedup: float,
    figures: Estimates,
    intact: Estimates,
    n_bytes: int | None,
    *,
    pruned: bool,
) -> Runtime:
    drop, low, high = main_drop(intact, figures) or (None, None, None)
    return Runtime(
        runtime=runtime,
        pruned=pruned,
        speedup=speedup,
        task={name: estimate.value for name, estimate in figures.items()},
        file_bytes=n_bytes,
        drop=drop,
        drop_low=low,
        drop_high=high,
    )
