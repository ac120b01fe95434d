"""Tables as people save them, read a row at a time into the columns that headgauge knows."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headgauge.data.dataset import DataOptions
from headgauge.data.text import as_utf8
from headgauge.errors import HeadgaugeError, cause, some

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_ALIASES = {
    "text": ("text", "sentence", "sentence1", "premise", "source", "transcription", "transcript"),
    "text_pair": ("textpair", "sentence2", "hypothesis", "target"),
    "label": ("label", "labels", "class"),
    "prompt": ("prompt",),
    "answer": ("answer",),
    "distractor": ("distractor",),
    "counterfactual": ("counterfactual",),
    "messages": ("messages",),
    "file_name": ("filename", "file"),
    "image": ("image", "img"),
}
_HEADER_LINES = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class Row:
    """Cells by canonical column name; an empty cell is None."""

    where: str
    cells: dict[str, Any]
    header: tuple[str, ...]  # The columns as the file names them.

    def text(self, column: str) -> str | None:
        value = self.cells.get(column)
        return None if value is None else str(value).replace("\r\n", "\n")


def _plain(name: object) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", str(name)).lower()


def _aliases(options: DataOptions) -> dict[str, tuple[str, ...]]:
    named = {"text": options.text_column, "label": options.label_column}
    taken = {_plain(name) for name in named.values() if name}
    free = {role: tuple(a for a in names if a not in taken) for role, names in _ALIASES.items()}
    return free | {role: (_plain(name),) for role, name in named.items() if name}


def _columns(header: tuple[str, ...], source: str, options: DataOptions) -> dict[str, str]:
    columns = {}
    for role, aliases in _aliases(options).items():
        alias = next((alias for alias in aliases if alias in map(_plain, header)), None)
        matches = [name for name in header if _plain(name) == alias]
        if len(matches) > 1:
            raise HeadgaugeError(f"{source} has two columns named {matches[0]!r}; rename one.")
        if matches:
            columns[role] = matches[0]
    return columns


def as_rows(
    records: Iterable[tuple[str, Mapping[str, Any]]], source: str, options: DataOptions
) -> Iterator[Row]:
    known: dict[tuple[str, ...], dict[str, str]] = {}
    for place, record in records:
        header = tuple(map(str, record))
        if header not in known:
            known[header] = _columns(header, source, options)
        cells = {role: _or_none(record[name]) for role, name in known[header].items()}
        yield Row(f"{place} of {source}", cells, header)


def _or_none(value: Any) -> Any:
    blank = isinstance(value, str) and not value.strip()
    return None if blank or (isinstance(value, float) and value != value) else value


def read_table(path: Path, options: DataOptions) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        records = _parquet(path)
    else:
        records = _json_lines(path) if suffix == ".jsonl" else _delimited(path, options)
    with as_utf8(path):
        yield from as_rows(records, str(path), options)


def _parquet(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield f"row {number}", record
    except pyarrow.ArrowException as error:
        raise HeadgaugeError(f"{path} is not a readable Parquet file ({cause(error)}).") from error


def _json_lines(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.strip() else {}
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise HeadgaugeError(f"Line {number} of {path} is not one whole JSON object.")
            if record:
                yield f"line {number}", record


def _delimited(path: Path, options: DataOptions) -> Iterator[tuple[str, Mapping[str, Any]]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = list(itertools.islice(file, _HEADER_LINES))
        at, delimiter, header = _find_header(top, path, options)
        lines = itertools.chain(top[at + 1 :], file)
        split = _tab_separated if delimiter == "\t" else _comma_separated
        line = at + 1
        try:
            for count, cells in split(lines, delimiter, len(header)):
                line = at + 1 + count
                if not any(cell.strip() for cell in cells):
                    continue
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise HeadgaugeError(
                        f"Line {line} of {path} has {len(cells)} cells under {len(header)} "
                        f"columns; put quotes around text that holds {delimiter!r}."
                    )
                padded = [*cells, *[""] * len(header)]
                yield f"line {line}", dict(zip(header, padded, strict=False))
        except csv.Error as error:
            raise HeadgaugeError(f"After line {line}, {path} is malformed ({error}).") from error


def _find_header(top: list[str], path: Path, options: DataOptions) -> tuple[int, str, list[str]]:
    """The line and the delimiter that show the most known names. Titles may stand above it."""
    known = {alias for aliases in _aliases(options).values() for alias in aliases}
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    candidates = [
        (
            at,
            delimiter,
            next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)),
        )
        for at, line in enumerate(top)
        for delimiter in delimiters
        if line.strip()
    ]
    if not candidates:
        raise HeadgaugeError(f"{path} is empty.")
    best = max(candidates, key=lambda found: len(known & {*map(_plain, found[2])}))
    if not known & {*map(_plain, best[2])}:
        best = max(candidates[: len(delimiters)], key=lambda found: len(found[2]))
    names = [_plain(name) for name in best[2]]
    if twice := [name for name in names if name in known and names.count(name) > 1]:
        raise HeadgaugeError(f"{path} has two columns named {twice[0]!r}; rename one.")
    return best


def _comma_separated(
    lines: Iterator[str], delimiter: str, _n_columns: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    return ((reader.line_num, cells) for cells in reader)


def _tab_separated(
    lines: Iterator[str], delimiter: str, n_columns: int
) -> Iterator[tuple[int, list[str]]]:
    """A quote is just a character in a TSV, unless it wraps a whole cell in the CSV way."""
    count = 0
    for line in lines:
        count += 1
        cells = line.rstrip("\r\n").split(delimiter)
        if line.strip() and len(cells) != n_columns and '"' in line:
            reader = csv.reader(itertools.chain([line], lines), delimiter=delimiter, strict=True)
            cells = next(reader)
            count += reader.line_num - 1
        else:
            cells = [c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in cells]
        yield count, cells


def no_such_column(row: Row, source: str, wanted: str, flag: str) -> HeadgaugeError:
    return HeadgaugeError(
        f"{source} has no column {wanted} (found: {some(row.header, 12)}); name one with {flag}."
    )
