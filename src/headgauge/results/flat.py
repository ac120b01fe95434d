"""Lays results flat: as a table with a row for each head, or as one number under each name."""

import csv
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

from headgauge.heads import Head, head_name
from headgauge.results.columns import columns, numeric_columns, roles_by_head
from headgauge.results.layers import PerLayer, measured, value_of
from headgauge.results.results import Sections

if TYPE_CHECKING:
    import pandas as pd


def to_frame(results: Sections) -> "pd.DataFrame":
    """Returns the content of `heads.csv` as a data frame."""
    import pandas as pd

    return pd.DataFrame(_all_rows(results))


def to_csv(results: Sections) -> str:
    """Returns the text of `heads.csv`."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(csv_cells(results))
    return text.getvalue()


def csv_cells(results: Sections) -> list[list[Any]]:
    """Returns the cells of `heads.csv`, line by line."""
    rows = _all_rows(results)
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    return [[_csv_cell(cell) for cell in line] for line in lines]


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    if isinstance(value, float) and math.isnan(value):
        return ""
    return value


def _all_rows(results: Sections) -> list[dict[str, Any]]:
    """Returns a row for each head or, for a training run, for each head at each step."""
    series = results.series
    if not series:
        roles = dict(results.roles.items()) if results.roles else {}
        return list(_head_rows(results, numeric_columns(results), roles))
    rows = []
    for index, step in enumerate(series.steps):
        numbers = {key: by_step[index] for key, by_step in series.measures.items()}
        for row in _head_rows(results, numbers, series.roles[index]):
            before_step = {key: row[key] for key in ("head", "stack", "layer")}
            rows.append(before_step | {"step": step} | row)
    return rows


def _head_rows(
    results: Sections,
    numbers: Mapping[str, PerLayer],
    heads_by_role: Mapping[str, tuple[str, ...]],
) -> Iterator[dict[str, Any]]:
    """Yields a row for each head, also for those that were removed before this run."""
    removed_by_this_run = set(results.pruning.removed if results.pruning else ())
    roles = roles_by_head(heads_by_role.items())
    matches = results.comparison.matches if results.comparison else ()
    partners = {match.a: match.b for match in matches}
    for position, layer in enumerate(results.layers):
        for number in range(layer.n_heads):
            head = Head(position, number)
            name = head_name(results.layers, head)
            is_absent = number in layer.removed
            row: dict[str, Any] = {
                "head": name,
                "stack": layer.stack,
                "layer": layer.index,
                "number": number,
                "kv_head": layer.kv_head_of[number],
                "removed": is_absent or name in removed_by_this_run,
            }
            for key, values in numbers.items():
                value = math.nan if is_absent else value_of(values, head)
                row[key] = (value == 1) if key.endswith("within_noise") else value
            if heads_by_role:
                row["roles"] = " ".join(roles.get(name, ()))
            if results.comparison:
                row["match"] = partners.get(name, "")
            if results.run.random_weights:
                row["note"] = "The weights are random: this only shows that the code runs."
            yield row


def scalars(results: Sections) -> dict[str, float]:
    """Returns each single number under its path, and each head's numbers as `COLUMN/HEAD`."""
    numbers = dict(_numbers_under("", results))
    for column in columns(results):
        column_name = column.key.removeprefix("pattern.")
        for head, value in measured(column.values).items():
            numbers[f"{column_name}/{head_name(results.layers, head)}"] = value
    return numbers


def _numbers_under(path: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yields the path and value of each finite number in nested results, but not in their lists."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key != "run":  # It holds settings and times, and no measurements.
                yield from _numbers_under(f"{path}/{key}".lstrip("/"), item)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield path, float(value)
