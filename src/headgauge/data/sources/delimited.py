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
_LONGEST_HEADER = 10_000  # In characters. The csv module refuses much longer cells.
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
    split_rows = _tab_separated if header.delimiter == "\t" else _comma_separated
    n_columns = len(header.names)
    line = header.line
    try:
        for n_lines_read, cells in split_rows(body, header):
            line = header.line + n_lines_read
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


def _comma_separated(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of lines read so far and the cells, for each row of a CSV."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        yield reader.line_num, cells


def _tab_separated(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of lines read so far and the cells, for each row of a TSV.

    A quote is just a character in a TSV, unless it wraps a whole cell in the CSV way.
    """
    n_lines_read = 0
    for line in lines:
        cells = line.rstrip("\r\n").split("\t")
        if len(cells) != len(header.names) and '"' in line:
            # A quoted cell may hold tabs, and may go on over the next lines.
            reader = csv.reader(itertools.chain([line], lines), delimiter="\t", strict=True)
            cells = next(reader)
            n_lines_read += reader.line_num
        else:
            cells = [_unquoted(cell) for cell in cells]
            n_lines_read += 1
        yield n_lines_read, cells


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell
