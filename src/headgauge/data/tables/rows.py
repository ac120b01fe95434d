"""Raw records to the typed rows that a run uses. Whatever is skipped is counted."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtyping import Shaped
from torch import Tensor

from headgauge.batch import InputSpec
from headgauge.data.dataset import MAX_EXAMPLES, DataOptions, column_option, evenly
from headgauge.data.sources.objects import Table
from headgauge.data.sources.table_files import Record
from headgauge.data.tables import cells
from headgauge.data.tables.columns import Kind, Schema, choose_schema, match_columns
from headgauge.data.tables.flattening import flattened
from headgauge.data.tables.labels import map_labels
from headgauge.errors import HeadgaugeError, some
from headgauge.spelling import option

_ROWS_INSPECTED = 50


class Skipped(Exception):
    """A row gives no example. The message completes "The row was skipped"."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
    """Checked cells by role. Only the roles of the table's kind are set."""

    where: str
    number: int  # Among the rows that are used. It seeds whatever is random.
    text: str = ""
    words: Sequence[str] | None = None  # In place of the text, where it is split already.
    text_pair: str | None = None  # Empty for a blank cell, and None without the column.
    prompt: str = ""
    context: str = ""  # What an instruction is about.
    system: str = ""
    answer: str = ""
    span: cells.Answer | None = None  # The answer, where it is a part of `text_pair`.
    distractor: str = ""
    counterfactual: str = ""
    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    image: Any = None  # A picture, its file or its bytes.
    recording: Path | None = None
    # A class number, one for each word (below zero where it has none), or a value for each output.
    label: Shaped[Tensor, "*output"] | None = None
    similarity: float | None = None  # In place of the label, where the texts are embedded apart.


@dataclass(frozen=True, kw_only=True, eq=False)
class TypedTable:
    source: str
    kind: Kind
    rows: Sequence[Row]
    skipped: Counter[str]  # How many rows, by the words for why.
    columns: Mapping[str, str]
    unused_columns: tuple[str, ...]
    notes: tuple[str, ...]


def read_rows(table: Table, spec: InputSpec, options: DataOptions) -> TypedTable:
    """The fullest of the first records decides the kind, and the roles that every row needs."""
    records = flattened(table.records, spec)
    # A folder is sampled evenly, and sorting needs every label.
    limit = None if table.folder or options.labels == "sorted" else options.limit
    top = [*itertools.islice(records, min(limit or _ROWS_INSPECTED, _ROWS_INSPECTED))]
    if not top:
        raise HeadgaugeError(f"{table.source} has no rows.")
    fullest = max(top, key=lambda record: len(record.cells))
    usual = match_columns(fullest, table, spec, options)
    schema = choose_schema(fullest, usual, table, spec, options)
    roles = (*schema.needed, *schema.optional)

    # Records of JSON and of lists may lack some keys, or have others.
    by_header: dict[tuple[str, ...], dict[str, str]] = {}
    complete: list[dict[str, Any]] = []  # The fields of each `Row`.
    skipped: Counter[str] = Counter()
    for record in itertools.chain(top, records):
        header = tuple(record.cells)
        if header not in by_header:
            is_usual = record.cells.keys() <= fullest.cells.keys()
            found = usual if is_usual else match_columns(record, table, spec, options)
            by_header[header] = {role: found[role] for role in roles if found.get(role) in header}
        try:
            complete.append(_fields(record, by_header[header], schema, table))
        except Skipped as why:
            skipped[f"skipped {why}"] += 1
            continue
        read = [record.cells[name] for name in by_header[header].values()]
        skipped.update(_remarks(complete[-1], read, paired="text_pair" in {*roles} & {*usual}))
        if len(complete) == limit:
            break
        if len(complete) > MAX_EXAMPLES:
            raise HeadgaugeError(
                f"{table.source} has over {MAX_EXAMPLES:,} rows; take some with "
                f"{option('batches')}."
            )

    columns = {role: name for one in reversed(by_header.values()) for role, name in one.items()}
    notes = [*schema.notes, *table.notes]
    if "label" in schema.needed and complete:
        labels = [fields["label"] for fields in complete]
        declared = table.class_names.get(columns["label"])
        targets = map_labels(labels, declared, table.source, spec, options, notes)
        complete = [fields | {"label": y} for fields, y in zip(complete, targets, strict=True)]
        if labelled := [fields for fields in complete if fields["label"] is not None]:
            skipped["skipped for lack of a label"] += len(complete) - len(labelled)
            complete = labelled
        else:
            notes.append(f"No row has a label: -1 in {columns.pop('label')!r} stands for none.")
    every = range(len(complete))
    chosen = evenly(len(every), options.limit) if schema.kind == "media" else every[: options.limit]
    used = {name for one in by_header.values() for role, name in one.items() if role in columns}
    unused = [name for name in dict.fromkeys(itertools.chain(*by_header)) if name not in used]
    prose = {name for record in top for name, cell in record.cells.items() if cells.is_prose(cell)}
    if texts := [name for name in unused if name in prose]:
        notes += _unread_text(texts, schema.kind, columns, spec)
    return TypedTable(
        source=table.source,
        kind=schema.kind,
        rows=[Row(number=number, **complete[i]) for number, i in enumerate(chosen)],
        skipped=skipped,
        columns={role: cells.mended(name) for role, name in columns.items()},
        unused_columns=tuple(cells.mended(name) for name in unused if name.strip()),
        notes=tuple(notes),
    )


def _remarks(fields: Mapping[str, Any], read: Sequence[Any], *, paired: bool) -> Iterator[str]:
    """What to count about a row that is used all the same."""
    if any(isinstance(cell, str) and cells.SURROGATE.search(cell) for cell in read):
        yield "mended where half of a character was missing"
    if paired and not fields.get("text_pair"):
        yield "read without a second text"
    span = fields.get("span")
    if span and span.text and span.start is None and fields["text_pair"].count(span.text) > 1:
        yield "scored at the first of several places where the answer stands"


def _unread_text(
    names: Sequence[str], kind: Kind, columns: Mapping[str, str], spec: InputSpec
) -> list[str]:
    if kind not in ("text", "prompt", "instruction") or "text_pair" in columns:
        return []
    note = f"The model does not see the text in {some(map(repr, names))}"
    if kind != "text":
        return [f"{note}; if it belongs to the prompt, join the columns."]
    if "sentence_bad" in names:
        return [f"{note}: the good sentences are scored alone, and not compared with it."]
    if spec.task.causal:
        return [f"{note}; {option('columns')} can name a text_pair, or a prompt and an answer."]
    return [f"{note}; if that is the second of a pair, name it with {column_option('text_pair')}."]


def _fields(
    record: Record, columns: Mapping[str, str], schema: Schema, table: Table
) -> dict[str, Any]:
    raw = {role: record.cells[name] for role, name in columns.items()}
    for role in schema.needed:
        if cells.is_blank(raw.get(role)):
            raise Skipped(f"for lack of a{'n' * (role[0] in 'aeiou')} {role}")
    fields: dict[str, Any] = {"where": record.where}
    for role, cell in raw.items():
        where = f"column {columns[role]!r} in {record.where}"
        if table.folder and role in ("image", "recording"):
            fields[role] = cells.file_in(table.folder, cell, where)
        elif role == "image":
            fields[role] = cells.image(cell, where, table.beside)
        elif role == "messages":
            fields[role] = cells.messages(cell, where)
        elif role == "tools":
            fields[role] = cells.tools(cell, where)
        elif role == "label" and schema.kind == "pair":  # The number of a class is no score.
            is_class = len(table.class_names.get(columns[role]) or ()) > 2
            fields["similarity"] = None if is_class else cells.number(cells.native(cell))
        elif role == "label":  # Its meaning depends on the others, so they are checked together.
            fields[role] = cells.native(cell)
        elif role == "text" and schema.kind == "words":
            split = cells.words(cell, where)
            fields["text" if isinstance(split, str) else "words"] = split
        elif role == "answer" and schema.kind == "span":
            fields["span"] = _span(raw, where)
        elif role not in ("answer_start", "impossible"):
            fields[role] = cells.text(cell, where)
    if "answer" in schema.optional and "span" not in fields:
        raise Skipped("for lack of an answer")
    return fields


def _span(raw: Mapping[str, Any], where: str) -> cells.Answer:
    if cells.text(raw.get("impossible"), where).strip().lower() in ("true", "1"):
        return cells.Answer("")
    answer, start = cells.answer(raw["answer"], where), cells.number(raw.get("answer_start"))
    if answer is None:
        raise Skipped("for lack of an answer")
    return answer if start is None else answer._replace(start=int(start))


def counted(counts: Counter[str]) -> list[str]:
    return [
        f"{n:,} {'row was' if n == 1 else 'rows were'} {why}." for why, n in counts.items() if n
    ]
