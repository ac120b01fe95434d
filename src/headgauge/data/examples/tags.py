"""Builds examples from rows that hold words and a tag for each word."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from headgauge.batch import InputSpec
from headgauge.data.examples.tokenising import Tokenised, within
from headgauge.data.options import DataOptions
from headgauge.data.tables.classes import NO_LABEL
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import (
    clipped,
    encode,
    from_ids,
    require_tokenizer,
    row_length,
    with_position_targets,
    wrapping,
)
from headgauge.errors import HeadgaugeError


def tagged_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Scores each word's tag at the word's first token."""
    tokenizer = require_tokenizer(spec)
    length = row_length(spec, options)
    # One word more than can fit is enough to tell that the row is cut.
    words = [clipped(word, tokenizer, length) for word in _words(row)[: length + 1]]
    if _glues_words(tokenizer):
        words[1:] = [f" {word}" for word in words[1:]]
    encoded, was_cut = within(length, tokenizer, words, is_split_into_words=True)
    ids = encoded["input_ids"]
    if row.target is None:
        return Tokenised(from_ids(ids, spec, seed=options.seed, number=row.number), was_cut)

    owners = encoded.word_ids() if encoded.is_fast else _word_ids(tokenizer, words, len(ids))
    tags = [
        NO_LABEL if word in (None, word_before) else int(row.target[word])
        for word_before, word in itertools.pairwise([None, *owners])
    ]
    example = with_position_targets({"input_ids": torch.tensor(ids)}, torch.tensor(tags))
    return Tokenised(example, was_cut)


def _glues_words(tokenizer: Any) -> bool:
    """Tells whether the tokenizer leaves out the spaces between words that come in a list."""
    split = tokenizer(["a", "a"], is_split_into_words=True, add_special_tokens=False)
    return bool(split["input_ids"] != encode(tokenizer, "a a"))


def _word_ids(tokenizer: Any, words: Sequence[str], n_tokens: int) -> list[int | None]:
    """Returns the word of each token, for a tokenizer in Python, which encodes each word alone."""
    before, after = wrapping(tokenizer)
    owners = [number for number, word in enumerate(words) for _ in encode(tokenizer, word)]
    n_ordinary = n_tokens - len(before) - len(after)
    return [*[None] * len(before), *owners[:n_ordinary], *[None] * len(after)]


def _words(row: Row) -> Sequence[str]:
    """Returns a row's words. A text without tags stays whole, for the tokenizer to split."""
    if row.words is not None:
        words = row.words
    elif row.target is not None:
        words = row.text.split()
    else:
        words = [row.text]
    if row.target is not None and len(row.target) != len(words):
        raise HeadgaugeError(
            f"There are {len(words)} words and {len(row.target)} tags in {row.where}; give a list "
            "of words, and one tag for each."
        )
    if not words:
        raise Skipped("for lack of a text")
    return words
