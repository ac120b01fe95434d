"""Gathers the data that the page's scripts draw from, in a form that JSON can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headgauge.heads import Head
from headgauge.report.charts.heads import intact_metric
from headgauge.report.circuit_data import circuit_data
from headgauge.report.command import follow_up
from headgauge.report.scale import DIVERGING, ColourScale
from headgauge.report.terms import gauge_remark, meaning
from headgauge.report.words import decimals, number
from headgauge.results.codec import encode
from headgauge.results.columns import HeadColumn, roles_by_head
from headgauge.results.flat import csv_cells
from headgauge.results.layers import value_of
from headgauge.results.probes import PatternExample
from headgauge.results.results import Sections

_PLACES_OF_A_SHARE = 4


def script_data(results: Sections, head_columns: Sequence[HeadColumn]) -> dict[str, Any]:
    """Returns what the page's scripts know as `data`."""
    grades = results.role_grades or {}
    matches = results.comparison.matches if results.comparison else ()
    return {
        "layers": [
            {"name": layer.name, "removed": layer.removed, "nHeads": layer.n_heads}
            for layer in results.layers
        ],
        "columns": [_column_data(column) for column in head_columns],
        "model": results.run.model,
        "colours": DIVERGING,
        "csv": [[_short(cell) for cell in line] for line in csv_cells(results)],
        "series": _series_data(results, head_columns),
        "circuit": circuit_data(results),
        "roles": roles_by_head(results.roles.items() if results.roles else ()),
        "partialRoles": roles_by_head((role, grade.partly) for role, grade in grades.items()),
        "nearest": results.redundancy.nearest if results.redundancy else {},
        "explained": list(results.explanations or ()),
        # The script puts the name of the chosen head in the place of HEAD.
        "commands": {name: follow_up(results, name, "HEAD") for name in ("explain", "trace")},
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
        "key": column.key,
        "prefix": column.prefix,
        "title": column.title,
        "unit": column.unit,
        "canMislead": column.can_mislead,
        "gaugeRemark": gauge_remark(column),
        "meaning": meaning(column.key),
        "values": encode(column.values),
        "texts": [[_value_texts(column, head) for head in heads] for heads in heads_by_layer],
        "nExact": encode(column.n_exact),
        "shades": encode([scale.shades(row) for row in column.values]),
        "noisy": [
            [head.number for head in heads if column.within_noise(head)] for heads in heads_by_layer
        ],
        "legend": [(entry.shade, entry.label) for entry in scale.legend],
        "logarithmic": scale.knee is not None,
    }


def _value_texts(column: HeadColumn, head: Head) -> list[str]:
    """Writes a head's value and then the ends of any interval, rounded as in the findings."""
    value = value_of(column.values, head)
    if column.low and column.high:
        low, high = value_of(column.low, head), value_of(column.high, head)
        if np.isfinite([low, high]).all():
            places = decimals(low, high)
            if column.key.startswith("pattern."):  # A share of 1e-20 is none.
                places = min(places or _PLACES_OF_A_SHARE, _PLACES_OF_A_SHARE)
            return [number(amount, places) for amount in (value, low, high)]
    return [number(value)]


def _short(cell: Any) -> str:
    """Writes a cell of the table, with a number to the seven digits that float32 has."""
    return f"{cell:.7g}" if isinstance(cell, float) else str(cell)


def _series_data(results: Sections, head_columns: Sequence[HeadColumn]) -> dict[str, Any] | None:
    """Returns the steps, and the intact model's course on the data of each measure."""
    if not results.series:
        return None
    intact = {column.key: encode(intact_metric(results, column)) for column in head_columns}
    return {"steps": results.series.steps, "intact": intact}


def _pattern_data(example: PatternExample) -> dict[str, Any]:
    """Returns a layer's attention in whole percent, which keeps the page small."""
    percentages = np.nan_to_num(example.weights * 100).round().astype(int)
    return encode(example) | {"weights": percentages.tolist()}
