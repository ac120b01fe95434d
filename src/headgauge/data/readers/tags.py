"""Reads data for models that tag each token."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headgauge.batch import MAIN, Example
from headgauge.data.examples.ready import ReadyInputs
from headgauge.data.examples.tags import tagged_example
from headgauge.data.examples.tokenising import tokenise_table
from headgauge.data.options import column_option
from headgauge.data.readers.labelled import LabelledReader, checked_class
from headgauge.data.sources.records import plain_name
from headgauge.data.tables import names
from headgauge.data.tables.cells import as_list
from headgauge.data.tables.classes import IGNORED
from headgauge.data.tables.columns import Columns
from headgauge.data.tables.labels import LabelColumn, tag_targets
from headgauge.data.tables.rows import words_row
from headgauge.data.tables.typed import Schema
from headgauge.data.tokens import from_ids, with_position_targets
from headgauge.errors import HeadgaugeError


class TagReader(LabelledReader):
    """Reads words, and a class for each word."""

    word_columns = (*names.WORDS, "text")

    def take_columns(self, columns: Columns) -> None:
        columns.take(text=names.WORDS)
        candidates = [column for column in map(columns.find, names.TAGS) if column]
        fitting = [column for column in candidates if self._holds_model_classes(column, columns)]
        columns.take(label=[plain_name(column) for column in (*fitting, *candidates)])
        super().take_columns(columns)

    def take_texts(self, columns: Columns) -> None:
        columns.take(text=names.ANY_TEXT)

    def _holds_model_classes(self, column: str, columns: Columns) -> bool:
        """Tells entity tags from parts of speech, in a table that has both."""
        declared_names = columns.table.class_names.get(column, ())
        if not self.spec.class_names:
            return len(declared_names) == self.spec.n_classes
        tags = declared_names or as_list(columns.cells[column]) or []
        return len(tags) > 0 and all(tag in self.spec.class_names for tag in tags)

    def text_schema(self, columns: Columns) -> Schema:
        self.require_text_column(columns)
        schema = Schema(
            needed=("text",),
            read_row=words_row,
            build_examples=partial(tokenise_table, tagged_example),
        )
        return self.with_any_labels(schema, columns)

    def naming_advice(self) -> str:
        return (
            f"name the words with {column_option('text')} and their tags with "
            f"{column_option('label')}"
        )

    def read_labels(self, column: LabelColumn) -> Sequence[Tensor | None]:
        return tag_targets(column)

    def ready_example(self, ready: ReadyInputs) -> Example:
        inputs = ready.inputs
        tags = ready.labels
        n_tokens = ready.n_positions
        if tags is None and "input_ids" in inputs:
            example = from_ids(inputs["input_ids"], self.spec, seed=0, number=ready.number)
            return replace(example, inputs=inputs)
        if tags is None:
            return Example(inputs=inputs, masks={MAIN: torch.ones(n_tokens, dtype=torch.bool)})
        if tags.shape != (n_tokens,):
            raise HeadgaugeError(
                f"An example has {n_tokens} tokens and labels of shape {list(tags.shape)}; give "
                f"one for each token, and {IGNORED} for those that are not scored."
            )
        for tag in tags[tags >= 0].unique():
            checked_class(tag, self.spec)
        return with_position_targets(inputs, tags)
