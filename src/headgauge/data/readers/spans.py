"""Reads data for models that find the answer to a question in a context."""

from functools import partial

import torch

from headgauge.batch import Example
from headgauge.data.examples.ready import SPAN_ENDS, ReadyInputs
from headgauge.data.examples.spans import span_example
from headgauge.data.examples.tokenising import tokenise_table
from headgauge.data.options import column_option
from headgauge.data.readers.base import TaskReader
from headgauge.data.tables import names
from headgauge.data.tables.columns import Columns
from headgauge.data.tables.rows import question_row, text_row
from headgauge.data.tables.typed import Schema
from headgauge.errors import HeadgaugeError


class SpanReader(TaskReader):
    """Reads a question as the text, its context as the second text, and the answer's span."""

    def take_columns(self, columns: Columns) -> None:
        columns.take(text=names.QUESTION, text_pair=names.CONTEXT)
        columns.take(answer=("answers", "answertext"))
        columns.take(answer_start=("answerstart",))
        columns.take(impossible=("isimpossible",))
        super().take_columns(columns)

    def text_schema(self, columns: Columns) -> Schema:
        if not columns.has("text", "text_pair"):
            if columns.has("answer") or columns.has("text_pair"):
                raise columns.missing("of questions, or none of contexts", self.naming_advice())
            return super().text_schema(columns)
        has_answers = columns.has("answer")
        answer_details = ("answer_start", "impossible")
        return Schema(
            needed=("text", "text_pair"),
            optional=("answer", *answer_details) if has_answers else answer_details,
            read_row=question_row if has_answers else text_row,
            build_examples=partial(tokenise_table, span_example),
        )

    def naming_advice(self) -> str:
        return (
            f"name the question with {column_option('text')}, the context with "
            f"{column_option('text_pair')} and the answer with {column_option('answer')}"
        )

    def ready_example(self, ready: ReadyInputs) -> Example:
        inputs = {key: tensor for key, tensor in ready.inputs.items() if key not in SPAN_ENDS}
        ends = [ready.inputs[key].reshape(-1) for key in SPAN_ENDS if key in ready.inputs]
        targets = ready.labels
        if ends:
            targets = torch.cat(ends)
            if ready.n_left_padding is not None:  # Positions count from the first real token.
                targets = (targets - ready.n_left_padding).clamp_min(0)
        if targets is None:
            return Example(inputs=inputs)
        positions = range(ready.n_positions)
        if targets.shape != (2,) or not all(end in positions for end in targets.tolist()):
            raise HeadgaugeError(
                f"An answer is given as {targets.tolist()}, and start_positions and end_positions "
                f"must each hold one position below the example's {len(positions)} tokens."
            )
        return Example(inputs=inputs, targets=targets.long())
