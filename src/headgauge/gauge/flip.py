"""Runs the flip experiment: applies gauges, and sees which measures and decisions move."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headgauge.errors import HeadgaugeError
from headgauge.gauge.kinds import Drawer, Gauge, choose_layers
from headgauge.gauge.proof import output_errors
from headgauge.geometry.pairs import cosines
from headgauge.geometry.spectra import FLOAT64_PRECISION, circuit, factor, response_direction
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.attached.weights import LayerWeights
from headgauge.options import GaugeKind
from headgauge.progress import progress_bar
from headgauge.results.gauge import Flip, FlipExample, GaugeSweep, MeasureShift
from headgauge.spelling import option

DEFAULT_KINDS: tuple[GaugeKind, ...] = ("value", "orthogonal")
_SCALES_FOR_64_WIDE_HEADS = (128, 64, 32, 16, 8, 4, 2)  # Their strengths are 1/16 to 4.
_N_LAYERS_IN_BRIEF = 4
_NO_DRIFT = 1e-12
_MEASURES = ("output_direction", "ov_signature", "response_signature", "query_direction")
Directions = dict[str, Tensor]  # A unit vector for each head, under the name of each measure.


@dataclass(eq=False)
class _Tally:
    """Collects what the gauges of one kind and scale did, over all layers and draws."""

    drawer: Drawer
    strengths: list[float] = field(default_factory=list)
    shifts: dict[str, list[MeasureShift]] = field(default_factory=dict)

    def result(self, output_error: float) -> Flip:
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
            output_error=output_error,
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
    brief: bool = False,
) -> GaugeSweep:
    """Measures how far gauges of each kind and scale move the heads' directions.

    `moments` holds the heads' `zᵀz` for each position, and adds the direction of their response.
    A `brief` experiment looks at a few layers, and its gauges share their forward passes.
    """
    drawers = _drawers(model, kinds, scales, choose_layers(model, layers), seed)
    tallies = [_Tally(drawer) for drawer in drawers]
    positions = sorted({position for drawer in drawers for position in drawer.positions})
    if brief:
        n_layers = min(len(positions), _N_LAYERS_IN_BRIEF)
        positions = [positions[round(i)] for i in np.linspace(0, len(positions) - 1, n_layers)]
    example = None
    with progress_bar("Gauge", len(positions)) as advance:
        dtype, errors = output_errors(model, drawers, shared=brief)
        for position in positions:
            weights = _read_weights(model, position, with_qk="query-key" in kinds)
            moment = (moments or {}).get(position)
            before = _directions(weights, moment)
            for tally in tallies:
                if position in tally.drawer.positions:
                    _try_draws(tally, position, draws, weights, moment, before)
            advance(1)
            site = model.sites[position]
            if position == positions[len(positions) // 2] and site.value_gauge != "none":
                gauge = Drawer(model, "value", [position], seed=seed).draw(position)
                after = _gauged_directions(weights, None, gauge, _MEASURES)
                example = _example(site, gauge, before, after)
    return GaugeSweep(
        sweep=tuple(tally.result(error) for tally, error in zip(tallies, errors, strict=True)),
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


def _try_draws(
    tally: _Tally,
    position: int,
    draws: int,
    weights: LayerWeights,
    moment: Tensor | None,
    before: Directions,
) -> None:
    """Gauges one layer `draws` times. What one random gauge leaves alone, the others do too."""
    measures = list(before)
    for draw in range(draws):
        gauge = tally.drawer.draw(position, draw)
        tally.strengths.append(gauge.strength)
        after = _gauged_directions(weights, moment, gauge, measures) if measures else {}
        for measure in before:
            shifts = tally.shifts.setdefault(measure, [])
            shifts.append(
                _shift(before[measure], after[measure]) if measure in after else shifts[-1]
            )
        measures = [name for name in after if not tally.shifts[name][-1].drift < _NO_DRIFT]


def _read_weights(model: Attached, position: int, *, with_qk: bool) -> LayerWeights:
    weights = model.weights(position).to(torch.float64, "cpu")
    if with_qk:
        return weights
    return LayerWeights(W_V=weights.W_V, W_O=weights.W_O, kv_head_of=weights.kv_head_of)


def _gauged_directions(
    weights: LayerWeights, moment: Tensor | None, gauge: Gauge, measures: Collection[str]
) -> Directions:
    """Returns the directions after the gauge, in the heads' old order: a new place is no drift."""
    if moment is not None and gauge.on_values is not None:
        r = gauge.on_values[weights.kv_head_of]
        moment = r.mT @ moment @ r
    if gauge.order is None:
        return _directions(gauge.map_weights(weights), moment, measures)
    order = torch.tensor(gauge.order)
    moment = None if moment is None else moment[order]
    reordered = _directions(gauge.map_weights(weights), moment, measures)
    return {measure: vectors[order.argsort()] for measure, vectors in reordered.items()}


def _directions(
    weights: LayerWeights, moment: Tensor | None, measures: Collection[str] = _MEASURES
) -> Directions:
    """Returns those of `measures` that the weights and the moment allow."""
    assert weights.W_O is not None
    outputs = factor(weights.W_O, FLOAT64_PRECISION)
    directions = {}
    if "output_direction" in measures:
        directions["output_direction"] = outputs.direction()
    if "ov_signature" in measures:
        directions["ov_signature"] = circuit(weights.W_V[weights.kv_head_of], outputs).reads
    if "response_signature" in measures and moment is not None:
        directions["response_signature"] = response_direction(moment, outputs)
    if "query_direction" in measures and weights.W_Q is not None:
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
