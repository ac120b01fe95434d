"""Turns a table's column of labels into the model's targets, one way for each kind of target.

Each function returns a target for each label, and None where the label stands for none.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.batch import InputSpec
from headgauge.data.options import DataOptions
from headgauge.data.sources.batches import to_tensor
from headgauge.data.tables.cells import Label, as_number
from headgauge.data.tables.classes import NO_LABEL, ClassMatcher, plain_class_name
from headgauge.errors import HeadgaugeError

_YES_OR_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelColumn:
    """Holds the labels of all rows, since the meaning of one depends on the others."""

    labels: Sequence[Label]
    declared_names: Sequence[str] | None  # The data's own names for its numbers.
    source: str
    spec: InputSpec
    options: DataOptions
    notes: list[str] = field(default_factory=list)  # Reading adds what a user should check.


LabelReader = Callable[[LabelColumn], Sequence[Tensor | None]]


def class_targets(column: LabelColumn) -> Sequence[Tensor | None]:
    """Returns the number of each row's class."""
    rows = _class_numbers([[label.value] for label in column.labels], column)
    return [None if row[0] == NO_LABEL else row[0] for row in rows]


def tag_targets(column: LabelColumn) -> Sequence[Tensor | None]:
    """Returns a class number for each word of each row, or `NO_LABEL` for a word with no tag."""
    rows = _class_numbers([label.split(r"\s+") for label in column.labels], column, are_tags=True)
    names = column.spec.class_names or ()
    if _opens_entities_inside(rows, names):
        column.notes.append(
            "Most entities in the data start with an I- tag (the scheme IOB1). If the model "
            "starts each with B- (IOB2), as most do, convert the tags."
        )
    return [row if (row != NO_LABEL).any() else None for row in rows]


def _opens_entities_inside(rows: Sequence[Tensor], names: Sequence[str]) -> bool:
    """Tells whether the model has B- tags, and the data seldom uses them where an entity starts."""
    openings: Counter[str] = Counter()
    for row in rows if any(name.startswith("B-") for name in names) else ():
        tags = ["O" if tag == NO_LABEL else names[tag] for tag in row.tolist()]
        pairs = itertools.pairwise(["O", *tags])
        openings.update(tag[:2] for before, tag in pairs if tag[2:] != before[2:])
    return openings["I-"] > openings["B-"]


def number_targets(column: LabelColumn) -> Sequence[Tensor | None]:
    """Returns a number for each output. -1 is a number like any other, unless every row has it."""
    if _is_unlabelled(column):
        return [None] * len(column.labels)
    return [_numbers(label, column) for label in column.labels]


def single_logit_targets(column: LabelColumn) -> Sequence[Tensor | None]:
    """Returns one number for each row: 1 for a yes, 0 for a no, or the number that is written.

    Numbers outside 0 to 1 are let through, since the logit is then scored as a regression.
    """
    if _is_unlabelled(column):
        return [None] * len(column.labels)
    targets: list[Tensor | None] = []
    for label in column.labels:
        values = label.items or [label.value]
        if column.declared_names and label.number == NO_LABEL:
            targets.append(None)
        elif as_number(values[0]) is not None:
            targets.append(_numbers(label, column))
        else:
            probabilities = [_probability(value) for value in values]
            targets.append(_checked(probabilities, label, column, "from 0 (no) to 1 (yes)"))
    return targets


def multi_label_targets(column: LabelColumn) -> Sequence[Tensor | None]:
    """Returns a value from 0 to 1 for each class, from such values or from a list of classes."""
    if _is_unlabelled(column):
        return [None] * len(column.labels)
    n_classes = column.spec.n_classes or 0
    rows = [label.split(r"\s*[,;|]\s*") for label in column.labels]
    if not column.declared_names and all(len(row) == n_classes for row in rows):
        probabilities = [[_probability(value) for value in row] for row in rows]
        if not any(None in row for row in probabilities):
            return [torch.tensor(row) for row in probabilities]
    for row in rows:
        if len({repr(item) for item in row}) < len(row):
            raise HeadgaugeError(
                f"Each label in {column.source} must list classes, none twice, or hold "
                f"{n_classes} values from 0 to 1, one for each of the model's classes."
            )
    return [
        None if NO_LABEL in classes else torch.zeros(n_classes).index_fill(0, classes, 1)
        for classes in _class_numbers(rows, column)
    ]


def ready_targets(column: LabelColumn) -> Sequence[Tensor | None]:
    """Returns labels that need no translating, such as token ids, as tensors."""
    return [None if label.value is None else to_tensor(label.value) for label in column.labels]


def _class_numbers(
    rows: Sequence[Sequence[Any]], column: LabelColumn, *, are_tags: bool = False
) -> list[Int[Tensor, " item"]]:
    """Returns the model's number for each class in each row, or `NO_LABEL`."""
    matcher = ClassMatcher(column.source, column.spec, column.options, are_tags=are_tags)
    numbers = matcher.match(list(itertools.chain(*rows)), column.declared_names)
    column.notes.extend(matcher.notes)
    return list(torch.tensor(numbers, dtype=torch.long).split([len(row) for row in rows]))


def _is_unlabelled(column: LabelColumn) -> bool:
    return all(label.number == NO_LABEL for label in column.labels)


def _probability(value: Any) -> float | None:
    """Returns the value from 0 to 1 that a number, a yes or a no stands for, or else None."""
    number = _YES_OR_NO.get(plain_class_name(value), as_number(value))
    return number if number is not None and 0 <= number <= 1 else None


def _numbers(label: Label, column: LabelColumn) -> Float[Tensor, " output"]:
    numbers = [as_number(item) for item in label.items] if label.items else [label.number]
    return _checked(numbers, label, column, "written with a decimal point")


def _checked(
    numbers: Sequence[float | None], label: Label, column: LabelColumn, form: str
) -> Float[Tensor, " output"]:
    """Returns the numbers as a target, if there is one for each output. `form` says how to fix."""
    if None in numbers or len(numbers) != column.spec.n_classes:
        raise HeadgaugeError(
            f"The label {label.value!r:.80} in {column.source} is not the "
            f"{column.spec.n_classes} number(s), {form}, that this model predicts."
        )
    return torch.tensor(numbers)
