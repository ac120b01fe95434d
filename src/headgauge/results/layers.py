"""Builds and reads the `[layer][head]` tables in which results hold a value for each head."""

from collections.abc import Mapping, Sequence

import numpy as np

from headgauge.heads import Head, Layer

PerLayer = tuple[np.ndarray, ...]  # One array for each layer; head counts may differ.


def per_layer(layers: Sequence[Layer], values: Mapping[Head, float]) -> PerLayer:
    """Returns `values` as `[layer][head]`, with NaN for heads that have none."""
    return tuple(
        np.array([values.get(Head(i, h), np.nan) for h in range(layer.n_heads)], dtype=float)
        for i, layer in enumerate(layers)
    )


def value_of(values: PerLayer, head: Head) -> float:
    """Returns the entry of one head in a `[layer][head]` table."""
    return float(values[head.layer][head.number])


def measured(values: PerLayer) -> dict[Head, float]:
    """Returns the finite entries of a `[layer][head]` table, by head."""
    return {
        Head(i, h): float(value)
        for i, row in enumerate(values)
        for h, value in enumerate(row)
        if np.isfinite(value)
    }


def ranked(values: PerLayer) -> list[Head]:
    """Returns the heads with a finite value, largest first."""
    finite = measured(values)
    return sorted(finite, key=lambda head: -finite[head])
