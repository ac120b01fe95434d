"""Ablates each head exactly, and builds the `Ablation` that results store."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headgauge.ablation.estimate import Estimate, as_damage, estimate
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals
from headgauge.errors import HeadgaugeError, short_list
from headgauge.heads import Head, head_names
from headgauge.results.ablation import Ablation
from headgauge.results.layers import PerLayer, per_layer, ranked


def damage(engine: Engine, totals: Totals, metric: int = 0) -> np.ndarray:
    """Returns the change in one of the engine's metrics, signed so that worse is positive."""
    return as_damage(engine.metrics[metric].info, totals.change)


def check_reached(engine: Engine, heads: Sequence[Head]) -> None:
    """Refuses heads that the data never runs, since their damage would read as zero."""
    unreached = [head for head in heads if head.layer not in engine.checked.reached]
    if unreached:
        names = short_list(head_names(engine.model.layers, unreached))
        raise HeadgaugeError(
            f"This data does not pass through {names}. Choose other heads, or give data that "
            "the model sends through their layers."
        )


def sweep(engine: Engine, heads: Sequence[Head]) -> Totals:
    """Ablates each head alone on all the data, and returns totals as (head, metric, mask)."""
    check_reached(engine, heads)
    return engine.measure([(head,) for head in heads], "Ablation")


def by_layer(engine: Engine, heads: Sequence[Head], values: np.ndarray) -> PerLayer:
    """Lays out one value for each of `heads` as results store them, with NaN for other heads."""
    return per_layer(engine.model.layers, dict(zip(heads, values, strict=True)))


def summarise(
    engine: Engine, heads: Sequence[Head], totals: Totals, damages: Estimate | None = None
) -> Ablation:
    """Builds the result from totals as (head, metric), which give the `damages` by default."""
    layers = engine.model.layers
    main = totals[:, 0]
    damages = damages or estimate(engine.metrics[0].info, main)
    delta = by_layer(engine, heads, damages.delta)
    fullest = int(main.n_scored.argmax())  # The head that was scored on the most data.
    n_scored = int(main.n_scored[fullest])
    non_finite = [heads[i] for i in np.flatnonzero(np.isnan(damages.delta)).tolist()]
    ablation = Ablation(
        metric=engine.metrics[0].info,
        mode=engine.mode,
        baseline=float(main.baseline[fullest]),
        delta=delta,
        low=by_layer(engine, heads, damages.low),
        high=by_layer(engine, heads, damages.high),
        n=by_layer(engine, heads, main.n_examples),
        n_scored=n_scored,
        ranking=head_names(layers, ranked(delta)),
        resampled_from=engine.resampled_from,
        runner=engine.runner.name,
        check_error=engine.checked.error,
        non_finite=head_names(layers, non_finite) if n_scored else (),
    )
    if len(engine.metrics) == 1:
        return ablation
    accuracy = totals[:, 1]  # A second metric is always a classifier's accuracy.
    return replace(
        ablation,
        accuracy=float(accuracy.baseline[fullest]),
        accuracy_delta=by_layer(engine, heads, damage(engine, accuracy, 1)),
    )
