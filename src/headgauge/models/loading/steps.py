"""Reads the training steps of a run's checkpoints, from what they store and from their names.

All checkpoints are dated by one kind of count, so that epochs are never sorted among steps.
"""

import itertools
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from headgauge.errors import HeadgaugeError, short_list
from headgauge.spelling import option


class Count(Enum):
    """Lists the kinds of count that can date a checkpoint."""

    GLOBAL_STEP = "stored global step"
    STORED_STEP = "stored step"
    NAMED_STEP = "step in the name"
    STORED_ITERATION = "stored iteration"
    NAMED_ITERATION = "iteration in the name"
    UPDATES = "step in the optimiser's state"
    NAMED_EPOCH = "epoch in the name"
    NUMBER = "number in the name"
    STORED_EPOCH = "stored epoch"
    NAMED_STAGE = "stage in the name"  # It dates nothing, but steps may start again in each.


# None stands for a count of which a name holds several.
Counts: TypeAlias = dict[Count, int | None]

_KEYS = {
    Count.GLOBAL_STEP: (
        *("global_step", "global_steps", "step_count"),
        *("optimizer_step", "num_updates", "completed_steps"),
    ),
    Count.STORED_STEP: ("step", "steps", "current_step"),
    Count.STORED_ITERATION: ("iter_num", "iteration", "iter"),
    Count.STORED_EPOCH: ("epoch",),
}
_NESTS = ("meta", "metadata", "trainer_state", "train_state", "state")  # They may hold those keys.
_WORDS = {
    Count.NAMED_STEP: r"[a-z]*steps?",
    Count.NAMED_ITERATION: r"[a-z]*iter(s|ations?)?|it|ba",
    Count.NAMED_EPOCH: r"[a-z]*epochs?|ep",
    Count.NAMED_STAGE: r"stage|phase",
}
_NO_COUNT = r"[a-z]*(loss|acc|accuracy|ppl|score|seed|rank|fold)|lr"
# The counts of one line are in one unit, so some checkpoints may have one and the rest another.
_STEPS = (Count.GLOBAL_STEP, Count.STORED_STEP, Count.NAMED_STEP)
_ITERATIONS = (Count.STORED_ITERATION, Count.NAMED_ITERATION)
_STEP_UNITS = (_STEPS, _ITERATIONS, (Count.UPDATES,))
_OTHER_UNITS = ((Count.NAMED_EPOCH,), (Count.NUMBER,), (Count.STORED_EPOCH,))
_NEVER_FALLING = (Count.NAMED_EPOCH, Count.STORED_EPOCH, Count.NAMED_STAGE)

_HASH = re.compile(
    r"(?<![a-z\d])(?!ba\d+(?![a-z\d]))(?=\d*[a-f])(?=[a-f]*\d)[a-f\d]{7,}(?![a-z\d])"
)
_DECIMAL_WITHOUT_POINT = re.compile(r"(?<=loss|.acc|.ppl)([_=-]?\d{1,2})_(?=\d+(\.[a-z]|$))")
_GROUPED_DIGITS = re.compile(r"step\D?\d{1,3}([_,]\d{3})+(?!\d)")
_TOKEN = re.compile(r"(\d+(?:\.\d+)?(?:e-\d+)?)([kmb](?![a-z\d]))?|[a-z]+")
_FACTORS = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9}
_GENERIC_STEMS = ("model", "pytorch_model", "ckpt", "checkpoint")
_SKIPPED_SHARE = 0.02  # Of the updates, which an optimiser may pass over in mixed precision.


def stored_counts(content: Mapping[str, Any]) -> Counts:
    """Returns the counts that a trainer has stored beside the weights."""
    counts: Counts = {}
    tables = [content, *(content[key] for key in _NESTS if isinstance(content.get(key), Mapping))]
    for count, keys in _KEYS.items():
        values = [_whole_number(table.get(key)) for table in tables for key in keys]
        if known := [value for value in values if value is not None]:
            counts[count] = known[0]
    updates = [
        _whole_number(of_weight.get("step"))
        for entry in content.values()
        for optimiser in (entry if isinstance(entry, list) else [entry])
        if isinstance(optimiser, Mapping) and "param_groups" in optimiser
        for of_weight in optimiser.get("state", {}).values()
        if isinstance(of_weight, Mapping)
    ]
    if any(updates):
        counts[Count.UPDATES] = max(filter(None, updates))
    return counts


def _whole_number(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_whole = isinstance(value, numbers.Real) and float(value).is_integer()
    return int(value) if is_whole else None


def stored_step(counts: Counts) -> int | None:
    """Returns the step of one checkpoint by itself, if it stores any."""
    unit = _shared_unit([counts], _STEP_UNITS)
    return _in_unit([counts], unit)[0] if unit else None


def read_steps(stored: Mapping[str, Counts]) -> tuple[dict[str, int], str | None]:
    """Returns the step of each named checkpoint that gives one, or refuses if they leave a doubt.

    The second result says what stands for the step, where that is not known to be one.
    """
    named = _named_counts(list(stored))
    counts = {name: stored[name] | named[name] for name in stored if stored[name] or named[name]}
    if not counts:
        return {}, None
    unit = _shared_unit(list(counts.values()), (*_STEP_UNITS, *_OTHER_UNITS))
    if unit is None:
        described = [f"{name} has {_described(of_one)}" for name, of_one in counts.items()]
        raise _doubt(f"the checkpoints share no one count ({short_list(described, 3)})")
    steps = dict(zip(counts, _in_unit(list(counts.values()), unit), strict=True))
    if not all(Count.GLOBAL_STEP in of_one for of_one in counts.values()):
        # An optimiser's state may have been started afresh.
        also = [Count.NUMBER] if Count.UPDATES in unit else []
        for count in (*_NEVER_FALLING, *also):
            _check_order(steps, {name: counts[name].get(count) for name in counts}, count)
    return steps, unit[0].value if unit in _OTHER_UNITS else None


def how_to_give_steps() -> str:
    """Returns the advice that goes with a step which cannot be read."""
    return f"give the steps yourself, as in {option('checkpoints', {100: 'a.pt', 200: 'b.pt'})}"


def _doubt(why: str) -> HeadgaugeError:
    return HeadgaugeError(f"The steps cannot be read, since {why}; {how_to_give_steps()}.")


def _described(counts: Counts) -> str:
    return " and ".join(
        f"more than one {count.value}" if value is None else f"{value} as the {count.value}"
        for count, value in counts.items()
    )


def _first(counts: Counts, unit: Sequence[Count]) -> int | None:
    return next((counts[count] for count in unit if counts.get(count) is not None), None)


def _shared_unit(
    counts: Sequence[Counts], units: Sequence[tuple[Count, ...]]
) -> tuple[Count, ...] | None:
    """Returns the first of `units` in which every checkpoint has a count."""
    for unit in units:
        if all(_first(of_one, unit) is not None for of_one in counts):
            return unit
    return None


def _in_unit(counts: Sequence[Counts], unit: Sequence[Count]) -> list[int]:
    """Returns each checkpoint's count, or its optimiser's if that count is of micro-batches."""
    values = [_first(of_one, unit) or 0 for of_one in counts]
    if unit not in (_STEPS, _ITERATIONS):
        return values
    updates = [of_one.get(Count.UPDATES) for of_one in counts]
    pairs = [(value, n) for value, n in zip(values, updates, strict=True) if n]
    most_counted, most_updates = max(pairs, default=(1, 1))
    per_update = round(most_counted / most_updates)
    accumulates = per_update > 1 and all(
        abs(value / per_update - n) <= 1 + _SKIPPED_SHARE * n for value, n in pairs
    )
    if not accumulates:
        return values
    return [n or value // per_update for value, n in zip(values, updates, strict=True)]


def _check_order(steps: Mapping[str, int], others: Mapping[str, int | None], count: Count) -> None:
    """Refuses steps along which another count falls, as those do that start again in each epoch."""
    known = sorted((steps[name], n, name) for name, n in others.items() if n is not None)
    for (_, before, first), (_, after, second) in itertools.pairwise(known):
        if after < before:
            raise _doubt(f"{first} comes before {second} by step, and after it by {count.value}")


class _Number(NamedTuple):
    """Holds a whole number in a name."""

    word: str  # What the name calls it, or else the token before it.
    value: int
    is_in_word: bool  # As in "gpt2" and "v2".


def _named_counts(names: Sequence[str]) -> dict[str, Counts]:
    """Returns the counts in each name. A number that all the names have dates none of them."""
    if not names:
        return {}
    numbers_in = dict(zip(names, map(_whole_numbers, _own_parts(names)), strict=True))
    common = set.intersection(*map(set, numbers_in.values()))
    differing = {name: [n for n in numbers_in[name] if n not in common] for name in names}
    if any(differing.values()):
        numbers_in = differing
    bare = {name: [n for n in numbers_in[name] if _called(n.word) is None] for name in names}
    if len({n.word for of_one in bare.values() for n in of_one}) > 1 and (
        not any(differing.values()) or all(len(of_one) <= 1 for of_one in bare.values())
    ):  # The 2 of "final_v2" is not of a kind with the 100 of "ckpt_100".
        bare = {name: [n for n in bare[name] if not n.is_in_word] for name in names}
    counts: dict[str, Counts] = {name: {} for name in names}
    for name in names:
        for number in numbers_in[name]:
            count = Count.NUMBER if number in bare[name] else _called(number.word)
            if count:
                agrees = counts[name].get(count, number.value) == number.value
                counts[name][count] = number.value if agrees else None
    return counts


def _own_parts(names: Sequence[str]) -> list[str]:
    """Returns the names without the folders that all share, whose numbers are those of the run."""
    paths = [Path(os.path.abspath(name)) for name in names]  # noqa: PTH100 (links keep their names)
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    if len(paths) == 1 and not _whole_numbers(paths[0].name):
        names_a_count = any(_called(number.word) for number in _whole_numbers(shared.name))
        if names_a_count or paths[0].stem in _GENERIC_STEMS:
            shared = shared.parent
    parts = [path.relative_to(shared).as_posix() for path in paths]
    # This is the name that the Trainer of transformers gives to a step's folder.
    return [re.sub(r"(^|/)checkpoint-(?=\d+(/|$))", r"\1step-", part) for part in parts]


def _whole_numbers(name: str) -> list[_Number]:
    """Returns the numbers that could count something: no decimal, hash, loss or seed does."""
    name = _DECIMAL_WITHOUT_POINT.sub(r"\1.", _HASH.sub("", name.lower()))
    name = _GROUPED_DIGITS.sub(lambda match: re.sub(r"(?<=\d)[_,]", "", match[0]), name)
    tokens = list(_TOKEN.finditer(name))
    words = ["" if token[1] else token[0] for token in tokens]
    found = []
    for i, token in enumerate(tokens):
        if not token[1]:
            continue
        value = Decimal(token[1]) * _FACTORS[token[2]]
        word = words[i - 1] if i else ""
        is_whole = value % 1 == 0 and (token[1].isdigit() or token[2])
        if not is_whole or re.fullmatch(_NO_COUNT, word):
            continue
        is_in_word = bool(word) and tokens[i - 1].end() == token.start()
        following, *beyond = words[i + 1 : i + 3] or [""]
        if not _called(word) and _called(following) and beyond != [""]:  # As in "500_steps".
            word = following
        found.append(_Number(word, int(value), is_in_word))
    return found


def _called(word: str) -> Count | None:
    """Returns the kind of count that `word` names, if any."""
    return next((count for count, words in _WORDS.items() if re.fullmatch(words, word)), None)
