"""The flip experiment: apply gauges, and see which measures and decisions move."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headgauge.errors import CheckFailed, Unsupported
from headgauge.gauge.draws import generator_for, strength, value_matrices
from headgauge.geometry.pairs import cosines
from headgauge.geometry.spectra import circuit, factor, response_direction
from headgauge.models.attached import Attached
from headgauge.models.patching import during_calls, relative_error
from headgauge.models.precision import widened
from headgauge.models.site import Site
from headgauge.models.weights import LayerWeights
from headgauge.progress import track
from headgauge.results.gauge import Flip, FlipExample, GaugeSweep, MeasureShift

SCALES_AT_64 = (128, 64, 32, 16, 8, 4, 2)
Directions = dict[str, Tensor]


@dataclass(frozen=True)
class Setting:
    kind: str
    scale: float | None  # None for a kind that has none.

    def matrices(self, site: Site, seed: int, position: int, draw: int) -> Tensor:
        random = generator_for(seed, position, draw)
        count, allowed = len(site.kv_heads), site.value_gauge
        return value_matrices(random, count, site.d_head, scale=self.scale, allowed=allowed)


def settings_for(kinds: Sequence[str], scales: Sequence[float], d_head: int) -> list[Setting]:
    """By default the same strengths, 1/16 to 4, whatever the head size."""
    scales = scales or [scale * math.sqrt(d_head / 64) for scale in SCALES_AT_64]
    return [
        Setting(kind, scale)
        for kind in dict.fromkeys(kinds)
        for scale in (scales if kind == "value" else [None])
    ]


def gauged_sites(model: Attached, positions: Sequence[int] | None) -> list[int]:
    model.require("gauge")
    chosen = range(len(model.sites)) if positions is None else positions
    found = [i for i in chosen if model.sites[i].heads and model.sites[i].value_gauge != "none"]
    if not found:
        raise Unsupported("No value gauge keeps the function of these layers.")
    return found


def flip_experiment(
    model: Attached,
    settings: Sequence[Setting],
    positions: Sequence[int],
    *,
    draws: int,
    seed: int,
    moments: Mapping[int, Tensor] | None = None,
) -> GaugeSweep:
    shifts: dict[Setting, list[dict[str, list[float]]]] = {setting: [] for setting in settings}
    strengths: dict[Setting, list[float]] = {setting: [] for setting in settings}
    example = None
    work = len(settings) * len(positions)
    with model.evaluating(), track("Gauge", work * (draws + 2)) as advance:
        for position in positions:
            site = model.sites[position]
            stored = model.weights(position).to(torch.float64, "cpu")
            weights = LayerWeights(W_V=stored.W_V, W_O=stored.W_O, kv_head_of=stored.kv_head_of)
            moment = (moments or {}).get(position)
            before = _directions(weights, moment)
            for setting in settings:
                for draw in range(draws):
                    r = setting.matrices(site, seed, position, draw)
                    after = _directions(weights, moment, r)
                    shifts[setting].append({m: _shift(before[m], after[m]) for m in before})
                    strengths[setting].append(strength(r) if setting.scale else math.nan)
                    advance(1)
            if position == positions[len(positions) // 2]:
                r = Setting("value", math.sqrt(site.d_head)).matrices(site, seed, position, 0)
                example = _example(site, r, before, _directions(weights, None, r))

        precision, intact = widest_run(model)
        errors = {}
        for setting in settings:
            changes = {
                i: partial(_gauged, r=partial(setting.matrices, model.sites[i], seed, i, 0))
                for i in positions
            }
            errors[setting] = relative_error(run_changed(model, changes, precision), intact)
            advance(2 * len(positions))
    gentlest = min(errors.values())
    if not gentlest < (1e-3 if precision == torch.float64 else 0.1):
        raise CheckFailed(
            f"A gauge changed the model's output by {gentlest:.2g}, so something outside these "
            "attention layers reads their values, and gauge results would be wrong."
        )
    return GaugeSweep(
        sweep=tuple(_flip(s, strengths[s], errors[s], shifts[s]) for s in settings),
        draws=draws,
        layers=tuple(model.sites[i].name for i in positions),
        precision=str(precision).removeprefix("torch."),
        example=example,
    )


def _gauged(weights: LayerWeights, r: Callable[[], Tensor]) -> LayerWeights:
    return weights.with_value_gauge(r())


def widest_run(model: Attached) -> tuple[torch.dtype, Tensor]:
    """The output on the model's example in float64, or in float32 where it cannot run in that."""
    try:
        return torch.float64, run_changed(model, {}, torch.float64)
    except (RuntimeError, TypeError, NotImplementedError):
        return torch.float32, run_changed(model, {}, torch.float32)


def run_changed(
    model: Attached, changes: Mapping[int, Callable[[LayerWeights], LayerWeights]], dtype: torch.dtype
) -> Tensor:
    """One real forward pass. A site's new weights exist only while it runs."""

    def substituted(position: int) -> Any:
        site = model.sites[position]
        changed = changes[position](site.read().to(torch.float64, "cpu"))
        return site.substituted(changed.to(dtype))

    with widened(model, dtype), ExitStack() as stack:
        for position in changes:
            attention = model.sites[position].attention
            stack.enter_context(during_calls(attention, partial(substituted, position)))
        return model.run(model.example)


def _directions(weights: LayerWeights, moment: Tensor | None, r: Tensor | None = None) -> Directions:
    if r is not None:
        weights = weights.with_value_gauge(r)
        by_head = r[weights.kv_head_of]
        moment = None if moment is None else by_head.mT @ moment @ by_head
    assert weights.W_O is not None
    outputs = factor(weights.W_O, 1e-12)
    found = {
        "output_direction": outputs.direction(),
        "ov_signature": circuit(weights.W_V[weights.kv_head_of], outputs).reads,
    }
    if moment is not None:
        found["response_signature"] = response_direction(moment, weights.W_O)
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
    setting: Setting, strengths: list[float], error: float, cases: list[dict[str, list[float]]]
) -> Flip:
    by_measure = {}
    for name in dict.fromkeys(name for case in cases for name in case):
        drift, changed, kept = map(_mean, zip(*(c[name] for c in cases if name in c), strict=True))
        by_measure[name] = MeasureShift(drift=drift, pair_changed=changed, top_overlap=kept)
    direction = by_measure["output_direction"]
    return Flip(
        kind=setting.kind,
        scale=setting.scale or math.nan,
        strength=_mean(strengths),
        output_error=error,
        direction_drift=direction.drift,
        circuit_drift=by_measure["ov_signature"].drift,
        pair_changed=direction.pair_changed,
        top_overlap=direction.top_overlap,
        by_measure=by_measure,
    )


def _example(site: Site, r: Tensor, before: Directions, after: Directions) -> FlipExample:
    def matrix(directions: Tensor) -> np.ndarray:
        full = np.full((site.layer.n_heads,) * 2, np.nan)
        full[np.ix_(site.heads, site.heads)] = cosines(directions).numpy()
        return full

    return FlipExample(
        layer=site.name,
        strength=strength(r),
        direction_before=matrix(before["output_direction"]),
        direction_after=matrix(after["output_direction"]),
        signature_before=matrix(before["ov_signature"]),
        signature_after=matrix(after["ov_signature"]),
    )
