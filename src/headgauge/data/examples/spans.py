"""Builds examples from rows with a question, its context and an answer inside that context."""

import re

import torch

from headgauge.batch import Example, InputSpec
from headgauge.data.examples.tokenising import Tokenised, within
from headgauge.data.options import DataOptions
from headgauge.data.tables.cells import Answer
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import encode, most_characters, require_tokenizer, row_length
from headgauge.errors import HeadgaugeError


def span_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Encodes a question and its context, of which only the context is ever cut.

    The targets are the answer's first and last token. Both are 0 where there is no answer.
    """
    tokenizer = require_tokenizer(spec)
    if not getattr(tokenizer, "is_fast", False):
        raise HeadgaugeError(
            "Finding an answer's tokens needs a tokenizer that gives offsets, one with a "
            "tokenizer.json."
        )
    length = row_length(spec, options)
    longest = most_characters(length)
    question = row.text[:longest]
    context = row.text_pair or ""
    n_special = tokenizer.num_special_tokens_to_add(pair=True)
    if len(encode(tokenizer, question)) + n_special >= length:
        raise Skipped(f"with no room for the context in {length} tokens")
    encoded, was_cut = within(
        length,
        tokenizer,
        question,
        context[:longest],
        truncation="only_second",
        return_offsets_mapping=True,
    )
    keys = ["input_ids"]
    if spec.takes_segments and "token_type_ids" in encoded:
        keys.append("token_type_ids")
    inputs = {key: torch.tensor(encoded[key]) for key in keys}

    if row.span is None:
        targets = None
    elif not row.span.text.strip():
        targets = torch.tensor([0, 0])
    else:
        start, end = _find_answer(row.span, context)
        offsets = encoded["offset_mapping"]
        in_context = [i for i, part in enumerate(encoded.sequence_ids()) if part == 1]
        covering = [i for i in in_context if offsets[i][0] < end and offsets[i][1] > start]
        is_whole = covering and offsets[covering[0]][0] <= start and offsets[covering[-1]][1] >= end
        if not covering or (was_cut and not is_whole):
            raise Skipped(f"because the answer lies beyond {length} tokens")
        targets = torch.tensor([covering[0], covering[-1]])
    return Tokenised(Example(inputs=inputs, targets=targets), was_cut)


def _find_answer(answer: Answer, context: str) -> tuple[int, int]:
    """Returns the answer's characters: nearest to its stated start, or first as whole words."""
    pattern = r"\s+".join(re.escape(word) for word in answer.text.split())
    # The lookahead finds places that overlap, too.
    places = [match.span(1) for match in re.finditer(f"(?=({pattern}))", context)]
    if not places:
        raise Skipped("because the answer is not in the context")
    stated_start = answer.start
    if stated_start is not None:
        return min(places, key=lambda place: abs(place[0] - stated_start))
    as_whole_words = re.search(rf"(?<!\w){pattern}(?!\w)", context)
    return as_whole_words.span() if as_whole_words else places[0]
