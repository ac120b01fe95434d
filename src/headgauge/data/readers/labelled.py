"""Reads data for models that predict a label: a class, numbers, or a yes or no for each logit."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from headgauge.batch import Example, InputSpec
from headgauge.data.examples.ready import ReadyInputs
from headgauge.data.examples.texts import query_example
from headgauge.data.examples.tokenising import Tokenised
from headgauge.data.options import DataOptions, column_option
from headgauge.data.readers.base import TaskReader
from headgauge.data.tables import labels, names
from headgauge.data.tables.cells import is_prose
from headgauge.data.tables.columns import Columns
from headgauge.data.tables.flattening import Cells, join_class_columns, split_passages
from headgauge.data.tables.labels import LabelColumn
from headgauge.data.tables.rows import Row
from headgauge.data.tables.typed import Schema
from headgauge.errors import HeadgaugeError

# To a model that judges answers, a prompt and its answer are a pair of texts.
_FIXED_ROLES = {
    role: aliases for role, aliases in names.FIXED_ROLES.items() if role not in ("prompt", "answer")
}


class LabelledReader(TaskReader):
    """Adds a column of labels to every kind of table. A subclass says what the labels mean."""

    fixed_roles = _FIXED_ROLES
    completes_named_text = True
    pair_labels: tuple[str, ...] = (*names.PAIR_LABEL, *names.PAIR_SCORE)  # Known only for pairs.

    def read_labels(self, column: LabelColumn) -> Sequence[Tensor | None]:
        """Turns labels as a table spells them into targets, with None for a row without one."""
        raise NotImplementedError

    def checked_target(self, label: Tensor) -> Tensor:
        """Returns a ready label in the shape and type of a target, or refuses it."""
        raise NotImplementedError

    def take_columns(self, columns: Columns) -> None:
        columns.take(label=names.LABEL)
        target = columns.find("target")
        if target and not columns.find("source") and not is_prose(columns.cells[target]):
            columns.take(label=("target",))
        self.take_texts(columns)
        if columns.has("text_pair"):
            columns.take(label=self.pair_labels)

    def media_schema(self, columns: Columns) -> Schema:
        return self.with_any_labels(super().media_schema(columns), columns)

    def text_schema(self, columns: Columns) -> Schema:
        return self.with_any_labels(super().text_schema(columns), columns)

    def with_any_labels(self, schema: Schema, columns: Columns) -> Schema:
        """Adds the table's labels to a schema, or a note if a column without a role may be them."""
        if columns.has("label"):
            return self._with_labels(schema)
        if columns.cells.keys() - columns.by_role.values():
            note = f"No column is named label; {column_option('label')} names another."
            return replace(schema, notes=(*schema.notes, note))
        return schema

    def with_ready_labels(self, schema: Schema) -> Schema:
        return self._with_labels(schema)

    def _with_labels(self, schema: Schema) -> Schema:
        return replace(schema, needed=(*schema.needed, "label"), read_labels=self.read_labels)

    def ready_example(self, ready: ReadyInputs) -> Example:
        targets = None if ready.labels is None else self.checked_target(ready.labels)
        return Example(inputs=ready.inputs, targets=targets)


class ClassReader(LabelledReader):
    """Reads one class for each example."""

    subfolders_are_classes = True
    pair_labels = names.PAIR_LABEL

    def read_labels(self, column: LabelColumn) -> Sequence[Tensor | None]:
        return labels.class_targets(column)

    def checked_target(self, label: Tensor) -> Tensor:
        return checked_class(label, self.spec)


class NumberReader(LabelledReader):
    """Reads a number for each output. A model that scores pairs may be ranking a query's texts."""

    def reshape(self, cells: Cells) -> Sequence[Cells]:
        return split_passages(cells) if self.spec.n_classes == 1 else [cells]

    def text_schema(self, columns: Columns) -> Schema:
        schema = super().text_schema(columns)
        return replace(schema, grouped_by="text") if columns.has("text_pair") else schema

    def read_labels(self, column: LabelColumn) -> Sequence[Tensor | None]:
        if self.spec.may_be_logit:
            return labels.single_logit_targets(column)
        return labels.number_targets(column)

    def checked_target(self, label: Tensor) -> Tensor:
        return label.float().reshape(-1)

    def tokenise_text(self, row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
        return query_example(row, spec, options)


class YesOrNoReader(NumberReader):
    """Reads a value from 0 to 1 for each logit: one for a reranker, or one for each class."""

    def reshape(self, cells: Cells) -> Sequence[Cells]:
        if self.spec.n_classes == 1:
            return super().reshape(cells)
        return [join_class_columns(cells, self.spec.class_names or ())]

    def read_labels(self, column: LabelColumn) -> Sequence[Tensor | None]:
        if self.spec.n_classes == 1:
            return labels.single_logit_targets(column)
        return labels.multi_label_targets(column)

    def checked_target(self, label: Tensor) -> Tensor:
        n_logits = self.spec.n_classes
        # One logit with labels outside 0 to 1 is scored as a regression.
        is_in_range = n_logits == 1 or bool(((label >= 0) & (label <= 1)).all())
        if label.numel() != n_logits or not is_in_range:
            raise HeadgaugeError(
                f"The label {label.tolist()} is not {n_logits} value(s) from 0 to 1."
            )
        return super().checked_target(label)


def checked_class(label: Tensor, spec: InputSpec) -> Tensor:
    """Returns a ready label as a scalar, if it is the number of one of the model's classes."""
    if label.numel() != 1 or label.item() not in range(spec.n_classes or 0):
        raise HeadgaugeError(
            f"The label {label.tolist()} is not a class number below {spec.n_classes}."
        )
    return label.long().reshape(())
