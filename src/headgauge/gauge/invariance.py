"""Putting any measure through every kind of gauge."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats

from headgauge.errors import HeadgaugeError, Unsupported, cause
from headgauge.gauge.kinds import Drawer, Gauges, applied, not_a_gauge, run_gauged
from headgauge.models.attached.model import Attached
from headgauge.models.attached.norms import input_norm
from headgauge.results.gauge import Invariance, Movement
from headgauge.tolerances import relative_error

_MAX_CONDITION = 30
Values = list[np.ndarray]  # One for each layer, or one for the whole model.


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
    def of_layers(gauges: Gauges) -> Values:
        found = []
        for position in positions:
            site = model.sites[position]
            with model.evaluating():
                weights = site.read().to(torch.float64, "cpu")
                norm = input_norm(model, site) if fold_norms else None
            if position in gauges:
                gauge = gauges[position]()
                weights = gauge.weights(weights)
                norm = norm.times(gauge.on_input) if norm and gauge.on_input is not None else norm
            found.append(_numbers(measure(norm.folded(weights) if norm else weights)))
        return found

    def of_model(gauges: Gauges) -> Values:
        for position in positions:  # Else it would read the same tensors under every gauge.
            for projection in model.sites[position].projections:
                projection.require_plain()
        with model.evaluating(), applied(model, gauges, model.dtype, lazily=False):
            return [_numbers(measure(model.module))]

    name = getattr(measure, "__name__", type(measure).__name__)
    ways = {"layer": of_layers, "model": of_model}
    evaluate, before = _first_that_works({of: ways[of]} if of else ways, name)
    if not any(np.isfinite(values).any() for values in before):
        raise HeadgaugeError(f"{name} returned no finite number, so there is nothing to check.")
    if any(_distance(a, b) > tolerance for a, b in zip(before, evaluate({}), strict=True)):
        raise HeadgaugeError(f"{name} differs from call to call on the same weights; seed it.")
    moved, skipped = {}, {}
    dtype = torch.promote_types(model.dtype, torch.float32)
    intact = run_gauged(model, {}, dtype)
    for kind in kinds:
        try:
            drawer = Drawer(model, kind, positions, seed=seed, max_condition=_MAX_CONDITION)
            error = relative_error(run_gauged(model, drawer.all(), dtype), intact)
            if not error < 1e-3:
                raise not_a_gauge(kind, error)
        except Unsupported as reason:
            skipped[kind] = str(reason)
            continue
        afters = [evaluate(drawer.all(draw)) for draw in range(draws)]
        cases = [pair for after in afters for pair in zip(before, after, strict=True)]
        moved[kind] = _movement(cases, tolerance, renamed=kind == "permutation")
    if not moved:
        raise Unsupported(" ".join(dict.fromkeys(skipped.values())))
    return Invariance(measure=name, kinds=moved, skipped=skipped, tolerance=tolerance)


def _first_that_works(
    ways: Mapping[str, Callable[[Gauges], Values]], name: str
) -> tuple[Callable[[Gauges], Values], Values]:
    failures = []
    for of, way in ways.items():
        try:
            return way, way({})
        except (AttributeError, TypeError) as error:
            if len(ways) == 1:
                raise
            failures.append(f"given a {of}: {cause(error)}")
    raise HeadgaugeError(
        f"{name} takes neither a layer's weights nor the model ({'; '.join(failures)})."
    )


def _numbers(value: Any) -> np.ndarray:
    """Any nest of tensors, arrays, lists and dicts, flattened."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Iterable) and not isinstance(value, np.ndarray | str):
        return np.concatenate([np.empty(0), *map(_numbers, value)])
    try:
        return np.array(value, dtype=float).ravel()
    except (TypeError, ValueError) as error:
        raise HeadgaugeError(f"A measure returns numbers, not {value!r:.60}.") from error


def _distance(before: np.ndarray, after: np.ndarray) -> float:
    known = np.isfinite(before)
    if before.shape != after.shape or (known != np.isfinite(after)).any():
        return np.inf
    before, after = before[known], after[known]
    # Entry by entry, so that one large value cannot hide how the small ones move.
    size = np.maximum(np.abs(before), np.abs(after))
    typical = np.median(size[size > 0]) if size.any() else 1.0
    return float((np.abs(after - before) / np.maximum(size, typical)).max(initial=0))


def _movement(
    cases: Sequence[tuple[np.ndarray, np.ndarray]], tolerance: float, *, renamed: bool
) -> Movement:
    changes, correlations, tops = [], [], []
    for before, after in cases:
        change = _distance(before, after)
        if renamed:  # The same values under other names have not moved.
            change = min(change, _distance(np.sort(before), np.sort(after)))
        changes.append(change)
        known = np.isfinite(before) & np.isfinite(after) if before.shape == after.shape else []
        before, after = before[known], after[known]
        if change <= tolerance:  # Rounding may swap ties, which is no change of rank.
            correlations.append(1.0)
            tops.append(False)
        elif len(set(before)) > 1 and len(set(after)) > 1:
            correlations.append(stats.spearmanr(before, after).statistic)
            tops.append(before.argmax() != after.argmax())
    return Movement(
        invariant=max(changes) <= tolerance,
        value_change=max(changes),
        rank_correlation=float(np.mean(correlations)) if correlations else np.nan,
        top_changed=float(np.mean(tops)) if tops else np.nan,
    )
