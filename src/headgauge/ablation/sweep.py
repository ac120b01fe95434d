"""One exact ablation for each head, and the results made of such totals."""

from collections.abc import Mapping, Sequence

import numpy as np

from headgauge.ablation.estimate import Estimate, estimate
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals
from headgauge.errors import HeadgaugeError, some
from headgauge.heads import Head, head_names
from headgauge.results.ablation import Ablation
from headgauge.results.layers import PerLayer, per_layer, ranked


def damage(engine: Engine, totals: Totals, metric: int = 0) -> np.ndarray:
    """The change in a metric, signed so that worse is positive."""
    return estimate(engine.metrics[metric].info, totals).delta


def check_reached(engine: Engine, heads: Sequence[Head]) -> None:
    if idle := [head for head in heads if head.layer not in engine.checked.reached]:
        names = some(head_names(engine.model.layers, idle))
        raise HeadgaugeError(f"This data does not pass through {names}.")


def sweep(engine: Engine, heads: Sequence[Head], label: str = "Ablation") -> Totals:
    """As (head, metric, mask)."""
    check_reached(engine, heads)
    return engine.measure([(head,) for head in heads], label)


def summarise(
    engine: Engine, heads: Sequence[Head], totals: Totals, found: Estimate | None = None
) -> Ablation:
    """`totals` are as (head, metric). They give the damage, unless it was `found` otherwise."""
    layers, main = engine.model.layers, totals[:, 0]

    def table(values: np.ndarray) -> PerLayer:
        return per_layer(layers, dict(zip(heads, values, strict=True)))

    found = found or estimate(engine.metrics[0].info, main)
    delta, fullest = found.delta, int(main.n_scored.argmax())
    failed = [head for head, value in zip(heads, delta, strict=True) if np.isnan(value)]
    beside: Mapping[str, object] = {}
    if len(engine.metrics) > 1:
        accuracy = totals[:, 1]
        beside = {
            "accuracy": float(accuracy.baseline[fullest]),
            "accuracy_delta": table(damage(engine, accuracy, 1)),
        }
    return Ablation(
        metric=engine.metrics[0].info,
        mode=engine.mode,
        baseline=float(main.baseline[fullest]),
        delta=table(delta),
        low=table(found.low),
        high=table(found.high),
        n=table(main.n_examples),
        n_scored=int(main.n_scored[fullest]),
        ranking=head_names(layers, ranked(table(delta))),
        resampled_from=engine.resampled_from,
        runner=engine.runner.name,
        check_error=engine.checked.error,
        non_finite=head_names(layers, failed) if main.n_scored[fullest] else (),
        **beside,  # type: ignore[arg-type]
    )
