"""Reads tables that are saved as JSON, with a row on each line or as one value."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from headgauge.data.sources.files import read_utf8, utf8_lines
from headgauge.data.sources.hub import usual_split
from headgauge.data.sources.records import (
    ColumnHints,
    RawRecord,
    RawTable,
    numbered_table,
    rows_of_dict,
)
from headgauge.errors import HeadgaugeError, first_line

_LARGEST_DOCUMENT = 1 << 30


def json_table(path: Path, hints: ColumnHints) -> RawTable:
    """Opens a JSON file of either kind, since people give both kinds either suffix."""
    if not _is_one_value(path):
        return RawTable(source=str(path), records=_line_records(path))
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise HeadgaugeError(f"{path} is one JSON value of over 1 GB; save a row on each line.")
    return _document_table(parse_json(read_utf8(path), str(path)), str(path), hints)


def parse_json(text: str, origin: str) -> Any:
    """Parses JSON. A refusal starts with `origin`, such as "Line 3 of a.jsonl"."""
    try:
        return json.loads(text)
    except RecursionError as error:
        raise HeadgaugeError(f"{origin} is nested too deeply to read.") from error
    except ValueError as error:
        raise HeadgaugeError(
            f"{origin} is not one whole JSON object ({first_line(error)})."
        ) from error


def _is_one_value(path: Path) -> bool:
    """Tells from its first two lines whether a file is one JSON value, or has one on each line."""
    filled_lines = (line.strip() for line in utf8_lines(path) if line.strip())
    lines = list(itertools.islice(filled_lines, 2))
    if not lines:
        return False
    if lines[0].startswith("[") or lines[0] == "{":
        return True
    has_second_row = len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{")
    return path.suffix.lower() == ".json" and not has_second_row


def _line_records(path: Path) -> Iterator[RawRecord]:
    for number, line in enumerate(utf8_lines(path), 1):
        if not line.strip():
            continue
        cells = parse_json(line, f"Line {number} of {path}")
        if not isinstance(cells, dict):
            raise HeadgaugeError(f"Line {number} of {path} is not one whole JSON object.")
        if cells:
            yield RawRecord(f"line {number} of {path}", cells)


def _document_table(document: Any, source: str, hints: ColumnHints) -> RawTable:
    """Finds the rows in a JSON value: a list, bare or under a key; a dict of columns; one row."""
    if not isinstance(document, dict):
        items = document if isinstance(document, list) else [document]
        rows = [{"text": item} if isinstance(item, str) else item for item in items]
        return numbered_table(rows, source)

    if "columns" in document and isinstance(document.get("data"), list):  # pandas' "split".
        header = document["columns"]
        rows = [dict(zip(header, cells, strict=False)) for cells in document["data"]]
        return numbered_table(rows, source)

    keys_are_columns = hints.count_known(document) > 0
    if document and all(isinstance(value, dict) for value in document.values()):
        if keys_are_columns:
            return numbered_table(_rows_of_indexed_columns(document), source)
        return numbered_table(document.values(), source)  # Each row stands under its id.

    splits = [key for key, value in document.items() if _is_list_of_rows(value)]
    if splits and not keys_are_columns:
        split, notes = usual_split(splits)
        return replace(numbered_table(document[split], source), notes=notes)
    return numbered_table(rows_of_dict(document, source, hints), source)


def _rows_of_indexed_columns(columns: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the rows of `{column: {index: cell}}`, which pandas writes by default."""
    for index in dict.fromkeys(itertools.chain(*columns.values())):
        yield {name: column.get(index) for name, column in columns.items()}


def _is_list_of_rows(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)
