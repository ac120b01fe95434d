"""Matches the classes that data names or numbers to the classes of the model."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from headgauge.batch import InputSpec
from headgauge.data.options import DataOptions
from headgauge.data.sources.files import read_utf8
from headgauge.data.tables.cells import as_number
from headgauge.errors import HeadgaugeError, short_list
from headgauge.spelling import option

NO_LABEL = -1
IGNORED = -100  # The label that transformers and torch leave out of a loss.
_SHORTEST_ABBREVIATION = 3

# Each different label as text, with the number that it spells if it spells one.
Spellings = Mapping[str, float | None]


class ClassMatcher:
    """Finds the model's number for each label, and notes what a user should check.

    Three lists of names can take part: the model's own, those that the data declares for its
    numbers, and those that the user lists with the option `labels`.
    """

    def __init__(
        self, source: str, spec: InputSpec, options: DataOptions, *, are_tags: bool
    ) -> None:
        self.notes: list[str] = []
        self._source = source
        self._options = options
        self._are_tags = are_tags
        self._n_classes = spec.n_classes or 0
        self._model_names = spec.class_names or ()

    def match(self, labels: Sequence[Any], declared_names: Sequence[str] | None) -> list[int]:
        """Returns the model's number for each label, or `NO_LABEL`."""
        spellings = self._spellings(labels)
        all_numbers = None not in spellings.values()
        user_names = _user_names(self._options, declared_names or spellings)
        if all_numbers and not declared_names and self._reorders_model_names(user_names):
            # The model's own names in another order can only say what the data's numbers mean.
            declared_names = user_names
            user_names = None
        if user_names is not None:
            self._check_count(user_names)
        names = user_names or self._model_names

        if all_numbers and declared_names:
            classes = self._by_declared_name(spellings, declared_names, names)
        else:
            classes = self._as_written(spellings, names)
            if all_numbers and self._are_tags and names and not user_names:
                self.notes.append(
                    "The tags are bare numbers, and are taken as the model's own "
                    f"({short_list(names, 9)}). If the data numbers them otherwise, list its names "
                    f"in its order with {option('labels')}."
                )
        return [classes[str(label)] for label in labels]

    def _spellings(self, labels: Sequence[Any]) -> Spellings:
        spellings = {}
        for spelling, label in {str(label): label for label in labels}.items():
            spellings[spelling] = as_number(label)
            if spellings[spelling] is None and not isinstance(label, str):
                raise HeadgaugeError(
                    f"The label {label!r:.80} in {self._source} is not one class name or number."
                )
        return spellings

    def _reorders_model_names(self, user_names: Sequence[str] | None) -> bool:
        if not user_names or self._options.labels == "sorted":
            return False
        model_numbers = _numbers_by_name(self._model_names)
        return all(
            plain_class_name(name) in model_numbers and as_number(name) is None
            for name in user_names
        )

    def _check_count(self, user_names: Sequence[str]) -> None:
        if len(user_names) != self._n_classes:
            origin = self._source if self._options.labels == "sorted" else option("labels")
            raise HeadgaugeError(
                f"{origin} names {len(user_names)} classes and the model has {self._n_classes}; "
                f"{option('labels')} must list every class, one on each line, in the model's order."
            )

    def _as_written(self, spellings: Spellings, names: Sequence[str]) -> dict[str, int]:
        """Takes each label as one of `names`, or as the model's own number for a class."""
        by_name = _numbers_by_name(names)
        class_numbers = range(self._n_classes)
        default_names = {} if names else {f"label {number}": number for number in class_numbers}
        # Names come first: a model's classes may be called "1" to "5".
        names_are_numbers = bool(names) and as_number(names[0]) is not None
        all_are_names = all(plain_class_name(spelling) in by_name for spelling in spellings)
        minus_one_is_none = self._minus_one_is_none(spellings)
        classes = {}
        for spelling, number in spellings.items():
            name = plain_class_name(spelling)
            if name in by_name and (all_are_names or number is None):
                classes[spelling] = by_name[name]
            elif number is not None and number in class_numbers and not names_are_numbers:
                classes[spelling] = int(number)
            elif name in default_names:  # transformers calls classes LABEL_0, LABEL_1 and so on.
                classes[spelling] = default_names[name]
            elif name == "-" or number == IGNORED or (number == NO_LABEL and minus_one_is_none):
                classes[spelling] = NO_LABEL
            else:
                raise self._unknown(spelling, names)
        return classes

    def _minus_one_is_none(self, spellings: Spellings) -> bool:
        """Tells whether -1 can only mean no label. Among -1, 0 and 1 it may be one of three."""
        others = set(spellings.values()) - {NO_LABEL}
        has_first_and_last = {0, self._n_classes - 1} <= others
        return self._are_tags or not others or has_first_and_last

    def _by_declared_name(
        self, spellings: Spellings, declared_names: Sequence[str], names: Sequence[str]
    ) -> dict[str, int]:
        """Takes each label as the number of one of `declared_names`, and matches that name."""
        matches = self._match_declared_names(declared_names, names)
        classes = {}
        for spelling, number in spellings.items():
            if number in (NO_LABEL, IGNORED):
                classes[spelling] = NO_LABEL
                continue
            if number is None or number not in range(len(declared_names)):
                raise HeadgaugeError(
                    f"The label {spelling} in {self._source} is not the number of one of its "
                    f"{len(declared_names)} class names."
                )
            match = matches[int(number)]
            if match is None:
                raise self._unknown(declared_names[int(number)], names)
            classes[spelling] = match
        return classes

    def _match_declared_names(
        self, declared_names: Sequence[str], names: Sequence[str]
    ) -> Sequence[int | None]:
        """Returns the model's number for each declared name, or None where there is none."""
        by_name = _numbers_by_name(names)
        matches = [_match_name(name, by_name) for name in declared_names]
        if any(match not in (None, i) for i, match in enumerate(matches)):
            self.notes.append(
                "The data numbers its classes unlike the model; they are matched by name."
            )
            return matches
        n_declared = len(declared_names)
        counts_fit = n_declared == self._n_classes if names else n_declared <= self._n_classes
        if None not in matches or not counts_fit:
            return matches
        unmatched = [
            f"{name} as {names[i] if names else i}"
            for i, name in enumerate(declared_names)
            if matches[i] is None
        ]
        self.notes.append(
            f"Classes that the model does not name go by number: {short_list(unmatched)}."
        )
        return range(n_declared)

    def _unknown(self, label: str, names: Sequence[str]) -> HeadgaugeError:
        naming = f"or named {short_list(names)}" if names else "and have no names"
        advice = f"list the data's labels in the model's order with {option('labels')} and a file"
        if not names:  # Alphabetical order is no guess to offer for a model that gives its order.
            advice += (
                f", or use {option('labels', 'sorted')} if it was trained on them in sorted order"
            )
        return HeadgaugeError(
            f"The label {label!r:.80} in {self._source} is not one of the model's classes, which "
            f"are numbered 0 to {self._n_classes - 1} {naming}; {advice}."
        )


def plain_class_name(name: object) -> str:
    """Returns a class's name in lower case, with single spaces for underscores and white space."""
    return " ".join(str(name).replace("_", " ").lower().split())


def _user_names(options: DataOptions, names_in_data: Iterable[str]) -> list[str] | None:
    """Returns the class names that the option `labels` gives, or None if it is not set."""
    labels = options.labels
    if labels is None:
        return None
    if labels == "sorted":
        return sorted({name.strip() for name in names_in_data})
    if not isinstance(labels, str | os.PathLike):
        return [str(name) for name in labels]
    path = Path(labels)
    if not path.is_file():
        raise HeadgaugeError(f"There is no file {path} for {option('labels')}.")
    return [line.strip() for line in read_utf8(path).splitlines() if line.strip()]


def _numbers_by_name(names: Sequence[str]) -> dict[str, int]:
    """Maps each whole name, and each synonym in one such as "tench, Tinca tinca", to its class."""
    synonyms = _unambiguous([name.split(",") for name in names])
    whole_names = _unambiguous([[name] for name in names])
    return synonyms | whole_names


def _unambiguous(names_of_each_class: Sequence[Sequence[str]]) -> dict[str, int]:
    """Maps each plain name that only one class has to the number of that class."""
    owners = defaultdict(set)
    for number, names in enumerate(names_of_each_class):
        for name in names:
            owners[plain_class_name(name)].add(number)
    return {name: min(numbers) for name, numbers in owners.items() if len(numbers) == 1}


def _match_name(name: str, by_name: Mapping[str, int]) -> int | None:
    """Returns the class of that name, or the only one that it abbreviates, as "neg" does."""
    plain = plain_class_name(name)
    if plain in by_name or len(plain) < _SHORTEST_ABBREVIATION:
        return by_name.get(plain)
    abbreviated = {by_name[word] for word in by_name if word.startswith(plain) and word.isalpha()}
    return min(abbreviated) if len(abbreviated) == 1 else None
