"""Puts a user's measure through every kind of gauge, to see which kinds move it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import stats

from headgauge.errors import HeadgaugeError, Unsupported, first_line
from headgauge.gauge.applying import MAX_GAUGE_ERROR, applied, not_a_gauge, run_gauged
from headgauge.gauge.kinds import Drawer, Gauges
from headgauge.models.attached.model import Attached
from headgauge.models.attached.norms import input_norm
from headgauge.results.gauge import Invariance, Movement
from headgauge.tolerances import relative_error

_MAX_CONDITION = 30
# It takes the measure under some gauges. The result has an array for each layer, or one in all.
_Evaluate = Callable[[Gauges], list[np.ndarray]]


def try_gauges(
    model: Attached,
    measure: Callable[[Any], Any],
    kinds: Sequence[str],
    positions: Sequence[int],
    *,
    of: str | None,
    fold_norms: bool,
    draws: int,
    seed: int,
    tolerance: float,
) -> Invariance:
    """Measures how far `draws` gauges of each kind move the values of `measure`.

    `of` says whether the measure takes a "layer" or the "model". If it is None, both are tried.
    """
    name = getattr(measure, "__name__", type(measure).__name__)
    evaluators: dict[str, _Evaluate] = {
        "layer": partial(_measure_layers, model, measure, positions, fold_norms),
        "model": partial(_measure_model, model, measure, positions),
    }
    if of:
        evaluate = evaluators[of]
        before = evaluate({})
    else:
        evaluate, before = _first_that_works(evaluators, name)
    if not any(np.isfinite(values).any() for values in before):
        raise HeadgaugeError(f"{name} returned no finite number, so there is nothing to check.")
    repeated = evaluate({})
    if any(_distance(a, b) > tolerance for a, b in zip(before, repeated, strict=True)):
        raise HeadgaugeError(f"{name} differs from call to call on the same weights; seed it.")
    movements = {}
    skipped = {}
    dtype = torch.promote_types(model.dtype, torch.float32)
    intact = run_gauged(model, {}, dtype)
    for kind in kinds:
        try:
            drawer = Drawer(model, kind, positions, seed=seed, max_condition=_MAX_CONDITION)
            error = relative_error(run_gauged(model, drawer.all(), dtype), intact)
            if not error < MAX_GAUGE_ERROR:
                raise not_a_gauge(kind, error)
        except Unsupported as reason:
            skipped[kind] = str(reason)
            continue
        cases: list[tuple[np.ndarray, np.ndarray]] = []
        for draw in range(draws):
            cases.extend(zip(before, evaluate(drawer.all(draw)), strict=True))
        movements[kind] = _movement(cases, tolerance, in_any_order=kind == "permutation")
    if not movements:
        raise Unsupported(" ".join(dict.fromkeys(skipped.values())))
    return Invariance(measure=name, kinds=movements, skipped=skipped, tolerance=tolerance)


def _measure_layers(
    model: Attached,
    measure: Callable[[Any], Any],
    positions: Sequence[int],
    fold_norms: bool,
    gauges: Gauges,
) -> list[np.ndarray]:
    """Calls the measure on a gauged float64 copy of each layer's weights."""
    values = []
    for position in positions:
        site = model.sites[position]
        with model.evaluating():
            weights = site.read().to(torch.float64, "cpu")
            norm = input_norm(model, site) if fold_norms else None
        if position in gauges:
            gauge = gauges[position]()
            weights = gauge.map_weights(weights)
            if norm and gauge.on_input is not None:
                norm = norm.times(gauge.on_input)
        values.append(_flattened(measure(norm.folded(weights) if norm else weights)))
    return values


def _measure_model(
    model: Attached, measure: Callable[[Any], Any], positions: Sequence[int], gauges: Gauges
) -> list[np.ndarray]:
    """Calls the measure on the module, while that holds the gauged weights."""
    for position in positions:
        for projection in model.sites[position].projections:
            projection.require_plain()  # Or the measure would read the same under every gauge.
    with model.evaluating(), applied(model, gauges, model.dtype, lazily=False):
        return [_flattened(measure(model.module))]


def _first_that_works(
    evaluators: Mapping[str, _Evaluate], name: str
) -> tuple[_Evaluate, list[np.ndarray]]:
    """Returns the first evaluator whose argument the measure takes, and its ungauged values."""
    failures = []
    for argument, evaluate in evaluators.items():
        try:
            return evaluate, evaluate({})
        except (AttributeError, TypeError) as error:
            failures.append(f"given a {argument}: {first_line(error)}")
    raise HeadgaugeError(
        f"{name} takes neither a layer's weights nor the model ({'; '.join(failures)})."
    )


def _flattened(value: Any) -> np.ndarray:
    """Returns the numbers in any nest of tensors, arrays, lists and dicts."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Iterable) and not isinstance(value, np.ndarray | str):
        return np.concatenate([np.empty(0), *map(_flattened, value)])
    try:
        return np.array(value, dtype=float).ravel()
    except (TypeError, ValueError) as error:
        raise HeadgaugeError(f"A measure returns numbers, not {value!r:.60}.") from error


def _distance(before: np.ndarray, after: np.ndarray) -> float:
    """Returns the largest change of an entry, relative to its size or at least the median size.

    It goes entry by entry, so that one large value cannot hide how the small ones move.
    """
    is_finite = np.isfinite(before)
    if before.shape != after.shape or (is_finite != np.isfinite(after)).any():
        return np.inf
    before, after = before[is_finite], after[is_finite]
    size = np.maximum(np.abs(before), np.abs(after))
    typical_size = np.median(size[size > 0]) if size.any() else 1.0
    return float((np.abs(after - before) / np.maximum(size, typical_size)).max(initial=0))


def _movement(
    cases: Sequence[tuple[np.ndarray, np.ndarray]], tolerance: float, *, in_any_order: bool
) -> Movement:
    """Sums up the values before and after each gauge. `in_any_order` lets them trade places."""
    changes = []
    correlations = []
    top_changed = []
    for before, after in cases:
        change = _distance(before, after)
        if in_any_order:
            change = min(change, _distance(np.sort(before), np.sort(after)))
        changes.append(change)
        if change <= tolerance:  # Rounding may swap ties, which is no change of rank.
            correlations.append(1.0)
            top_changed.append(False)
        elif before.shape == after.shape:
            is_finite = np.isfinite(before) & np.isfinite(after)
            before, after = before[is_finite], after[is_finite]
            if len(set(before)) > 1 and len(set(after)) > 1:
                correlations.append(stats.spearmanr(before, after).statistic)
                top_changed.append(before.argmax() != after.argmax())
    return Movement(
        invariant=max(changes) <= tolerance,
        value_change=max(changes),
        rank_correlation=float(np.mean(correlations)) if correlations else np.nan,
        top_changed=float(np.mean(top_changed)) if top_changed else np.nan,
    )
