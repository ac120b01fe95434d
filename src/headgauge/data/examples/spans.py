"""Rows whose targets lie in their own text: a tag for each word, or the span of an answer."""

import re

import torch

from headgauge.batch import MAIN, Example, InputSpec
from headgauge.data.dataset import DataOptions
from headgauge.data.tables.cells import Answer
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import clipped, from_ids, require_tokenizer, row_length, wrapping
from headgauge.errors import HeadgaugeError


def tagged_example(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
    """Each word's tag is scored at its first piece."""
    tokenizer, length = require_tokenizer(spec), row_length(spec, options)
    before, after = wrapping(tokenizer)
    room = max(length - len(before) - len(after), 0)
    whole = row.words is None and row.label is None
    words = [row.text.strip()] if whole else row.text.split() if row.words is None else row.words
    if row.label is not None and len(row.label) != len(words):
        raise HeadgaugeError(
            f"There are {len(words)} words and {len(row.label)} tags in {row.where}; give a list "
            "of words, and one tag for each."
        )
    if not words:
        raise Skipped("for lack of a text")
    kept = [clipped(word, tokenizer, length) for word in words[: length + 1]]
    pieces = tokenizer(kept, add_special_tokens=False, verbose=False)["input_ids"]
    inner = [token for word in pieces for token in word]
    ids, cut = [*before, *inner[:room], *after], len(inner) > room
    if row.label is None:
        return from_ids(ids, spec, seed=options.seed, number=row.number), cut
    pairs = zip(pieces, row.label.tolist(), strict=False)
    tags = [-1 if i else tag for word, tag in pairs for i in range(len(word))]
    targets = torch.tensor([-1] * len(before) + tags[:room] + [-1] * len(after))
    inputs = {"input_ids": torch.tensor(ids)}
    return Example(inputs=inputs, targets=targets.clamp_min(0), masks={MAIN: targets >= 0}), cut


def span_example(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
    """The question and its context. Only the context is cut."""
    tokenizer, length = require_tokenizer(spec), row_length(spec, options)
    if not getattr(tokenizer, "is_fast", False):
        raise HeadgaugeError(
            "Finding an answer's tokens needs a tokenizer that gives offsets, one with a "
            "tokenizer.json."
        )
    context = row.text_pair or ""
    question, seen = (clipped(text, None, length) for text in (row.text.strip(), context))
    encoded = tokenizer(question, seen, return_offsets_mapping=True, verbose=False)
    inside = [i for i, part in enumerate(encoded.sequence_ids()) if part == 1]
    excess = max(len(encoded["input_ids"]) - length, 0)
    if excess >= len(inside):
        raise Skipped(f"with no room for the context in {length} tokens")
    inside, dropped = inside[: len(inside) - excess], {*inside[len(inside) - excess :]}
    inputs = {
        key: torch.tensor([value for i, value in enumerate(encoded[key]) if i not in dropped])
        for key in ("input_ids", *["token_type_ids"] * spec.takes_segments)
        if key in encoded
    }
    if row.span is None or not row.span.text.strip():
        targets = None if row.span is None else torch.tensor([0, 0])
        return Example(inputs=inputs, targets=targets), excess > 0
    start, end = _characters(row.span, context)
    offsets = encoded["offset_mapping"]
    covering = [i for i in (*inside, *dropped) if offsets[i][0] < end and offsets[i][1] > start]
    if not covering or dropped.intersection(covering):
        raise Skipped(f"because the answer lies beyond {length} tokens")
    return Example(inputs=inputs, targets=torch.tensor([covering[0], covering[-1]])), excess > 0


def _characters(answer: Answer, context: str) -> tuple[int, int]:
    """Where the answer stands: nearest to its stated start, or else first as whole words."""
    words = r"\s+".join(map(re.escape, answer.text.split()))
    places = [match.span(1) for match in re.finditer(f"(?=({words}))", context)]
    if not places:
        raise Skipped("because the answer is not in the context")
    if (stated := answer.start) is not None:
        return min(places, key=lambda place: abs(place[0] - stated))
    whole = re.search(rf"(?<!\w){words}(?!\w)", context)
    return whole.span() if whole else places[0]
