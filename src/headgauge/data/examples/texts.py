"""Builds examples from rows that hold a text or a pair of texts."""

from collections.abc import Callable
from dataclasses import replace

import torch

from headgauge.batch import Example, Inputs, InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.examples.tokenising import Tokenised, tokenise_table, within
from headgauge.data.options import DataOptions
from headgauge.data.tables.rows import Row
from headgauge.data.tables.typed import TypedTable
from headgauge.data.tokens import (
    clipped,
    encode,
    from_ids,
    paired,
    require_tokenizer,
    row_length,
    wrapping,
)

_START = 200  # So many characters hold any tokenizer's opening tokens.


def text_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Encodes a text, or a pair as one input in the tokenizer's own way."""
    text, pair = _texts(row, spec, options)
    if spec.prepare_text and not pair:
        return _prepared(spec.prepare_text, text, row_length(spec, options))
    return _encoded(text, pair, row, spec, options)


def joined_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Encodes a text that goes on, after a space, with the second text of its pair."""
    text, pair = _texts(row, spec, options)
    if pair:
        space = "" if text[-1].isspace() or pair[0].isspace() else " "
        text = f"{text}{space}{pair}"
    # A text that went through a chat template has its special tokens already.
    before, _ = wrapping(spec.tokenizer)
    is_opened = bool(before) and encode(spec.tokenizer, text[:_START])[: len(before)] == before
    return _encoded(text, None, row, spec, options, wrap=options.bos and not is_opened)


def query_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Encodes a text or a pair. Pairs with the same first text are the candidates of one query."""
    text, pair = _texts(row, spec, options)
    example, was_cut, _ = _encoded(text, pair, row, spec, options)
    return Tokenised(replace(example, group=text) if pair else example, was_cut)


def source_and_target_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Gives the first text to the encoder and the second to the decoder, or splits a lone text."""
    text, pair = _texts(row, spec, options)
    if not pair:
        return _encoded(text, None, row, spec, options)
    length = row_length(spec, options)
    source, source_was_cut = within(length, spec.tokenizer, text)
    target, target_was_cut = within(length, spec.tokenizer, text_target=pair)
    example = paired({"input_ids": torch.tensor(source["input_ids"])}, target["input_ids"], spec)
    return Tokenised(example, was_cut=source_was_cut or target_was_cut)


def similarity_examples(table: TypedTable, spec: InputSpec, options: DataOptions) -> Examples:
    """Returns an example for each text of each pair. The two of a pair form a group."""
    single_texts = []
    for row in table.rows:
        for text in (row.text, row.text_pair):
            if text:
                single_texts.append(replace(row, text=text, text_pair=None))
    return tokenise_table(_half_of_pair, replace(table, rows=single_texts), spec, options)


def _half_of_pair(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    example, was_cut, _ = text_example(row, spec, options)
    return Tokenised(replace(example, group=row.number, similarity=row.similarity), was_cut)


def _texts(row: Row, spec: InputSpec, options: DataOptions) -> tuple[str, str | None]:
    """Returns a row's text and its second text, if it has one, ready to be tokenised."""
    tokenizer = require_tokenizer(spec)
    length = row_length(spec, options)
    text = clipped(row.text, tokenizer, length)
    pair = clipped(row.text_pair, tokenizer, length) if row.text_pair else None
    return text, pair


def _prepared(prepare_text: Callable[[str, int], Inputs], text: str, length: int) -> Tokenised:
    """Lets the model's own library make the inputs."""
    inputs = prepare_text(text, length + 1)
    was_cut = len(inputs["input_ids"]) > length
    return Tokenised(Example(inputs=prepare_text(text, length) if was_cut else inputs), was_cut)


def _encoded(
    text: str,
    pair: str | None,
    row: Row,
    spec: InputSpec,
    options: DataOptions,
    *,
    wrap: bool = True,
) -> Tokenised:
    length = row_length(spec, options)
    encoded, was_cut = within(length, spec.tokenizer, text, pair, add_special_tokens=wrap)
    example = from_ids(encoded["input_ids"], spec, seed=options.seed, number=row.number)
    # A row whose second text is blank gets segments too, so that it can be stacked with the others.
    has_segments = row.text_pair is not None or any(encoded.get("token_type_ids", ()))
    if has_segments and "token_type_ids" in encoded and spec.takes_segments:
        segments = {"token_type_ids": torch.tensor(encoded["token_type_ids"])}
        example = replace(example, inputs=example.inputs | segments)
    if row.target is not None:
        example = replace(example, targets=row.target)
    return Tokenised(example, was_cut)
