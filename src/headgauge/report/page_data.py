"""Gathers the data that the page's scripts draw from, in a form that JSON can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headgauge.heads import Head
from headgauge.report.command import follow_up
from headgauge.report.scale import DIVERGING, ColourScale
from headgauge.report.terms import meaning
from headgauge.report.words import decimals, number
from headgauge.results.circuits import Edge
from headgauge.results.codec import encode
from headgauge.results.columns import HeadColumn, roles_by_head
from headgauge.results.layers import value_of
from headgauge.results.probes import PatternExample
from headgauge.results.results import Sections


def script_data(results: Sections, head_columns: Sequence[HeadColumn]) -> dict[str, Any]:
    """Returns what `report.js` and `circuit.js` know as `data`."""
    grades = results.role_grades or {}
    edges = results.circuit.edges if results.circuit else ()
    matches = results.comparison.matches if results.comparison else ()
    return {
        "layers": [
            {"name": layer.name, "removed": layer.removed, "nHeads": layer.n_heads}
            for layer in results.layers
        ],
        "columns": [_column_data(column) for column in head_columns],
        "colours": DIVERGING,
        "roles": roles_by_head(results.roles.items() if results.roles else ()),
        "partialRoles": roles_by_head((role, grade.partly) for role, grade in grades.items()),
        "nearest": results.redundancy.nearest if results.redundancy else {},
        "explained": list(results.explanations or ()),
        # The script puts the name of the chosen head in the place of HEAD.
        "commands": {name: follow_up(results, name, "HEAD") for name in ("explain", "trace")},
        "edges": [_edge_data(edge) for edge in edges if np.isfinite(edge.best)],
        "pruned": results.pruning.removed if results.pruning else (),
        "matches": {match.a: match.b for match in matches},
        "nExamples": encode(results.ablation.n) if results.ablation else None,
        "patterns": {
            example.layer: _pattern_data(example) for example in results.pattern_examples or ()
        },
    }


def _column_data(column: HeadColumn) -> dict[str, Any]:
    scale = ColourScale.of(column)
    heads_by_layer = [
        [Head(layer, head_number) for head_number in range(len(row))]
        for layer, row in enumerate(column.values)
    ]
    return {
        "title": column.title,
        "unit": column.unit,
        "movedBy": column.moved_by,
        "meaning": meaning(column.key),
        "values": encode(column.values),
        "texts": [[_value_texts(column, head) for head in heads] for heads in heads_by_layer],
        "nExact": encode(column.n_exact),
        "shades": encode([scale.shades(row) for row in column.values]),
        "noisy": [
            [head.number for head in heads if column.within_noise(head)] for heads in heads_by_layer
        ],
        "legend": [(shade, scale.value_at(shade)) for shade in scale.legend_shades],
        "logarithmic": scale.knee is not None,
    }


def _value_texts(column: HeadColumn, head: Head) -> list[str]:
    """Writes a head's value and then the ends of any interval, rounded as in the findings."""
    value = value_of(column.values, head)
    if column.low and column.high:
        low, high = value_of(column.low, head), value_of(column.high, head)
        if np.isfinite([low, high]).all():
            return [number(amount, decimals(low, high)) for amount in (value, low, high)]
    return [number(value)]


def _edge_data(edge: Edge) -> list[Any]:
    """Returns an edge as a list, since keys would be repeated for thousands of edges."""
    is_exact = edge.delta is not None
    text = number(edge.best, decimals(edge.low, edge.high))
    return [edge.source, edge.target, edge.input, edge.best, is_exact, text]


def _pattern_data(example: PatternExample) -> dict[str, Any]:
    """Returns a layer's attention in whole percent, which keeps the page small."""
    percentages = np.nan_to_num(example.weights * 100).round().astype(int)
    return encode(example) | {"weights": percentages.tolist()}
