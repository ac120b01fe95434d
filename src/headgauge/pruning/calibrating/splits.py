"""Says how much calibration data is needed, and splits off the parts that must choose nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from headgauge.data.dataset import DataOptions, Dataset, evenly
from headgauge.data.tokens import window_length
from headgauge.engine.observing.heads import head_points
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.choice import MetricFunction, choose_metrics
from headgauge.engine.scoring.scorer import Metric
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.model import Attached

TEXT_WINDOWS = 64  # Of running text, where the size is not given.
# An MLP is several times as wide as its layer's heads, and its fit needs as much more data.
_POSITIONS_FOR_A_NEURON, _FEW_FOR_A_NEURON, _MOST_POSITIONS = 12, 4, 1 << 17
_NEURON_WINDOW = 256
_HELD_OUT_SCORED, _HELD_OUT_POSITIONS = 1024, 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """Holds the data and the metrics of one pruning run."""

    data: Dataset  # It chooses and repairs.
    evaluation: Dataset
    metrics: tuple[Metric, ...]
    calibration_metric: Metric  # On `data`, which may lack the labels that `evaluation` has.
    own_text: Dataset | None = None  # A language model's samples, where `data` is the user's.


def positions_for_neurons(model: Attached) -> int:
    return min(_POSITIONS_FOR_A_NEURON * _widest_mlp(model), _MOST_POSITIONS)


def _widest_mlp(model: Attached) -> int:
    return max((mlp.reader.n_in for mlp in model.mlps), default=0)


def with_text_sizes(model: Attached, options: DataOptions, *, neurons: bool) -> DataOptions:
    """Returns `options` with how much of a running text is taken, where the user does not say."""
    if not neurons:
        return replace(options, text_windows=TEXT_WINDOWS)
    length = window_length(model.spec, options, _NEURON_WINDOW)
    count = max(math.ceil(positions_for_neurons(model) / length), TEXT_WINDOWS // 2)
    return replace(options, text_windows=count, text_length=length)


def gaps_for_neurons(model: Attached, data: Dataset) -> Iterator[str]:
    """Yields a note on each thing that `data` leaves unseen, where neurons may look spare."""
    positions = sum(data.lengths)
    widest = _widest_mlp(model)
    if positions < _FEW_FOR_A_NEURON * widest:
        yield (
            f"The calibration data has {positions:,} positions, which is few for MLPs of "
            f"{widest:,} neurons. With {positions_for_neurons(model):,} or more, less is lost."
        )
    longest = max(data.lengths)
    most = model.spec.max_length or 0
    tables = (m.num_embeddings for m in model.module.modules() if isinstance(m, nn.Embedding))
    if 2 * longest <= most and any(most <= size <= most + 2 for size in tables):
        yield (
            f"The calibration data is at most {longest:,} tokens long. This model has a learned "
            f"vector for each of {most:,} positions, so it will lose more on longer inputs."
        )


def _split(size: int, n_apart: int) -> tuple[list[int], list[int]]:
    """Splits `range(size)` into the rest, and `n_apart` numbers that are spread evenly."""
    apart = [size - 1 - i for i in reversed(evenly(size, n_apart))]
    return sorted(set(range(size)) - set(apart)), apart


def set_apart(
    model: Attached, data: Dataset, evaluation: Dataset | None
) -> tuple[Dataset, Dataset]:
    """Returns the calibration and evaluation data. Without the latter, a fifth is kept back."""
    if evaluation is None and data.size > 1:
        data, evaluation = _split_off_a_fifth(data)
        evaluation = replace(evaluation, source=f"a fifth of {data.source}")
    _check_enough(model, data)
    assert evaluation is not None
    return data, evaluation


def _split_off_a_fifth(data: Dataset) -> tuple[Dataset, Dataset]:
    """Keeps a pair whole, and a query's candidates too, unless there are too few queries."""
    groups = list(dict.fromkeys(data.groups))
    if None in groups or len(groups) < 5:
        rest, fifth = _split(data.size, max(data.size // 5, 1))
    else:
        groups_apart = {groups[i] for i in _split(len(groups), len(groups) // 5)[1]}
        fifth = [i for i, group in enumerate(data.groups) if group in groups_apart]
        rest = [i for i, group in enumerate(data.groups) if group not in groups_apart]
    return data.subset(rest), data.subset(fifth)


def _check_enough(model: Attached, data: Dataset) -> None:
    """A least-squares fit needs several positions for each coordinate that it weighs."""
    needed = 2 * max(len(site.heads) * site.d_head for site in model.sites)
    lengths: list[int] = []
    with model.evaluating():
        run = Runner(model).on(data.batch([0]))
        run.watch(head_points(model), lambda _point, z: lengths.append(z.shape[1]))
    in_tokens = "input_ids" in data.get(0).inputs
    positions = sum(data.lengths) if in_tokens else max(lengths) * data.size
    if data.size < 4 or positions < needed:
        raise HeadgaugeError(
            f"Too little calibration data: {data.size} example(s) with {positions:,} "
            f"positions are left for it, and this model needs at least 4 and {needed:,}."
        )


def loss_metrics(
    data: Dataset, wanted: str | MetricFunction | None = None, *, higher_is_better: bool = False
) -> tuple[Metric, ...]:
    """Returns the wanted metrics, or else the default ones, with the loss if those have none."""
    metrics = choose_metrics(wanted, data, higher_is_better=higher_is_better)
    no_loss = wanted is None and metrics[0].info.higher_is_better
    return choose_metrics("loss", data) if no_loss else metrics


def hold_out(data: Dataset) -> tuple[list[int], list[int]]:
    """Returns the examples to fit on, and a few others on which the fits are judged."""
    limits = (
        1 / 5,
        _HELD_OUT_SCORED / sum(data.n_scored.values()),
        _HELD_OUT_POSITIONS / sum(data.lengths),
    )
    return _split(data.size, max(round(data.size * min(limits)), 1))
