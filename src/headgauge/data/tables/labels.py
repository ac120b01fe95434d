"""Labels in the data to the model's targets. What a user should check is added to `notes`."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from headgauge.batch import InputSpec
from headgauge.data.dataset import DataOptions
from headgauge.data.sources.files import as_utf8
from headgauge.data.tables.cells import listed, number
from headgauge.errors import HeadgaugeError, some
from headgauge.spelling import option
from headgauge.tasks import Targets

NO_LABEL = -1
_YES_OR_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def map_labels(
    labels: Sequence[Any],
    declared: Sequence[str] | None,
    source: str,
    spec: InputSpec,
    options: DataOptions,
    notes: list[str],
) -> list[Shaped[Tensor, "*output"] | None]:
    """`declared` holds the data's own names for its numbers. None stands for no label."""

    def classes(rows: Sequence[Sequence[Any]]) -> list[Tensor]:
        flat = list(itertools.chain(*rows))
        found = class_numbers(flat, declared, source, spec, options, notes)
        return list(torch.tensor(found, dtype=torch.long).split([len(row) for row in rows]))

    if spec.task.targets is Targets.TAGS:
        rows = classes([_items(label, r"\s+") for label in labels])
        return [row if (row >= 0).any() else None for row in rows]
    if spec.task.targets is Targets.CLASS:
        return [None if row < 0 else row[0] for row in classes([[label] for label in labels])]
    if all(number(label) == NO_LABEL for label in labels):
        return [None] * len(labels)
    if spec.task.targets is Targets.NUMBERS:
        return [_values(label, source, spec) for label in labels]
    if spec.n_classes == 1:
        absent = [bool(declared) and number(label) == NO_LABEL for label in labels]
        pairs = zip(labels, absent, strict=True)
        return [None if none else _values(label, source, spec) for label, none in pairs]
    items = [_items(label, r"\s*[,;|]\s*") for label in labels]
    if not declared and all(len(row) == spec.n_classes and _are_shares(row) for row in items):
        return [_values(row, source, spec) for row in items]
    if any(len(row) != len({*map(repr, row)}) for row in items):
        raise HeadgaugeError(
            f"Each label in {source} must list classes, none twice, or hold {spec.n_classes} "
            "values from 0 to 1, one for each of the model's classes."
        )
    empty = torch.zeros(spec.n_classes or 0)
    return [None if (row < 0).any() else empty.index_fill(0, row, 1) for row in classes(items)]


def _items(label: Any, separator: str) -> list[Any]:
    if (items := listed(label)) is not None:
        return items
    return re.split(separator, label.strip()) if isinstance(label, str) else [label]


def _share(value: Any) -> float | None:
    share = _YES_OR_NO.get(_plain(value), number(value))
    return share if share is not None and 0 <= share <= 1 else None


def _are_shares(values: Sequence[Any]) -> bool:
    return None not in map(_share, values)


def _values(label: Any, source: str, spec: InputSpec) -> Float[Tensor, " output"]:
    given = listed(label) or [label]
    # One logit with labels outside 0 to 1 is scored as a regression.
    binary = spec.task.targets is Targets.YES_OR_NO and (
        spec.n_classes != 1 or number(given[0]) is None
    )
    values = [*map(_share if binary else number, given)]
    if None in values or len(values) != spec.n_classes:
        how = "from 0 (no) to 1 (yes)" if binary else "written with a decimal point"
        raise HeadgaugeError(
            f"The label {label!r:.80} in {source} is not the {spec.n_classes} number(s), {how}, "
            "that this model predicts."
        )
    return torch.tensor(values)


def _plain(name: object) -> str:
    return " ".join(str(name).replace("_", " ").lower().split())


def class_numbers(
    labels: Sequence[Any],
    declared: Sequence[str] | None,
    source: str,
    spec: InputSpec,
    options: DataOptions,
    notes: list[str],
) -> list[int]:
    """The model's number for each label, or `NO_LABEL`."""
    for label in labels:
        if not isinstance(label, str) and number(label) is None:
            raise HeadgaugeError(
                f"The label {label!r:.80} in {source} is not one class name or number."
            )
    numbers = {str(label): number(label) for label in labels}
    given = _given_names(declared or list(numbers), options)
    bare = None not in numbers.values()
    own = _by_name(spec.class_names or ())
    # The model's own names in another order can only say what the data's numbers mean.
    reordered = given and all(_plain(name) in own and number(name) is None for name in given)
    if reordered and bare and not declared and options.labels != "sorted":
        declared, given = given, None
    if given is not None and len(given) != spec.n_classes:
        origin = source if options.labels == "sorted" else option("labels")
        raise HeadgaugeError(
            f"{origin} names {len(given)} classes and the model has {spec.n_classes}; "
            f"{option('labels')} must list every class, one on each line, in the model's order."
        )
    names = given or spec.class_names
    if declared and bare:
        mapping = _by_declared_name(numbers, declared, names, source, spec, notes)
    else:
        mapping = _as_written(numbers, names, source, spec)
        if bare and spec.task.targets is Targets.TAGS and names and not given:
            notes.append(
                f"The tags are bare numbers, and are taken as the model's own ({some(names, 9)}). "
                f"If the data numbers them otherwise, list its names in its order with "
                f"{option('labels')}."
            )
    return [mapping[str(label)] for label in labels]


def _as_written(
    numbers: Mapping[str, float | None], names: Sequence[str] | None, source: str, spec: InputSpec
) -> dict[str, int]:
    by_name, classes = _by_name(names or ()), range(spec.n_classes or 0)
    numbered = not names or number(names[0]) is None
    # Names come first: a model's classes may be called "1" to "5".
    named = all(_plain(label) in by_name for label in numbers)
    # Among -1, 0 and 1 for three classes, or -1 and 1 for two, -1 is a class.
    rest = {*numbers.values()} - {NO_LABEL}
    minus_is_none = not rest or {0, len(classes) - 1} <= rest or spec.task.targets is Targets.TAGS
    mapping = {}
    for label, value in numbers.items():
        plain = _plain(label)
        if plain in by_name and (named or value is None):
            mapping[label] = by_name[plain]
        elif value in classes and numbered:
            mapping[label] = int(value or 0)
        elif plain.removeprefix("label ") in map(str, classes) and not names:
            mapping[label] = int(plain.removeprefix("label "))
        elif plain == "-" or value == -100 or (value == NO_LABEL and minus_is_none):
            mapping[label] = NO_LABEL
        else:
            raise _unknown(label, names, source, spec)
    return mapping


def _by_declared_name(
    numbers: Mapping[str, float | None],
    declared: Sequence[str],
    names: Sequence[str] | None,
    source: str,
    spec: InputSpec,
    notes: list[str],
) -> dict[str, int]:
    by_name = _by_name(names or ())
    matches = [_match(name, by_name) for name in declared]
    same_order = all(match in (None, i) for i, match in enumerate(matches))
    fits = len(declared) == spec.n_classes or (not names and len(declared) < (spec.n_classes or 0))
    if None in matches and same_order and fits:
        pairs = [f"{name} as {names[i] if names else i}" for i, name in enumerate(declared)]
        unmatched = [pair for pair, match in zip(pairs, matches, strict=True) if match is None]
        notes.append(f"Classes that the model does not name go by number: {some(unmatched)}.")
        matches = [*range(len(declared))]
    elif not same_order:
        notes.append("The data numbers its classes unlike the model; they are matched by name.")
    mapping = {}
    for label, value in numbers.items():
        if value in (NO_LABEL, -100):
            mapping[label] = NO_LABEL
        elif value not in range(len(declared)):
            raise HeadgaugeError(
                f"The label {label} in {source} is not the number of one of its "
                f"{len(declared)} class names."
            )
        elif (match := matches[int(value or 0)]) is None:
            raise _unknown(declared[int(value or 0)], names, source, spec)
        else:
            mapping[label] = match
    return mapping


def _match(name: str, by_name: Mapping[str, int]) -> int | None:
    """The class of that name, or the only one that it abbreviates, as "neg" does."""
    plain = _plain(name)
    if plain in by_name or len(plain) < 3:
        return by_name.get(plain)
    longer = {n for full, n in by_name.items() if full.startswith(plain) and full.isalpha()}
    return min(longer) if len(longer) == 1 else None


def _unknown(
    label: str, names: Sequence[str] | None, source: str, spec: InputSpec
) -> HeadgaugeError:
    have = f"or named {some(names)}" if names else "and have no names"
    # Alphabetical order is no guess to offer for a model that says what its order is.
    sort = f", or use {option('labels', 'sorted')} if it was trained on them in sorted order"
    return HeadgaugeError(
        f"The label {label!r:.80} in {source} is not one of the model's classes, which are "
        f"numbered 0 to {(spec.n_classes or 0) - 1} {have}; list the data's labels in the model's "
        f"order with {option('labels')} and a file{'' if names else sort}."
    )


def _given_names(found: Sequence[str], options: DataOptions) -> list[str] | None:
    given = options.labels
    if given is None:
        return None
    if given == "sorted":
        return sorted({label.strip() for label in found})
    if not isinstance(given, str | os.PathLike):
        return [str(name) for name in given]
    path = Path(given)
    if not path.is_file():
        raise HeadgaugeError(f"There is no file {path} for {option('labels')}.")
    with as_utf8(path):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _by_name(names: Sequence[str]) -> dict[str, int]:
    """Each whole name, and each synonym in a name such as "tench, Tinca tinca", if it is unique."""
    unique: dict[str, int] = {}
    for spellings in ([name.split(",") for name in names], [[name] for name in names]):
        owners: dict[str, set[int]] = {}
        for index, spelled in enumerate(spellings):
            for spelling in spelled:
                owners.setdefault(_plain(spelling), set()).add(index)
        unique |= {name: min(indices) for name, indices in owners.items() if len(indices) == 1}
    return unique
