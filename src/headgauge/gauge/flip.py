"""The flip experiment: apply gauges, and see which measures and decisions move."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headgauge.errors import CheckFailed, HeadgaugeError
from headgauge.gauge.kinds import Drawer, Gauge, choose_layers, not_a_gauge, run_gauged, widest_run
from headgauge.geometry.pairs import cosines
from headgauge.geometry.spectra import circuit, factor, response_direction
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.attached.weights import LayerWeights
from headgauge.options import GaugeKind
from headgauge.progress import track
from headgauge.results.gauge import Flip, FlipExample, GaugeSweep, MeasureShift
from headgauge.spelling import option
from headgauge.tolerances import relative_error

DEFAULT_KINDS: tuple[GaugeKind, ...] = ("value", "orthogonal")
_SCALES_AT_64 = (128, 64, 32, 16, 8, 4, 2)
Directions = dict[str, Tensor]


def flip_experiment(
    model: Attached,
    kinds: Sequence[str] = DEFAULT_KINDS,
    scales: Sequence[float] = (),
    layers: str | Iterable[int | str] | None = None,
    *,
    draws: int,
    seed: int,
    moments: Mapping[int, Tensor] | None = None,
) -> GaugeSweep:
    """The default scales give the same strengths, 1/16 to 4, whatever the head size."""
    chosen = choose_layers(model, layers)
    if not kinds or (scales and not {"value", "query-key"} & {*kinds}):
        raise HeadgaugeError(
            f"Of the kinds of gauge, only value and query-key have a {option('scale')}."
        )
    by_default = [scale * math.sqrt(model.sites[0].d_head / 64) for scale in _SCALES_AT_64]
    scales_of: dict[str, Sequence[float]] = {"value": scales or by_default, "query-key": scales}
    no_scale: list[Any] = [None]
    drawers = [
        Drawer(model, kind, chosen, seed=seed, scale=scale)
        for kind in dict.fromkeys(kinds)
        for scale in scales_of.get(kind) or no_scale
    ]
    positions = sorted({i for drawer in drawers for i in drawer.positions})
    shifts: dict[Drawer, list[dict[str, list[float]]]] = {drawer: [] for drawer in drawers}
    strengths: dict[Drawer, list[float]] = {drawer: [] for drawer in drawers}
    example, with_keys = None, "query-key" in kinds
    work = sum(len(drawer.positions) for drawer in drawers) * (draws + 2)
    with track("Gauge", work) as advance:
        precision, errors = _output_errors(model, drawers, advance)
        for position in positions:
            weights = model.weights(position).to(torch.float64, "cpu")
            if not with_keys:
                weights = LayerWeights(
                    W_V=weights.W_V, W_O=weights.W_O, kv_head_of=weights.kv_head_of
                )
            moment = (moments or {}).get(position)
            before = _directions(weights, moment)
            for drawer in (drawer for drawer in drawers if position in drawer.positions):
                for draw in range(draws):
                    gauge = drawer.draw(position, draw)
                    after = _gauged_directions(weights, moment, gauge)
                    shifts[drawer].append({m: _shift(before[m], after[m]) for m in before})
                    strengths[drawer].append(gauge.strength)
                    advance(1)
            site = model.sites[position]
            if position == positions[len(positions) // 2] and site.value_gauge != "none":
                gauge = Drawer(model, "value", [position], seed=seed).draw(position)
                example = _example(site, gauge, before, _gauged_directions(weights, None, gauge))
    return GaugeSweep(
        sweep=tuple(_flip(d, strengths[d], errors[d], shifts[d]) for d in drawers),
        draws=draws,
        layers=tuple(model.sites[i].name for i in positions),
        precision=str(precision).removeprefix("torch."),
        example=example,
    )


def _output_errors(
    model: Attached, drawers: Sequence[Drawer], advance: Callable[[float], None]
) -> tuple[torch.dtype, dict[Drawer, float]]:
    """One pass for each kind and scale, with all its layers gauged at once."""
    precision, intact = widest_run(model)
    errors = {}
    for drawer in drawers:
        errors[drawer] = relative_error(run_gauged(model, drawer.all(), precision), intact)
        advance(2 * len(drawer.positions))
    for kind in dict.fromkeys(drawer.kind for drawer in drawers):
        gentlest = min(error for drawer, error in errors.items() if drawer.kind == kind)
        if gentlest < (1e-3 if precision == torch.float64 else 0.02):
            continue
        if kind not in DEFAULT_KINDS:
            raise not_a_gauge(kind, gentlest)
        raise CheckFailed(
            f"A gauge changed the model's output by {gentlest:.2g}, so something outside these "
            "attention layers reads their values, and gauge results would be wrong."
        )
    return precision, errors


def _gauged_directions(weights: LayerWeights, moment: Tensor | None, gauge: Gauge) -> Directions:
    """Each head is followed to its new place, so a new name is no drift."""
    if moment is not None and gauge.on_values is not None:
        by_head = gauge.on_values[weights.kv_head_of]
        moment = by_head.mT @ moment @ by_head
    if gauge.order is None:
        return _directions(gauge.weights(weights), moment)
    order = torch.tensor(gauge.order)
    found = _directions(gauge.weights(weights), None if moment is None else moment[order])
    return {name: directions[order.argsort()] for name, directions in found.items()}


def _directions(weights: LayerWeights, moment: Tensor | None) -> Directions:
    assert weights.W_O is not None
    outputs = factor(weights.W_O, 1e-12)
    found = {
        "output_direction": outputs.direction(),
        "ov_signature": circuit(weights.W_V[weights.kv_head_of], outputs).reads,
    }
    if moment is not None:
        found["response_signature"] = response_direction(moment, outputs)
    if weights.W_Q is not None:
        found["query_direction"] = factor(weights.W_Q.mT, 1e-12).direction()
    return found


def _shift(before: Tensor, after: Tensor) -> list[float]:
    """Drift, whether the most alike pair changed, and the share kept of the most alike quarter."""
    known = before[:, 0].isfinite() & after[:, 0].isfinite()
    before, after = before[known], after[known]
    drift = float((1 - (before * after).sum(1).abs()).abs().mean())
    if len(before) < 3:
        return [drift, math.nan, math.nan]
    (pair, quarter), (new_pair, new_quarter) = _decisions(before), _decisions(after)
    return [drift, float(pair != new_pair), len(quarter & new_quarter) / len(quarter)]


def _decisions(directions: Tensor) -> tuple[int, set[int]]:
    # Rounded, so that heads that are exactly alike do not trade places by rounding error.
    alike = cosines(directions).fill_diagonal_(0)
    order = alike.mean(1).round(decimals=7).argsort(descending=True, stable=True)
    pair = alike.triu(1).round(decimals=7).argmax()
    return int(pair), set(order[: max(len(order) // 4, 1)].tolist())


def _mean(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return float(np.mean(finite)) if finite else math.nan


def _flip(
    drawer: Drawer, strengths: list[float], error: float, cases: list[dict[str, list[float]]]
) -> Flip:
    by_measure = {}
    for name in dict.fromkeys(name for case in cases for name in case):
        drift, changed, kept = map(_mean, zip(*(c[name] for c in cases if name in c), strict=True))
        by_measure[name] = MeasureShift(drift=drift, pair_changed=changed, top_overlap=kept)
    direction = by_measure["output_direction"]
    return Flip(
        kind=drawer.kind,
        scale=drawer.scale or math.nan,
        strength=_mean(strengths),
        output_error=error,
        direction_drift=direction.drift,
        circuit_drift=by_measure["ov_signature"].drift,
        pair_changed=direction.pair_changed,
        top_overlap=direction.top_overlap,
        by_measure=by_measure,
    )


def _example(site: Site, gauge: Gauge, before: Directions, after: Directions) -> FlipExample:
    def matrix(directions: Tensor) -> np.ndarray:
        full = np.full((site.layer.n_heads,) * 2, np.nan)
        full[np.ix_(site.heads, site.heads)] = cosines(directions).numpy()
        return full

    return FlipExample(
        layer=site.name,
        strength=gauge.strength,
        direction_before=matrix(before["output_direction"]),
        direction_after=matrix(after["output_direction"]),
        signature_before=matrix(before["ov_signature"]),
        signature_after=matrix(after["ov_signature"]),
    )
