"""Typed rows to examples, with one builder for each kind of table."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from headgauge.batch import MAIN, Example, InputSpec
from headgauge.data.dataset import DataOptions, Examples
from headgauge.data.examples.media import media_examples
from headgauge.data.examples.prompts import chat_example, instruction_example, prompt_example
from headgauge.data.examples.spans import span_example, tagged_example
from headgauge.data.tables.columns import Kind
from headgauge.data.tables.rows import Row, Skipped, TypedTable, counted
from headgauge.data.tokens import clipped, from_ids, paired, require_tokenizer, row_length
from headgauge.errors import HeadgaugeError
from headgauge.tasks import Targets

_ROWS_SPACED_BOTH_WAYS = 16
# Returns the example, and whether it was cut to `row_length`.
_RowBuilder = Callable[[Row, InputSpec, DataOptions], tuple[Example, bool]]


def _tokenised(
    build: _RowBuilder, table: TypedTable, spec: InputSpec, options: DataOptions
) -> Examples:
    length = row_length(spec, options)
    counts = table.skipped.copy()
    built: list[tuple[Row, Example]] = []
    for row in table.rows:
        try:
            example, cut = build(row, spec, options)
        except Skipped as why:
            counts[f"skipped {why}"] += 1
            continue
        counts[f"cut to {length} tokens"] += cut
        if example.masks[MAIN].any():
            built.append((row, example))
        else:
            counts["skipped with no token to score"] += 1
    examples = [example for _, example in built]
    if len({example.distractors is None for example in examples}) > 1:
        raise HeadgaugeError(
            f"Only some rows of {table.source} have a distractor; give all one, or none."
        )
    result = Examples.of(examples, table.source, *counted(counts))
    if table.kind != "prompt":
        return result
    return replace(result, answers=True, other_spacing=_other_spacing(built, spec, options))


def _other_spacing(
    built: Sequence[tuple[Row, Example]], spec: InputSpec, options: DataOptions
) -> list[Example]:
    """The first examples with the space switched, or none if that changes no token."""
    opposite = replace(options, space=not options.space)
    others, changed = [], False
    for row, example in built[:_ROWS_SPACED_BOTH_WAYS]:
        other = example
        with suppress(Skipped):
            other = prompt_example(row, spec, opposite)[0]
        assert other.targets is not None and example.targets is not None
        changed |= not torch.equal(other.targets, example.targets)
        others.append(other)
    return others if changed else []


def _text_example(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
    tokenizer, length = require_tokenizer(spec), row_length(spec, options)
    text = clipped(row.text.strip(), tokenizer, length)
    pair = clipped((row.text_pair or "").strip(), tokenizer, length) or None
    if spec.task.has_decoder and pair:
        whole = [tokenizer(text, verbose=False), tokenizer(text_target=pair, verbose=False)]
        source, target = (encoded["input_ids"] for encoded in whole)
        example = paired({"input_ids": torch.tensor(source[:length])}, target[:length], spec)
        return example, max(len(source), len(target)) > length
    if spec.task.causal and pair:
        text, pair = f"{text} {pair}", None
    encoded = tokenizer(text, pair, verbose=False)
    cut = len(encoded["input_ids"]) > length
    if cut:
        encoded = tokenizer(text, pair, truncation=True, max_length=length)
    example = from_ids(encoded["input_ids"], spec, seed=options.seed, number=row.number)
    if row.text_pair is not None and "token_type_ids" in encoded and spec.takes_segments:
        segments = {"token_type_ids": torch.tensor(encoded["token_type_ids"])}
        example = replace(example, inputs=example.inputs | segments)
    if pair and spec.task.targets in (
        Targets.YES_OR_NO,
        Targets.NUMBERS,
    ):  # To a reranker, the first text is a query.
        example = replace(example, group=text)
    return example if row.label is None else replace(example, targets=row.label), cut


def _pair_examples(table: TypedTable, spec: InputSpec, options: DataOptions) -> Examples:
    """An example for each text of a row."""

    def build(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
        example, cut = _text_example(row, spec, options)
        return replace(example, group=row.number, similarity=row.similarity), cut

    texts = [
        replace(row, text=text, text_pair=None)
        for row in table.rows
        for text in (row.text, row.text_pair)
        if text and text.strip()
    ]
    return _tokenised(build, replace(table, rows=texts), spec, options)


_BUILDERS: dict[Kind, Callable[[TypedTable, InputSpec, DataOptions], Examples]] = {
    "text": partial(_tokenised, _text_example),
    "pair": _pair_examples,
    "prompt": partial(_tokenised, prompt_example),
    "chat": partial(_tokenised, chat_example),
    "instruction": partial(_tokenised, instruction_example),
    "words": partial(_tokenised, tagged_example),
    "span": partial(_tokenised, span_example),
    "media": media_examples,
}


def build_examples(table: TypedTable, spec: InputSpec, options: DataOptions) -> Examples:
    examples = _BUILDERS[table.kind](table, spec, options).noting(*table.notes)
    return replace(examples, columns=table.columns, unused_columns=table.unused_columns)
