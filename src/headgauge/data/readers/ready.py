"""Reads inputs that are tokenised already, from a table or from batches.

A tokenised table is read like any other, so its labels may be names. A batch is what a model is
called with, so its labels are the model's own numbers. From typed rows on, the two are one.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from headgauge.data.dataset import Examples
from headgauge.data.examples.ready import SPAN_ENDS, ready_examples
from headgauge.data.options import DataOptions
from headgauge.data.readers.base import TaskReader
from headgauge.data.sampling import take
from headgauge.data.sources.batches import first_scalar, split_batch, unused_keys
from headgauge.data.sources.records import READY_INPUTS, RawRecord, RawTable, plain_name
from headgauge.data.tables import names
from headgauge.data.tables.columns import Columns
from headgauge.data.tables.rows import Row, ready_row
from headgauge.data.tables.typed import Schema, TypedTable, check_size
from headgauge.errors import HeadgaugeError

# What a row may hand to the model or to the metric beside its inputs and its label. Its other
# columns are the user's own.
_COMPANIONS = (
    "attention_mask",
    "token_type_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
    "bbox",
    *SPAN_ENDS,
    "targets",
    "mask",
    "masks",
)
_LABEL_KEYS = ("labels", "label")
_RAW_INPUTS = {*names.TEXT, "prompt", "messages", "image"}


def holds_ready_inputs(record: RawRecord, options: DataOptions, *, prefer_ready: bool) -> bool:
    """Tells whether a table is read by its tensors. It may hold both those and their text.

    If it holds both, the text is read unless `prefer_ready`.
    """
    cells = record.cells
    # "features" is a usual name for other things too.
    has_tensors = any(not isinstance(cells[key], str) for key in cells.keys() & READY_INPUTS)
    if not has_tensors or options.named.keys() - {"label"}:
        return False
    if prefer_ready and cells.keys() & {"input_ids", "pixel_values"}:
        return True
    return not any(plain_name(column) in _RAW_INPUTS for column in cells)


class ReadyTableReader:
    """Reads the columns that the first record of a tokenised table has, each under its own name."""

    def __init__(self, first: RawRecord, task_reader: TaskReader) -> None:
        self.spec = task_reader.spec
        self.options = task_reader.options
        self._first = first
        self._task_reader = task_reader

    def flatten(self, records: Iterable[RawRecord]) -> Iterator[RawRecord]:
        return iter(records)

    def match_columns(self, record: RawRecord, table: RawTable) -> Columns:
        cells = self._first.cells
        columns = Columns(self._first, table, named={})
        columns.by_role = {key: key for key in cells if key in READY_INPUTS or key in _COMPANIONS}
        usual_labels = [key for key in _LABEL_KEYS if key in cells]
        label = self.options.named.get("label", usual_labels[0] if usual_labels else "")
        if label and label not in cells:
            raise columns.missing(repr(label), "name one of those, exactly as it is spelled")
        if label and self._task_reader.takes_ready_label(cells[label]):
            columns.by_role["label"] = label
        return columns

    def choose_schema(self, columns: Columns) -> Schema:
        schema = Schema(
            needed=(),
            optional=tuple(role for role in columns.by_role if role != "label"),
            read_row=ready_row,
            build_examples=partial(ready_examples, self._task_reader.ready_example),
            unreported=_COMPANIONS,
        )
        return self._task_reader.with_ready_labels(schema) if columns.has("label") else schema


def read_batches(batches: Iterable[Any], reader: TaskReader) -> Examples:
    """Reads batches, each of which is a tensor, an `(inputs, targets)` pair or a dict.

    A list of them is sampled as a table is. Of a loader, whose order is the user's own, the first
    are used.
    """
    options = reader.options
    unused: dict[str, None] = {}

    def examples_in(batches: Iterable[Any]) -> Iterator[dict[str, Tensor]]:
        for batch in batches:
            if isinstance(batch, Mapping):
                unused.update(dict.fromkeys(unused_keys(batch)))
                _refuse_labels_as_text(batch, reader)
                batch = {key: value for key, value in batch.items() if key not in unused}
            yield from split_batch(batch, reader.spec)

    if isinstance(batches, list | tuple):
        chosen = take(examples_in(batches), options.limit, options.seed)
    elif options.batch_size:
        chosen = itertools.islice(examples_in(batches), options.limit)
    else:
        chosen = examples_in(itertools.islice(batches, options.batches))
    table = TypedTable(source="the batches")
    for number, tensors in enumerate(chosen):
        target = tensors.pop("labels", None)
        where = f"example {number + 1} of {table.source}"
        table.rows.append(Row(where=where, number=number, tensors=tensors, target=target))
        check_size(len(table.rows), table.source)
    examples = ready_examples(reader.ready_example, table, reader.spec, options)
    return replace(examples, unused_columns=tuple(unused) or None)


def _refuse_labels_as_text(batch: Mapping[str, Any], reader: TaskReader) -> None:
    for key in _LABEL_KEYS:
        label = first_scalar(batch.get(key))
        if isinstance(label, str) and reader.takes_ready_label(label):
            raise HeadgaugeError("The labels of ready batches are text; give the model's numbers.")
