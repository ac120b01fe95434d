"""Probes that need no data. They are seeded, and made of the model's own ordinary tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from headgauge.batch import Example, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.text import SAMPLE
from headgauge.data.tokens import encode, fill_in, next_token, wrapping
from headgauge.errors import Unsupported

DESCRIPTIONS = {
    "dup": "a run of tokens shown twice, scored on the second showing",
    "control": "the same tokens on their first showing, where there is nothing to copy",
    "lookup": "pairs of key and value, then a key again, scored on its value",
    "count": "consecutive numbers, scored from the third on",
}
DEFAULT_EXAMPLES = 4
_RUN, _PAIRS, _QUERIES, _NUMBERS = 24, 5, 3, 8


def available(spec: InputSpec) -> list[str]:
    if "text" in spec.modalities and spec.vocab_size:
        if spec.task.causal:
            return list(DESCRIPTIONS)
        if spec.task.hides_tokens and getattr(spec.tokenizer, "mask_token_id", None) is not None:
            return ["dup"]
    return []


@dataclass(frozen=True)
class Repeats:
    """Rows in which `length` tokens from position `start` on are shown twice."""

    ids: torch.Tensor
    start: int
    length: int

    def dataset(self, spec: InputSpec) -> Dataset:
        return Dataset.of([*map(next_token, self.ids)], spec, "the probe dup")


class Maker:
    def __init__(self, spec: InputSpec, *, count: int | None, seed: int) -> None:
        self.spec, self.count, self.seed = spec, count or DEFAULT_EXAMPLES, seed
        self.words = _ordinary_tokens(spec)
        self.before, self.after = wrapping(spec.tokenizer)
        if spec.task.causal:
            start = getattr(spec.tokenizer, "bos_token_id", None)
            self.before, self.after = [] if start is None else [start], []
        self.room = (spec.max_length or 1024) - len(self.before) - len(self.after)
        if min(self.room // 2, len(self.words)) < 2 * _QUERIES:
            raise Unsupported("The model's window or vocabulary is too small for the probes.")

    def _random(self, kind: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, kind, number])

    def repeats(self) -> Repeats:
        length = min(_RUN, self.room // 2, len(self.words))
        runs = (self._random(0, i).permutation(self.words)[:length] for i in range(self.count))
        rows = [[*self.before, *run.tolist() * 2, *self.after] for run in runs]
        return Repeats(torch.tensor(rows), len(self.before), length)

    def dataset(self, names: Sequence[str]) -> Dataset:
        """One data set with a mask for each probe, so that one sweep scores them all."""
        examples = self._repeated() if {"dup", "control"} & {*names} else []
        examples += [self._lookup(i) for i in range(self.count) if "lookup" in names]
        examples += [self._counting(i) for i in range(self.count) if "count" in names]

        def with_every_mask(example: Example) -> Example:
            nothing = torch.zeros_like(next(iter(example.masks.values())))
            return replace(example, masks={n: example.masks.get(n, nothing) for n in names})

        return Dataset.of([*map(with_every_mask, examples)], self.spec, "the built-in probes")

    def _repeated(self) -> list[Example]:
        repeats = self.repeats()
        place, n = torch.arange(repeats.ids.shape[1]) - repeats.start, repeats.length
        if self.spec.task.hides_tokens:
            hidden = (place > n) & (place < 2 * n) & (place % 3 == 1)
            return [fill_in(ids, hidden, self.spec, "dup") for ids in repeats.ids]
        # The first token of either showing cannot be known, so it is not scored.
        masks = {"dup": place >= n, "control": (place >= 0) & (place < n - 1)}
        return [
            Example(
                inputs={"input_ids": ids[:-1]},
                targets=ids[1:],
                masks={name: mask[:-1] for name, mask in masks.items()},
            )
            for ids in repeats.ids
        ]

    def _lookup(self, number: int) -> Example:
        random, tokenizer = self._random(1, number), self.spec.tokenizer
        pairs = random.permutation(self.words)[: 2 * min(_PAIRS, len(self.words) // 2)]
        pairs = pairs.reshape(-1, 2).tolist()
        link = encode(tokenizer, "a:")[-1:] if tokenizer else []
        pairs = pairs[: max(self.room // (2 + len(link)) - _QUERIES, 1)]
        asked = [pairs[i] for i in random.permutation(len(pairs))[:_QUERIES]]
        pieces = [([key, *link, value], False) for key, value in pairs]
        for key, value in asked:
            pieces += [([key, *link], False), ([value], True)]
        return self._scored(pieces, "lookup")

    def _counting(self, number: int) -> Example:
        """Without a tokenizer, the numbers are the ids themselves."""
        random, tokenizer = self._random(2, number), self.spec.tokenizer
        if tokenizer is None:
            first = int(random.integers(max(len(self.words) - _NUMBERS, 1)))
            numbers = [[token] for token in self.words[first : first + _NUMBERS]]
        else:
            first = int(random.integers(3, 80))
            numbers = [encode(tokenizer, f" {n}") for n in range(first, first + _NUMBERS)]
        return self._scored([(ids, i > 1) for i, ids in enumerate(numbers)], "count")

    def _scored(self, pieces: list[tuple[list[int], bool]], name: str) -> Example:
        pieces = [(self.before, False), *pieces]
        ids = [token for tokens, _ in pieces for token in tokens][: self.spec.max_length]
        scored = torch.tensor([flag for tokens, flag in pieces for _ in tokens])[: len(ids)]
        return next_token(ids, scored.roll(-1), name)


def _ordinary_tokens(spec: InputSpec) -> list[int]:
    """Common whole words where the tokenizer has enough. Random ids can be far from any text."""
    tokenizer, size = spec.tokenizer, spec.vocab_size or 0
    if tokenizer is None:  # Special tokens gather at both ends of a vocabulary.
        return list(range(min(size // 8, 1000), min(size - size // 8, 10_000)))
    text = SAMPLE.read_text(encoding="utf-8")
    spelled = [encode(tokenizer, f" {word}") for word in {*re.findall(r"\b[a-z]{4,}\b", text)}]
    whole = {ids[0] for ids in spelled if len(ids) == 1}
    found = whole if len(whole) > 4 * _RUN else {*encode(tokenizer, text)}
    return sorted(token for token in found - {*tokenizer.all_special_ids} if token < size)
