"""Table files as people save them, read a record at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headgauge.data.sources.files import as_utf8
from headgauge.errors import HeadgaugeError, cause

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HEADER_LINES = 20
_LARGEST_DOCUMENT = 1 << 30
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class Record:
    """Cells as their source holds them, under the source's own column names."""

    where: str  # Such as "line 3 of a.csv".
    cells: Mapping[str, Any]


def plain_name(column: str) -> str:
    """A column's name without the case and spacing that do not tell it from another."""
    return re.sub(r"[\s_\-\ufeff]+", "", column).lower()


def read_records(path: Path, known: Set[str]) -> Iterator[Record]:
    """`known` holds the plain names by which a header line is recognised."""
    suffix = path.suffix.lower()
    with as_utf8(path):
        if suffix == ".parquet":
            yield from _parquet(path)
        elif suffix in _JSON_SUFFIXES:
            yield from _json_lines(path)
        else:
            yield from _delimited(path, known)


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise HeadgaugeError(f"{path} is not a readable Parquet file ({cause(error)}).") from error


def _parquet(path: Path) -> Iterator[Record]:
    with _parquet_file(path) as file:
        batches = file.iter_batches(batch_size=256)
        for number, cells in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield Record(f"row {number} of {path}", cells)


def parquet_features(path: Path) -> Mapping[str, Any]:
    """What the `datasets` library has stored about each column."""
    with _parquet_file(path) as file:
        stored = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}").decode()
    return _parse(stored, f"The metadata of {path}").get("info", {}).get("features") or {}


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise HeadgaugeError(f"{what} is nested too deeply to read.") from error
    except ValueError as error:
        raise HeadgaugeError(f"{what} is not one whole JSON object ({cause(error)}).") from error


def is_json_document(path: Path) -> bool:
    """Whether a file is one JSON value, not one on each line. People give both either name."""
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return False
    with as_utf8(path), path.open(encoding="utf-8-sig") as file:
        lines = [*itertools.islice(filter(None, map(str.strip, file)), 2)]
    if not lines or lines[0].startswith("[") or lines[0] == "{":
        return bool(lines)
    is_one_of_many = len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{")
    return path.suffix.lower() == ".json" and not is_one_of_many


def load_json(path: Path) -> Any:
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise HeadgaugeError(f"{path} is one JSON value of over 1 GB; save a row on each line.")
    with as_utf8(path):
        return _parse(path.read_text(encoding="utf-8-sig"), str(path))


def _json_lines(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            cells = _parse(line, f"Line {number} of {path}") if line.strip() else {}
            if not isinstance(cells, dict):
                raise HeadgaugeError(f"Line {number} of {path} is not one whole JSON object.")
            if cells:
                yield Record(f"line {number} of {path}", cells)


def _delimited(path: Path, known: Set[str]) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = list(itertools.islice(file, _HEADER_LINES))
        at, delimiter, header = _find_header(top, path, known)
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
                yield Record(f"line {line} of {path}", dict(zip(header, padded, strict=False)))
        except csv.Error as error:
            raise HeadgaugeError(f"After line {line}, {path} is malformed ({error}).") from error


def _find_header(top: list[str], path: Path, known: Set[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that show the most known names. Titles may stand above it."""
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
    best = max(candidates, key=lambda candidate: len(known & {*map(plain_name, candidate[2])}))
    if not known & {*map(plain_name, best[2])}:
        best = max(candidates[: len(delimiters)], key=lambda candidate: len(candidate[2]))
    names = [plain_name(name) for name in best[2]]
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
