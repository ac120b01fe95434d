"""Reads a raw table into typed rows, in one pass. Whatever is skipped is counted.

What the columns mean is up to a `TableReader`, so nothing here depends on the model's task.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from headgauge.batch import InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.options import MAX_EXAMPLES, DataOptions
from headgauge.data.sampling import take
from headgauge.data.sources.records import RawRecord, RawTable, peek
from headgauge.data.tables.cells import is_prose, mended
from headgauge.data.tables.columns import Columns
from headgauge.data.tables.labels import LabelColumn, LabelReader
from headgauge.data.tables.rows import RoleCells, Row, Skipped
from headgauge.errors import HeadgaugeError, short_list
from headgauge.spelling import option

_RECORDS_INSPECTED = 50
# A stream may never end, so a sample is drawn from so many of its first rows.
_STREAMED_TEXTS, _STREAMED_MEDIA = 50_000, 2_000


@dataclass(kw_only=True, eq=False)
class TypedTable:
    """Holds the rows that a run uses, and what a user is told about how they were read."""

    source: str
    rows: list[Row] = field(default_factory=list)
    # How many rows something happened to, by the words that complete "3 rows were".
    row_counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Says which roles are read from a table, and how they become rows and then examples."""

    needed: tuple[str, ...]  # A row that lacks one of these roles is skipped.
    optional: tuple[str, ...] = ()
    read_row: Callable[[RoleCells], Row]
    read_labels: LabelReader | None = None  # It is None where the rows have no targets.
    build_examples: Callable[[TypedTable, InputSpec, DataOptions], Examples]
    grouped_by: str | None = None  # A sample keeps the rows together that agree in this role.
    unreported: tuple[str, ...] = ()  # The roles that the results do not list.
    # Ends the note on columns of text that are not read. Without it, there is no such note.
    unread_text_advice: Callable[[Sequence[str]], str] | None = None
    notes: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return (*self.needed, *self.optional)


class TableReader(Protocol):
    """Decides what a table means to one model."""

    spec: InputSpec
    options: DataOptions

    def flatten(self, records: Iterable[RawRecord]) -> Iterator[RawRecord]:
        """Yields one flat record for each example."""

    def match_columns(self, record: RawRecord, table: RawTable) -> Columns:
        """Finds the column of `record` for each role that has one."""

    def choose_schema(self, columns: Columns) -> Schema:
        """Chooses how to read a table with these columns, or refuses it."""


def read_table(table: RawTable, reader: TableReader) -> Examples:
    """Turns a table into examples. The fullest of its first records decides how."""
    options = reader.options
    first_records, records = peek(reader.flatten(table.records), _RECORDS_INSPECTED)
    if not first_records:
        raise HeadgaugeError(f"{table.source} has no rows.")
    fullest = max(first_records, key=lambda record: len(record.cells))
    usual_columns = reader.match_columns(fullest, table)
    schema = reader.choose_schema(usual_columns)

    headers = _Headers(reader, usual_columns, schema)
    typed = TypedTable(source=table.source, notes=[*schema.notes, *table.notes])
    if table.is_stream and options.limit:
        reach = _STREAMED_MEDIA if "image" in schema.roles else _STREAMED_TEXTS
        records = _start_of_stream(records, max(reach, options.limit), typed)
    filled = _filled_records(records, headers, schema, typed)
    # Sorting needs every label, so the sample is then drawn only after they are read.
    n_to_read = None if options.labels == "sorted" else options.limit
    sample = take(filled, n_to_read, options.seed, partial(_group_of, schema))
    _read_rows(sample, headers, schema, typed)
    columns = headers.columns_by_role()
    if schema.read_labels and typed.rows:
        declared_names = table.class_names.get(columns["label"])
        if not _add_targets(typed, schema.read_labels, declared_names, reader):
            typed.notes.append(
                f"No row has a label: every cell of {columns['label']!r} stands for none, as -1 "
                "does."
            )
            del columns["label"]
    rows = take(typed.rows, options.limit, options.seed)
    typed.rows = [replace(row, number=number) for number, row in enumerate(rows)]
    unused = headers.unused_columns(columns.keys())
    if schema.unread_text_advice and "text_pair" not in columns:
        typed.notes += _unread_text_notes(unused, first_records, schema.unread_text_advice)

    examples = schema.build_examples(typed, reader.spec, options)
    return replace(
        examples.noting(*typed.notes),
        columns={role: mended(columns[role]) for role in columns if role not in schema.unreported},
        unused_columns=tuple(mended(column) for column in unused if column.strip()),
    )


class _Headers:
    """Matches columns once for each header. Records of JSON and of lists can differ in keys."""

    def __init__(self, reader: TableReader, usual_columns: Columns, schema: Schema) -> None:
        self.usual_columns = usual_columns
        self._reader = reader
        self._roles = schema.roles
        self._columns_by_header: dict[tuple[str, ...], dict[str, str]] = {}

    def columns_of(self, record: RawRecord) -> dict[str, str]:
        """Returns the record's column for each of the schema's roles that it has."""
        header = tuple(record.cells)
        if header not in self._columns_by_header:
            columns = self.usual_columns
            if not record.cells.keys() <= columns.cells.keys():
                columns = self._reader.match_columns(record, columns.table)
            present = [role for role in self._roles if columns.by_role.get(role) in header]
            self._columns_by_header[header] = {role: columns.by_role[role] for role in present}
        return self._columns_by_header[header]

    def columns_by_role(self) -> dict[str, str]:
        """Returns the column of each role. Where headers differ, the earliest one counts."""
        by_role: dict[str, str] = {}
        for columns in reversed(self._columns_by_header.values()):
            by_role |= columns
        return by_role

    def unused_columns(self, used_roles: Iterable[str]) -> list[str]:
        """Returns the columns that play none of `used_roles` under any header."""
        all_columns: dict[str, None] = {}
        used_columns: set[str] = set()
        for header, columns in self._columns_by_header.items():
            all_columns |= dict.fromkeys(header)
            used_columns.update(columns[role] for role in used_roles if role in columns)
        return [column for column in all_columns if column not in used_columns]


def _start_of_stream(
    records: Iterator[RawRecord], count: int, typed: TypedTable
) -> Iterator[RawRecord]:
    """Yields the first `count` records, and adds a note if there are more."""
    yield from itertools.islice(records, count)
    if next(records, None):
        typed.notes.append(
            f"The examples are drawn from the first {count:,} rows of {typed.source}, which is a "
            "stream. If it is sorted, shuffle it first."
        )


def _filled_records(
    records: Iterable[RawRecord], headers: _Headers, schema: Schema, typed: TypedTable
) -> Iterator[RoleCells]:
    """Yields the cells of each record that has all the needed ones, and counts the others."""
    for record in records:
        cells = RoleCells(record, headers.columns_of(record), headers.usual_columns.table)
        try:
            cells.require(schema.needed)
        except Skipped as reason:
            typed.row_counts[f"skipped {reason}"] += 1
        else:
            yield cells


def _group_of(schema: Schema, cells: RoleCells) -> str | None:
    return cells.text(schema.grouped_by) if schema.grouped_by else None


def _read_rows(
    records: Iterable[RoleCells], headers: _Headers, schema: Schema, typed: TypedTable
) -> None:
    """Adds a row to `typed` for each record that gives one."""
    holds_pairs = "text_pair" in schema.roles and headers.usual_columns.has("text_pair")
    for cells in records:
        try:
            row = schema.read_row(cells)
        except Skipped as reason:
            typed.row_counts[f"skipped {reason}"] += 1
            continue
        typed.rows.append(row)
        typed.row_counts.update(sorted(cells.remarks))
        if holds_pairs and not row.text_pair:
            typed.row_counts["read without a second text"] += 1
        check_size(len(typed.rows), typed.source)


def check_size(n_rows: int, source: str) -> None:
    """Refuses more rows than one run should hold in memory."""
    if n_rows > MAX_EXAMPLES:
        raise HeadgaugeError(
            f"There are over {MAX_EXAMPLES:,} rows in {source}; take some with {option('batches')}."
        )


def _add_targets(
    typed: TypedTable,
    read_labels: LabelReader,
    declared_names: Sequence[str] | None,
    reader: TableReader,
) -> bool:
    """Gives each row its target, skips rows without one, and returns whether any row has one.

    If none has, the data is unlabelled, and every row stays.
    """
    column = LabelColumn(
        labels=[row.label for row in typed.rows],
        declared_names=declared_names,
        source=typed.source,
        spec=reader.spec,
        options=reader.options,
    )
    targets = read_labels(column)
    typed.notes += column.notes
    labelled = [
        replace(row, target=target)
        for row, target in zip(typed.rows, targets, strict=True)
        if target is not None
    ]
    if not labelled:
        return False
    typed.row_counts["skipped for lack of a label"] += len(typed.rows) - len(labelled)
    typed.rows = labelled
    return True


def _unread_text_notes(
    unused: Sequence[str], records: Sequence[RawRecord], advice: Callable[[Sequence[str]], str]
) -> list[str]:
    unread = [name for name in unused if any(is_prose(r.cells.get(name)) for r in records)]
    if not unread:
        return []
    return [
        f"The model does not see the text in {short_list(map(repr, unread))}; {advice(unread)}."
    ]


def count_notes(row_counts: Mapping[str, int]) -> list[str]:
    """Returns a sentence for each count above zero, such as "2 rows were cut to 64 tokens"."""
    notes = []
    for what_happened, count in row_counts.items():
        if count:
            rows_were = "row was" if count == 1 else "rows were"
            notes.append(f"{count:,} {rows_were} {what_happened}.")
    return notes
