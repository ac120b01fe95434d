"""Holds the results of pruning."""

import math
from dataclasses import dataclass

from headgauge.results.codec import FrozenResult
from headgauge.results.sanity import Doubt

DISTANCES = ("kl", "cosine", "output_change")  # Metrics that never read labels.


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelFigures(FrozenResult):
    """Holds the size, speed and quality of a model before or after pruning.

    They are measured on the evaluation data. `loss` is the metric that `Pruning.metric` names.
    """

    loss: float
    parameters: int
    heads: int
    kv_cache_bytes_per_token: int
    latency_seconds: float
    accuracy: float | None = None
    file_bytes: int | None = None
    neurons: int | None = None
    task: dict[str, float] | None = None  # The task's own figures, the main one first.
    # These two are the quartiles of the timings, of which `latency_seconds` is the median.
    latency_low: float | None = None
    latency_high: float | None = None
    latency_batch: int | None = None
    latency_length: int | None = None
    latency_threads: int | None = None
    latency_device: str | None = None
    latency_dtype: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class OwnText(FrozenResult):
    """Compares a language model before and after pruning, on text that it sampled beforehand.

    On that text, the rise in loss estimates the KL divergence from the intact model.
    """

    description: str
    perplexity_before: float
    perplexity_after: float
    loss_increase_low: float
    loss_increase_high: float
    narrow: bool  # Whether the loss rises clearly more here than on the evaluation data.


@dataclass(frozen=True, kw_only=True, eq=False)
class CurvePoint(FrozenResult):
    """Holds `Pruning.curve_metric` on held-out calibration data, with `n_removed` heads gone.

    Only the last point has lost its neurons too, and is repaired. `random_loss` is the metric with
    as many random units zeroed, and with no repair.
    """

    n_removed: int
    loss: float
    random_loss: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Pruning(FrozenResult):
    """Says which heads and neurons were removed, and what that cost and saved."""

    removed: tuple[str, ...]
    method: str
    metric: str
    before: ModelFigures
    after: ModelFigures
    loss_increase_low: float  # The 95% interval of `after.loss - before.loss`.
    loss_increase_high: float
    curve: tuple[CurvePoint, ...]
    repaired: tuple[str, ...]  # The layers whose repair helped, and was kept.
    keep_shape: bool
    evaluation: str
    saved_to: str | None = None
    removed_neurons: tuple[int, ...] | None = None  # How many each block lost.
    blocks: tuple[str, ...] | None = None  # The names of the blocks, if neurons could be removed.
    block_neurons: tuple[int, ...] | None = None  # How many each block had; 0 if none was found.
    higher_is_better: bool = False
    from_intact: bool | None = None  # Whether `metric` is a distance from the intact model.
    curve_metric: str | None = None
    speedup: float | None = None  # The ratio of the latencies. The next two hold the middle half.
    speedup_low: float | None = None
    speedup_high: float | None = None
    speedup_wanted: float | None = None
    own_text: OwnText | None = None
    stock: bool = False
    onnx_error: float | None = None
    load_lines: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()  # That the intact model does its task on the data.

    @property
    def is_distance(self) -> bool:
        """Says whether the metric compares with the intact model, whose own value is then zero."""
        return self.metric in DISTANCES if self.from_intact is None else self.from_intact

    @property
    def measured(self) -> bool:
        """Says whether there was data to measure on. Without any, losses and times are NaN."""
        return not (math.isnan(self.before.loss) and math.isnan(self.before.latency_seconds))
