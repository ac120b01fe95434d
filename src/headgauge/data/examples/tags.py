"""Builds examples from rows that hold words and a tag for each word."""

from collections.abc import Sequence

import torch

from headgauge.batch import InputSpec
from headgauge.data.dataset import DataOptions
from headgauge.data.examples.tokenising import Tokenised
from headgauge.data.tables.classes import NO_LABEL
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import (
    clipped,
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
    before, after = wrapping(tokenizer)
    room = max(length - len(before) - len(after), 0)
    # One word more than can fit is enough to tell that the row is cut.
    words = [clipped(word, tokenizer, length) for word in _words(row)[: length + 1]]
    ids_of_each_word = tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]
    text_ids = [token for word_ids in ids_of_each_word for token in word_ids]
    ids = [*before, *text_ids[:room], *after]
    was_cut = len(text_ids) > room
    if row.target is None:
        return Tokenised(from_ids(ids, spec, seed=options.seed, number=row.number), was_cut)

    text_tags = []
    for word_ids, tag in zip(ids_of_each_word, row.target.tolist(), strict=False):
        text_tags += [tag if i == 0 else NO_LABEL for i in range(len(word_ids))]
    tags = [NO_LABEL] * len(before) + text_tags[:room] + [NO_LABEL] * len(after)
    example = with_position_targets({"input_ids": torch.tensor(ids)}, torch.tensor(tags))
    return Tokenised(example, was_cut)


def _words(row: Row) -> Sequence[str]:
    """Returns a row's words. A text without tags stays whole, for the tokenizer to split."""
    if row.words is not None:
        words = row.words
    elif row.target is not None:
        words = row.text.split()
    else:
        words = [row.text.strip()]
    if row.target is not None and len(row.target) != len(words):
        raise HeadgaugeError(
            f"There are {len(words)} words and {len(row.target)} tags in {row.where}; give a list "
            "of words, and one tag for each."
        )
    if not words:
        raise Skipped("for lack of a text")
    return words
