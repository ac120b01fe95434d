"""Reads CSV and TSV files as people save them, a record at a time."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from headgauge.data.sources.files import utf8_lines
from headgauge.data.sources.records import ColumnHints, RawRecord, peek, plain_name
from headgauge.errors import HeadgaugeError

_HEADER_LINES = 20
_LONGEST_HEADER = 10_000  # In characters.
_LONGEST_CELL = 1 << 26  # In characters. A quote that is never closed is refused there.
_PADDING = " \t"
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class _Header(NamedTuple):
    line: int  # Counted from 1.
    delimiter: str
    names: list[str]


def delimited_records(path: Path, hints: ColumnHints) -> Iterator[RawRecord]:
    """Yields a record for each row below the header that is not empty."""
    top, lines = peek(utf8_lines(path, newline=""), _HEADER_LINES)
    header = _find_header(top, path, hints)
    body = itertools.islice(lines, header.line, None)
    split_row = _tab_separated if header.delimiter == "\t" else _comma_separated
    n_columns = len(header.names)
    line = header.line
    try:
        for first_line in body:
            n_lines, cells = split_row(first_line, body, header)
            line += n_lines
            if not any(cell.strip() for cell in cells):
                continue
            if any(cell.strip() for cell in cells[n_columns:]):
                raise HeadgaugeError(
                    f"Line {line} of {path} has {len(cells)} cells under {n_columns} columns; "
                    f"put quotes around text that holds {header.delimiter!r}."
                )
            named_cells = itertools.zip_longest(header.names, cells[:n_columns], fillvalue="")
            yield RawRecord(f"line {line} of {path}", dict(named_cells))
    except csv.Error as error:
        raise HeadgaugeError(f"After line {line}, {path} is malformed ({error}).") from error


def _find_header(top: list[str], path: Path, hints: ColumnHints) -> _Header:
    """Finds the line and the delimiter that show the most known names. Titles may stand above.

    Where no name is known, the header is the first line, split into as many names as it can be.
    """
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    candidates = []
    for number, line in enumerate(top, 1):
        if not line.strip():
            continue
        for delimiter in delimiters:
            rows = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
            candidates.append(_Header(number, delimiter, next(rows)))
    if not candidates:
        raise HeadgaugeError(f"{path} is empty.")
    header = max(candidates, key=lambda candidate: hints.count_known(candidate.names))
    if not hints.count_known(header.names):
        of_first_line = candidates[: len(delimiters)]
        header = max(of_first_line, key=lambda candidate: len(candidate.names))
    names = [plain_name(name) for name in header.names]
    for name in names:
        if name in hints.known and names.count(name) > 1:
            raise HeadgaugeError(f"{path} has two columns named {name!r}; rename one.")
    return header


def _comma_separated(line: str, rest: Iterator[str], header: _Header) -> tuple[int, list[str]]:
    """Returns the number of lines and the cells of the row that starts with `line`.

    Spaces around a cell are padding, unless they are inside its quotes.
    """
    row_lines = [line]

    def lines() -> Iterator[str]:
        yield line
        for next_line in rest:  # A quoted cell may go on over the next lines.
            row_lines.append(next_line)
            yield next_line

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        cells = next(reader)
    finally:
        csv.field_size_limit(usual_limit)
    row = "".join(row_lines)
    cells = [cell if _is_quoted(cell, row) else cell.strip(_PADDING) for cell in cells]
    return len(row_lines), [cell.replace("\r\n", "\n") for cell in cells]


def _is_quoted(cell: str, row: str) -> bool:
    return '"' + cell.replace('"', '""') + '"' in row


def _tab_separated(line: str, rest: Iterator[str], header: _Header) -> tuple[int, list[str]]:
    """Does the same for a TSV, in which a quote is a character unless it wraps a whole cell."""
    cells = [cell.strip(_PADDING) for cell in line.rstrip("\r\n").split("\t")]
    if len(cells) != len(header.names) and '"' in line:  # A quoted cell holds a tab or a line end.
        return _comma_separated(line, rest, header)
    return 1, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
