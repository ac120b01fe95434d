"""Reads data for models whose output is an embedding, and which therefore have no targets."""

from dataclasses import replace
from typing import Any

from headgauge.batch import Example
from headgauge.data.examples.ready import ReadyInputs
from headgauge.data.examples.texts import similarity_examples
from headgauge.data.readers.base import TaskReader
from headgauge.data.tables import names
from headgauge.data.tables.columns import Columns
from headgauge.data.tables.rows import similarity_row
from headgauge.data.tables.typed import Schema
from headgauge.spelling import option


class EmbeddingReader(TaskReader):
    """Reads texts and pairs. With the option `pairs_apart`, a pair's label is its similarity."""

    def take_columns(self, columns: Columns) -> None:
        super().take_columns(columns)
        if self.options.pairs_apart and columns.has("text_pair"):
            columns.take(label=(*names.PAIR_SCORE, *names.LABEL, *names.PAIR_LABEL))

    def text_schema(self, columns: Columns) -> Schema:
        schema = super().text_schema(columns)
        if not columns.has("text_pair"):
            return schema
        if self.options.pairs_apart:
            return Schema(
                needed=("text",),
                optional=("text_pair", "label"),
                read_row=similarity_row,
                build_examples=similarity_examples,
                notes=("Each text is embedded alone.",),
            )
        note = (
            "Each pair is embedded as one input; to embed the first text alone, give text_pair an "
            f"empty name in {option('columns')}."
        )
        return replace(schema, notes=(note,))

    def takes_ready_label(self, cell: Any) -> bool:
        return False

    def ready_example(self, ready: ReadyInputs) -> Example:
        return Example(inputs=ready.inputs)
