"""Makes the probes that need no data, at random from the model's own ordinary tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from headgauge.batch import Example, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.text import SAMPLE
from headgauge.data.tokens import encode, fill_in, next_token, opening, wrapping
from headgauge.errors import Unsupported

DESCRIPTIONS = {
    "dup": "a run of tokens shown twice, scored on the second showing",
    "control": "the same tokens on their first showing, where there is nothing to copy",
    "lookup": "pairs of key and value, then a key again, scored on its value",
    "count": "consecutive numbers, scored from the third on",
}
DEFAULT_EXAMPLES = 4
_RUN_LENGTH = 24  # In dup and control.
_N_PAIRS = 5  # In lookup, where some of their keys are then asked for.
_N_ASKED = 3
_N_NUMBERS = 8  # In count.
_DEFAULT_WINDOW = 1024  # For a model that states no longest input.
_RANDOM_STREAMS = {"dup": 0, "lookup": 1, "count": 2}


def available(spec: InputSpec) -> list[str]:
    """Returns the names of the built-in probes that suit a model."""
    if "text" not in spec.modalities or not spec.vocab_size:
        return []
    if spec.task.causal:
        return list(DESCRIPTIONS)
    has_mask_token = getattr(spec.tokenizer, "mask_token_id", None) is not None
    return ["dup"] if spec.task.hides_tokens and has_mask_token else []


@dataclass(frozen=True)
class Repeats:
    """Holds rows in which the `length` tokens from position `start` on are shown twice."""

    ids: torch.Tensor
    start: int
    length: int

    def dataset(self, spec: InputSpec) -> Dataset:
        """Returns the whole rows as data, on which attention patterns can be scored."""
        return Dataset.of([next_token(row) for row in self.ids], spec, "the probe dup")


class _Phrase(NamedTuple):
    """Holds some tokens of a probe's text, and says whether predicting them is scored."""

    ids: list[int]
    is_scored: bool = False


class ProbeMaker:
    """Makes `count` examples of each built-in probe, sized to a model's window and vocabulary."""

    def __init__(self, spec: InputSpec, *, count: int | None, seed: int) -> None:
        self._spec = spec
        self._count = count or DEFAULT_EXAMPLES
        self._seed = seed
        self._words = _ordinary_tokens(spec)
        self._opening, self._closing = _special_tokens_around(spec)
        n_special = len(self._opening) + len(self._closing)
        self._room = (spec.max_length or _DEFAULT_WINDOW) - n_special
        if min(self._room // 2, len(self._words)) < 2 * _N_ASKED:
            raise Unsupported("The model's window or vocabulary is too small for the probes.")

    def repeats(self) -> Repeats:
        """Returns the rows of the probes dup and control. No token comes twice within a run."""
        length = min(_RUN_LENGTH, self._room // 2, len(self._words))
        rows = []
        for number in range(self._count):
            run = self._random("dup", number).permutation(self._words)[:length].tolist()
            rows.append(self._opening + run + run + self._closing)
        return Repeats(torch.tensor(rows), len(self._opening), length)

    def dataset(self, names: Sequence[str]) -> Dataset:
        """Returns one data set with a mask for each named probe, so one sweep scores them all."""
        examples = []
        if "dup" in names or "control" in names:
            examples += self._repeating_examples()
        if "lookup" in names:
            examples += [self._lookup_example(number) for number in range(self._count)]
        if "count" in names:
            examples += [self._counting_example(number) for number in range(self._count)]
        examples = [_with_masks(example, names) for example in examples]
        return Dataset.of(examples, self._spec, "the built-in probes")

    def _random(self, probe: str, number: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, _RANDOM_STREAMS[probe], number])

    def _repeating_examples(self) -> list[Example]:
        repeats = self.repeats()
        length = repeats.length
        offset = torch.arange(repeats.ids.shape[1]) - repeats.start
        if self._spec.task.hides_tokens:
            # Only every third token is hidden, so that its neighbours show what to copy.
            hidden = (offset > length) & (offset < 2 * length) & (offset % 3 == 1)
            return [fill_in(ids, hidden, self._spec, "dup") for ids in repeats.ids]
        # The first token of either showing cannot be known, so its prediction is not scored.
        offset = offset[:-1]
        masks = {"dup": offset >= length, "control": (offset >= 0) & (offset < length - 1)}
        return [
            Example(inputs={"input_ids": ids[:-1]}, targets=ids[1:], masks=masks)
            for ids in repeats.ids
        ]

    def _lookup_example(self, number: int) -> Example:
        random = self._random("lookup", number)
        tokenizer = self._spec.tokenizer
        colon = encode(tokenizer, "a:")[-1:] if tokenizer else []  # As it is spelled after a word.
        n_fitting = max(self._room // (2 + len(colon)) - _N_ASKED, 1)
        n_pairs = min(_N_PAIRS, len(self._words) // 2, n_fitting)
        pairs = random.permutation(self._words)[: 2 * n_pairs].reshape(-1, 2).tolist()
        phrases = [_Phrase([key, *colon, value]) for key, value in pairs]
        for asked in random.permutation(n_pairs)[:_N_ASKED]:
            key, value = pairs[asked]
            phrases += [_Phrase([key, *colon]), _Phrase([value], is_scored=True)]
        return self._example_of(phrases, "lookup")

    def _counting_example(self, number: int) -> Example:
        random = self._random("count", number)
        tokenizer = self._spec.tokenizer
        if tokenizer is None:  # The ids themselves then stand for the numbers.
            first = int(random.integers(max(len(self._words) - _N_NUMBERS, 1)))
            numbers = [[token] for token in self._words[first : first + _N_NUMBERS]]
        else:
            first = int(random.integers(3, 80))
            numbers = [encode(tokenizer, f" {n}") for n in range(first, first + _N_NUMBERS)]
        phrases = [_Phrase(ids, is_scored=i >= 2) for i, ids in enumerate(numbers)]
        return self._example_of(phrases, "count")

    def _example_of(self, phrases: Sequence[_Phrase], probe: str) -> Example:
        ids = list(self._opening)
        is_scored = [False] * len(ids)
        for phrase in phrases:
            ids += phrase.ids
            is_scored += [phrase.is_scored] * len(phrase.ids)
        window = slice(self._spec.max_length)
        # A token is scored at the position before it, where it is predicted.
        return next_token(ids[window], torch.tensor(is_scored[window]).roll(-1), probe)


def _with_masks(example: Example, names: Sequence[str]) -> Example:
    """Gives an example exactly the masks `names`. Those that it lacked score nothing."""
    nothing = torch.zeros_like(next(iter(example.masks.values())))
    return replace(example, masks={name: example.masks.get(name, nothing) for name in names})


def _special_tokens_around(spec: InputSpec) -> tuple[list[int], list[int]]:
    """Returns the tokens that open a probe's text, and those that close it."""
    if not spec.task.causal:
        return wrapping(spec.tokenizer)
    return opening(spec.tokenizer), []


def _ordinary_tokens(spec: InputSpec) -> list[int]:
    """Returns tokens of common words, since random ids can be far from any text.

    They are whole words if the tokenizer has enough of those.
    """
    tokenizer = spec.tokenizer
    vocab_size = spec.vocab_size or 0
    if tokenizer is None:
        margin = vocab_size // 8  # Special tokens gather at both ends of a vocabulary.
        return list(range(min(margin, 1000), min(vocab_size - margin, 10_000)))
    text = SAMPLE.read_text(encoding="utf-8")
    words = set(re.findall(r"\b[a-z]{4,}\b", text))
    spellings = [encode(tokenizer, f" {word}") for word in words]
    tokens = {ids[0] for ids in spellings if len(ids) == 1}
    if len(tokens) <= 4 * _RUN_LENGTH:
        tokens = set(encode(tokenizer, text))
    tokens -= set(tokenizer.all_special_ids)
    return sorted(token for token in tokens if token < vocab_size)
