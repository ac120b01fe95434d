"""Runs the flip experiment: applies gauges, and sees which measures and decisions move."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headgauge.errors import CheckFailed, HeadgaugeError
from headgauge.gauge.applying import MAX_GAUGE_ERROR, not_a_gauge, run_gauged, run_in_widest_dtype
from headgauge.gauge.kinds import Drawer, Gauge, choose_layers
from headgauge.geometry.pairs import cosines
from headgauge.geometry.spectra import FLOAT64_PRECISION, circuit, factor, response_direction
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.attached.weights import LayerWeights
from headgauge.options import GaugeKind
from headgauge.progress import progress_bar
from headgauge.results.gauge import Flip, FlipExample, GaugeSweep, MeasureShift
from headgauge.spelling import option
from headgauge.tolerances import pass_tolerance, relative_error

DEFAULT_KINDS: tuple[GaugeKind, ...] = ("value", "orthogonal")
_SCALES_FOR_64_WIDE_HEADS = (128, 64, 32, 16, 8, 4, 2)  # Their strengths are 1/16 to 4.
# These draws have no bound on their condition numbers, which in float32 costs more digits.
_MAX_ERROR_IN_FLOAT32 = 100 * pass_tolerance(torch.float32)
Directions = dict[str, Tensor]  # A unit vector for each head, under the name of each measure.


@dataclass(eq=False)
class _Tally:
    """Collects what the gauges of one kind and scale did, over all layers and draws."""

    drawer: Drawer
    output_error: float = math.nan
    strengths: list[float] = field(default_factory=list)
    shifts: dict[str, list[MeasureShift]] = field(default_factory=dict)

    def add(self, gauge: Gauge, before: Directions, after: Directions) -> None:
        self.strengths.append(gauge.strength)
        for measure in before:
            self.shifts.setdefault(measure, []).append(_shift(before[measure], after[measure]))

    def result(self) -> Flip:
        by_measure = {
            measure: MeasureShift(
                drift=_mean(shift.drift for shift in shifts),
                pair_changed=_mean(shift.pair_changed for shift in shifts),
                top_overlap=_mean(shift.top_overlap for shift in shifts),
            )
            for measure, shifts in self.shifts.items()
        }
        direction = by_measure["output_direction"]
        return Flip(
            kind=self.drawer.kind,
            scale=self.drawer.scale or math.nan,
            strength=_mean(self.strengths),
            output_error=self.output_error,
            direction_drift=direction.drift,
            circuit_drift=by_measure["ov_signature"].drift,
            pair_changed=direction.pair_changed,
            top_overlap=direction.top_overlap,
            by_measure=by_measure,
        )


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
    """Measures how far gauges of each kind and scale move the heads' directions.

    `moments` holds the heads' `zᵀz` for each position, and adds the direction of their response.
    """
    drawers = _drawers(model, kinds, scales, choose_layers(model, layers), seed)
    tallies = [_Tally(drawer) for drawer in drawers]
    positions = sorted({position for drawer in drawers for position in drawer.positions})
    example = None
    # For the progress bar, a layer's part in a forward pass counts as two draws.
    work = sum(len(drawer.positions) for drawer in drawers) * (draws + 2)
    with progress_bar("Gauge", work) as advance:
        dtype, intact = run_in_widest_dtype(model)
        for tally in tallies:  # One pass has all layers gauged at once.
            output = run_gauged(model, tally.drawer.all(), dtype)
            tally.output_error = relative_error(output, intact)
            advance(2 * len(tally.drawer.positions))
        _check_outputs_stayed(tallies, dtype)
        for position in positions:
            weights = _read_weights(model, position, with_qk="query-key" in kinds)
            moment = (moments or {}).get(position)
            before = _directions(weights, moment)
            for tally in tallies:
                if position not in tally.drawer.positions:
                    continue
                for draw in range(draws):
                    gauge = tally.drawer.draw(position, draw)
                    tally.add(gauge, before, _gauged_directions(weights, moment, gauge))
                    advance(1)
            site = model.sites[position]
            if position == positions[len(positions) // 2] and site.value_gauge != "none":
                gauge = Drawer(model, "value", [position], seed=seed).draw(position)
                example = _example(site, gauge, before, _gauged_directions(weights, None, gauge))
    return GaugeSweep(
        sweep=tuple(tally.result() for tally in tallies),
        draws=draws,
        layers=tuple(model.sites[position].name for position in positions),
        precision=str(dtype).removeprefix("torch."),
        example=example,
    )


def _drawers(
    model: Attached, kinds: Sequence[str], scales: Sequence[float], positions: list[int], seed: int
) -> list[Drawer]:
    """Returns a drawer for each kind, and for each scale where the kind has one."""
    # The default scales give the same strengths whatever the head size.
    size_factor = math.sqrt(model.sites[0].d_head / 64)
    default_scales = [scale * size_factor for scale in _SCALES_FOR_64_WIDE_HEADS]
    scales_of = {"value": scales or default_scales, "query-key": scales}
    if not kinds or (scales and not any(kind in scales_of for kind in kinds)):
        raise HeadgaugeError(
            f"Of the kinds of gauge, only value and query-key have a {option('scale')}."
        )
    drawers = []
    for kind in dict.fromkeys(kinds):
        if scales_of.get(kind):
            drawers += [
                Drawer(model, kind, positions, seed=seed, scale=scale) for scale in scales_of[kind]
            ]
        else:
            drawers.append(Drawer(model, kind, positions, seed=seed))
    return drawers


def _check_outputs_stayed(tallies: Sequence[_Tally], dtype: torch.dtype) -> None:
    """Refuses a kind of gauge that changed the model's output even at its gentlest scale."""
    limit = MAX_GAUGE_ERROR if dtype == torch.float64 else _MAX_ERROR_IN_FLOAT32
    for kind in dict.fromkeys(tally.drawer.kind for tally in tallies):
        error = min(tally.output_error for tally in tallies if tally.drawer.kind == kind)
        if error < limit:
            continue
        if kind not in DEFAULT_KINDS:
            raise not_a_gauge(kind, error)
        raise CheckFailed(
            f"A gauge changed the model's output by {error:.2g}, so something outside these "
            "attention layers reads their values, and gauge results would be wrong."
        )


def _read_weights(model: Attached, position: int, *, with_qk: bool) -> LayerWeights:
    weights = model.weights(position).to(torch.float64, "cpu")
    if with_qk:
        return weights
    return LayerWeights(W_V=weights.W_V, W_O=weights.W_O, kv_head_of=weights.kv_head_of)


def _gauged_directions(weights: LayerWeights, moment: Tensor | None, gauge: Gauge) -> Directions:
    """Returns the directions after the gauge, in the heads' old order: a new place is no drift."""
    if moment is not None and gauge.on_values is not None:
        r = gauge.on_values[weights.kv_head_of]
        moment = r.mT @ moment @ r
    if gauge.order is None:
        return _directions(gauge.map_weights(weights), moment)
    order = torch.tensor(gauge.order)
    reordered = _directions(gauge.map_weights(weights), None if moment is None else moment[order])
    return {measure: vectors[order.argsort()] for measure, vectors in reordered.items()}


def _directions(weights: LayerWeights, moment: Tensor | None) -> Directions:
    assert weights.W_O is not None
    outputs = factor(weights.W_O, FLOAT64_PRECISION)
    directions = {
        "output_direction": outputs.direction(),
        "ov_signature": circuit(weights.W_V[weights.kv_head_of], outputs).reads,
    }
    if moment is not None:
        directions["response_signature"] = response_direction(moment, outputs)
    if weights.W_Q is not None:
        directions["query_direction"] = factor(weights.W_Q.mT, FLOAT64_PRECISION).direction()
    return directions


def _shift(before: Tensor, after: Tensor) -> MeasureShift:
    """Measures how one gauge moved one layer's directions, and the decisions based on them."""
    has_direction = before[:, 0].isfinite() & after[:, 0].isfinite()
    before, after = before[has_direction], after[has_direction]
    drift = float((1 - (before * after).sum(1).abs()).abs().mean())
    if len(before) < 3:  # There is no choice of pair.
        return MeasureShift(drift=drift, pair_changed=math.nan, top_overlap=math.nan)
    old_pair, old_quarter = _most_alike(before)
    new_pair, new_quarter = _most_alike(after)
    return MeasureShift(
        drift=drift,
        pair_changed=float(old_pair != new_pair),
        top_overlap=len(old_quarter & new_quarter) / len(old_quarter),
    )


def _most_alike(directions: Tensor) -> tuple[int, set[int]]:
    """Returns the most alike pair's flat index, and the quarter of heads most like the rest."""
    likeness = cosines(directions).fill_diagonal_(0)
    # Rounding keeps heads that are exactly alike from trading places by chance.
    ranking = likeness.mean(1).round(decimals=7).argsort(descending=True, stable=True)
    pair = likeness.triu(1).round(decimals=7).argmax()
    return int(pair), set(ranking[: max(len(ranking) // 4, 1)].tolist())


def _mean(values: Iterable[float]) -> float:
    """Returns the mean of the finite values, or NaN if there are none."""
    finite = [value for value in values if math.isfinite(value)]
    return float(np.mean(finite)) if finite else math.nan


def _example(site: Site, gauge: Gauge, before: Directions, after: Directions) -> FlipExample:
    """Returns one layer's cosines before and after one gauge, for the report to draw."""

    def by_head_number(directions: Tensor) -> np.ndarray:
        matrix = np.full((site.layer.n_heads, site.layer.n_heads), np.nan)
        matrix[np.ix_(site.heads, site.heads)] = cosines(directions).numpy()
        return matrix

    return FlipExample(
        layer=site.name,
        strength=gauge.strength,
        direction_before=by_head_number(before["output_direction"]),
        direction_after=by_head_number(after["output_direction"]),
        signature_before=by_head_number(before["ov_signature"]),
        signature_after=by_head_number(after["ov_signature"]),
    )
