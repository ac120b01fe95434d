"""Builds examples from rows with a prompt and an answer, in which only the answer is scored."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from headgauge.batch import MAIN, Example, InputSpec
from headgauge.data.dataset import DataOptions, Examples
from headgauge.data.examples.tokenising import Tokenised, tokenise_rows
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tables.typed import TypedTable
from headgauge.data.tokens import encode, most_characters, paired, require_tokenizer
from headgauge.errors import HeadgaugeError

_ANCHORS = ("", "\n", "§", "q", "0")  # Texts that seldom merge with what follows them.
_ROWS_SPACED_BOTH_WAYS = 16


def prompt_examples(table: TypedTable, spec: InputSpec, options: DataOptions) -> Examples:
    """Returns an example for each row, and the first few again with the other setting of space."""
    usable, notes = tokenise_rows(prompt_example, table, spec, options)
    examples = [example for _, example in usable]
    if len({example.distractors is None for example in examples}) > 1:
        raise HeadgaugeError(
            f"Only some rows of {table.source} have a distractor; give all one, or none."
        )
    return replace(
        Examples.of(examples, table.source, *notes),
        answers=True,
        other_spacing=_with_other_spacing(usable[:_ROWS_SPACED_BOTH_WAYS], spec, options),
    )


def prompt_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Scores the answer or, beside a distractor, the first token in which the two differ.

    A prompt is never cut: a row that is too long for the model is skipped.
    """
    tokenizer = require_tokenizer(spec)
    texts = (row.prompt, row.answer, row.distractor, row.counterfactual)
    if max(len(text) for text in texts) > most_characters(spec.max_length or 0):
        raise _too_long(spec)
    prompt = row.prompt.strip(" \t")
    before_answer = prompt
    if spec.task.hides_tokens and not options.space:
        before_answer = prompt.partition(tokenizer.mask_token)[0]
    space = options.space or row.prompt.endswith(" ") or before_answer.endswith(" ")
    answer, distractor = _scored_tokens(row, tokenizer, before_answer.rstrip(" "), space=space)

    example = _answered(prompt, answer, row.where, spec, options, space=space)
    if spec.max_length and max(len(ids) for ids in example.inputs.values()) > spec.max_length:
        raise _too_long(spec)
    example = replace(example, where=row.where)
    if row.counterfactual:
        other_prompt = row.counterfactual.strip(" \t")
        other = _answered(other_prompt, answer, row.where, spec, options, space=space)
        example = replace(example, counterfactual=other.inputs)
    if distractor is not None:
        scored = example.masks[MAIN]
        is_last = scored & (scored.cumsum(0) == scored.sum())
        distractors = torch.where(is_last, distractor, 0)
        example = replace(example, masks={MAIN: is_last}, distractors=distractors)
    return Tokenised(example, was_cut=False)


def shared_length(a: list[int], b: list[int]) -> int:
    """Returns how many tokens two sequences have in common at their start."""
    return len(os.path.commonprefix([a, b]))


def _too_long(spec: InputSpec) -> Skipped:
    if spec.max_length:
        return Skipped(f"for length: the model takes at most {spec.max_length} tokens")
    return Skipped("for length")


def _scored_tokens(
    row: Row, tokenizer: Any, prompt: str, *, space: bool
) -> tuple[list[int], int | None]:
    """Returns the answer's tokens, and the distractor's first token that differs from them.

    Where there is a distractor, the answer ends at that place.
    """
    answer = _continuation(tokenizer, prompt, row.answer, space=space)
    if not row.distractor:
        return answer, None
    distractor = _continuation(tokenizer, prompt, row.distractor, space=space)
    n_shared = shared_length(answer, distractor)
    if n_shared == min(len(answer), len(distractor)):
        raise Skipped(
            "because no token tells the answer from the distractor: one starts with the other"
        )
    return answer[: n_shared + 1], distractor[n_shared]


def _continuation(tokenizer: Any, prompt: str, answer: str, *, space: bool) -> list[int]:
    """Returns the answer's tokens as they come after the prompt, with or without a space."""
    starts_line = prompt.endswith("\n")
    answer = f" {answer.strip()}" if space and not starts_line else answer.strip()
    prompt_ids = encode(tokenizer, prompt)
    whole_ids = encode(tokenizer, prompt + answer)
    if whole_ids[: len(prompt_ids)] == prompt_ids and whole_ids != prompt_ids:
        return whole_ids[len(prompt_ids) :]
    if space or starts_line:
        return encode(tokenizer, answer)
    # One token spans the join. The answer alone might be spelled as the start of a word.
    for anchor in _ANCHORS:
        ids = encode(tokenizer, anchor + answer)[len(encode(tokenizer, anchor)) :]
        if ids and tokenizer.decode(prompt_ids + ids) == tokenizer.decode(whole_ids):
            return ids
    raise Skipped("because the tokenizer cannot spell the answer as the rest of a word")


def _answered(
    prompt: str,
    answer: list[int],
    where: str,
    spec: InputSpec,
    options: DataOptions,
    *,
    space: bool,
) -> Example:
    """Puts the answer where the model predicts tokens: in its decoder, in a gap, or at the end."""
    tokenizer = spec.tokenizer
    if spec.task.has_decoder:
        return paired({"input_ids": torch.tensor(tokenizer(prompt)["input_ids"])}, answer, spec)
    if spec.task.hides_tokens:
        return _answered_in_gap(prompt, answer, where, tokenizer, space=space)
    return _answered_at_end(prompt, answer, tokenizer, bos=options.bos)


def _answered_at_end(prompt: str, answer: list[int], tokenizer: Any, *, bos: bool) -> Example:
    prompt_ids = encode(tokenizer, prompt)
    # A prompt may spell out the token itself, and it must still get exactly one or none.
    while prompt_ids[:1] == [tokenizer.bos_token_id]:
        prompt_ids = prompt_ids[1:]
    if bos and tokenizer.bos_token_id is not None:
        prompt_ids = [tokenizer.bos_token_id, *prompt_ids]
    ids = torch.tensor(prompt_ids + answer)
    scored = torch.arange(len(ids) - 1) >= len(prompt_ids) - 1
    return Example(inputs={"input_ids": ids[:-1]}, targets=ids[1:], masks={MAIN: scored})


def _answered_in_gap(
    prompt: str, answer: list[int], where: str, tokenizer: Any, *, space: bool
) -> Example:
    """Widens the prompt's mask token to the answer's length. A prompt without one ends in one."""
    gap = tokenizer.mask_token
    if gap not in prompt:
        prompt = f"{prompt} {gap}." if space else f"{prompt}{gap}."
    ids = torch.tensor(tokenizer(prompt.replace(gap, gap * len(answer), 1))["input_ids"])
    scored = ids == tokenizer.mask_token_id
    if scored.sum() != len(answer):
        raise HeadgaugeError(f"The prompt in {where} has more than one {gap}; keep one.")
    targets = ids.masked_scatter(scored, torch.tensor(answer))
    return Example(inputs={"input_ids": ids}, targets=targets, masks={MAIN: scored})


def _with_other_spacing(
    usable: Sequence[tuple[Row, Example]], spec: InputSpec, options: DataOptions
) -> list[Example]:
    """Returns the examples with the option `space` switched, or none if that changes no token."""
    switched = replace(options, space=not options.space)
    respaced = []
    changes_tokens = False
    for row, example in usable:
        try:
            other = prompt_example(row, spec, switched).example
        except Skipped:
            other = example
        assert other.targets is not None and example.targets is not None
        if not torch.equal(other.targets, example.targets):
            changes_tokens = True
        respaced.append(other)
    return respaced if changes_tokens else []
