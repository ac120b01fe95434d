"""Builds examples from rows with a prompt and an answer, in which only the answer is scored."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from headgauge.batch import MAIN, Example, InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.examples.answers import ScoredTokens, continuation
from headgauge.data.examples.templates import Chat
from headgauge.data.examples.tokenising import Tokenised, tokenise_rows
from headgauge.data.options import DataOptions
from headgauge.data.tables.messages import Messages
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tables.typed import TypedTable
from headgauge.data.tokens import (
    encode,
    from_ids,
    most_characters,
    opening,
    paired,
    require_tokenizer,
)
from headgauge.errors import HeadgaugeError

_ROWS_SPACED_BOTH_WAYS = 16


def prompt_examples(table: TypedTable, spec: InputSpec, options: DataOptions) -> Examples:
    """Returns an example for each row, and the first few again with the other setting of space."""
    usable, notes = tokenise_rows(prompt_example, table, spec, options)
    examples = [example for _, example in usable]
    if len({example.distractors is None for example in examples}) > 1:
        raise HeadgaugeError(
            f"Only some rows of {table.source} have a distractor; give all one, or none."
        )
    answered = [(row, example) for row, example in usable if row.answers]
    return replace(
        Examples.of(examples, table.source, *notes),
        answers=True,
        are_plain_prompts=all(isinstance(row.prompt, str) for row, _ in usable),
        other_spacing=_with_other_spacing(answered[:_ROWS_SPACED_BOTH_WAYS], spec, options),
    )


def prompt_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Scores the answer or, beside a distractor, the first token in which the two differ.

    A prompt is never cut: a row that is too long for the model is skipped.
    """
    texts = (row.prompt, row.counterfactual, *row.answers, *row.distractors)
    if max(len(str(text)) for text in texts) > most_characters(spec.max_length or 0):
        raise _too_long(spec)
    prompt = _Prompt.of(row.prompt, row, spec, options)
    if row.answers:
        example, remark = _with_answers(prompt, row, spec, options)
    elif spec.scored:
        raise Skipped("for lack of an answer")
    else:
        example, remark = from_ids(prompt.ids, spec, seed=options.seed, number=row.number), ""
        if row.counterfactual:
            other = _Prompt.of(row.counterfactual, row, spec, options)
            unanswered = from_ids(other.ids, spec, seed=options.seed, number=row.number)
            example = replace(example, counterfactual=unanswered.inputs)
    if spec.max_length and max(len(ids) for ids in example.inputs.values()) > spec.max_length:
        raise _too_long(spec)
    return Tokenised(replace(example, where=row.where), False, remark or prompt.remark)


def _too_long(spec: InputSpec) -> Skipped:
    if spec.max_length:
        return Skipped(f"for length: the model takes at most {spec.max_length} tokens")
    return Skipped("for length")


@dataclass(frozen=True, kw_only=True)
class _Prompt:
    """Holds a prompt as the model reads it, and how an answer is joined to it."""

    text: str
    ids: list[int]
    n_spaces: int  # An answer starts with at least so many.
    adds_space: bool  # Whether that space is ours, and not one that the user wrote.
    remark: str = ""

    @staticmethod
    def of(prompt: str | Messages, row: Row, spec: InputSpec, options: DataOptions) -> "_Prompt":
        tokenizer = require_tokenizer(spec)
        # Most tokenizers spell a space with the word after it, so a last one goes to the answer.
        moves_spaces = not spec.task.has_decoder and any(isinstance(a, str) for a in row.answers)
        if isinstance(prompt, str):
            text, ids, wants_space, remark = prompt, None, options.space, ""
        else:
            chat = Chat.of(prompt, row, spec, spec.max_length or 0)
            remark = chat.check_all_is_written()
            ending: dict[str, Any] = {
                "add_generation_prompt" if chat.awaits_reply else "continue_final_message": True
            }
            text, ids = chat.write(tokenize=False, **ending), chat.write(**ending)
            wants_space = chat.starts_reply_with_space() if chat.awaits_reply else options.space
        adds_space = False
        if spec.task.hides_tokens and tokenizer.mask_token in text:
            n_spaces = int(text.partition(tokenizer.mask_token)[0].endswith(" "))
        else:
            kept = text.rstrip(" ") if moves_spaces else text
            adds_space = wants_space and not text[-1:].isspace()
            n_spaces = len(text) - len(kept) or int(adds_space)
            if ids is not None and kept != text:
                ids = encode(tokenizer, kept)
            text = kept
        if ids is None:
            ids = _encoded(text, spec, options)
        return _Prompt(text=text, ids=ids, n_spaces=n_spaces, adds_space=adds_space, remark=remark)

    def spell(self, answer: str | int, spec: InputSpec) -> list[int]:
        """Returns the tokens of one answer in its place."""
        tokenizer = spec.tokenizer
        if spec.task.has_decoder:
            return _target(answer, tokenizer)
        if isinstance(answer, int):
            return [answer]
        before = (
            self.text.partition(tokenizer.mask_token)[0] if spec.task.hides_tokens else self.text
        )
        n_own_spaces = len(answer) - len(answer.lstrip(" "))
        is_joined = answer.startswith("\n") or (self.adds_space and _is_joined(before, answer))
        padding = "" if is_joined else " " * (self.n_spaces - n_own_spaces)
        return continuation(tokenizer, before.rstrip(" "), padding + answer)


def _is_joined(prompt: str, answer: str) -> bool:
    """Says whether writing puts no space here, as before a comma or between Chinese characters."""
    at_seam = prompt[-1:] + answer[:1]
    is_wide = all(unicodedata.east_asian_width(character) in "WF" for character in at_seam)
    return is_wide or prompt.endswith(("(", "[")) or bool(re.match(r"[,.;:!?)\]](\W|$)", answer))


def _encoded(text: str, spec: InputSpec, options: DataOptions) -> list[int]:
    """Returns a prompt's tokens. Those that open it are never doubled, and never taken off."""
    if not spec.task.causal:
        return list(spec.tokenizer(text, verbose=False)["input_ids"])
    ids = encode(spec.tokenizer, text)
    before = opening(spec.tokenizer) if options.bos else []
    return ids if ids[: len(before)] == before else before + ids


def _target(answer: str | int, tokenizer: Any) -> list[int]:
    """Returns a decoder's labels. A token that is given by its id follows what opens any target."""
    if isinstance(answer, str):
        return list(tokenizer(text_target=answer, verbose=False)["input_ids"])
    wrapped = tokenizer(text_target="a", return_special_tokens_mask=True)
    return [*wrapped["input_ids"][: wrapped["special_tokens_mask"].index(0)], answer]


def _with_answers(
    prompt: _Prompt, row: Row, spec: InputSpec, options: DataOptions
) -> tuple[Example, str]:
    """Returns the row's example, and any remark on how its answers are scored."""
    tokens = ScoredTokens.of(
        [prompt.spell(answer, spec) for answer in row.answers],
        [prompt.spell(distractor, spec) for distractor in row.distractors],
    )
    answer = [*tokens.shared, tokens.right[0]]
    example = _answered(prompt, answer, row.where, spec)
    if row.counterfactual:
        other = _Prompt.of(row.counterfactual, row, spec, options)
        example = replace(example, counterfactual=_answered(other, answer, row.where, spec).inputs)
    if tokens.wrong:
        scored = example.masks[MAIN]
        is_last = scored & (scored.cumsum(0) == scored.sum())
        distractors = torch.where(is_last, tokens.wrong[0], 0)
        example = replace(example, masks={MAIN: is_last}, distractors=distractors)
    if len(tokens.right) > 1:
        example = replace(example, other_answers=torch.tensor(tokens.right[1:]))
    if len(tokens.wrong) > 1:
        example = replace(example, other_distractors=torch.tensor(tokens.wrong[1:]))
    return example, tokens.remark


def _answered(prompt: _Prompt, answer: list[int], where: str, spec: InputSpec) -> Example:
    """Puts the answer where the model predicts tokens: in its decoder, in a gap, or at the end."""
    if spec.task.has_decoder:
        return paired({"input_ids": torch.tensor(prompt.ids)}, answer, spec)
    if spec.task.hides_tokens:
        return _answered_in_gap(prompt, answer, where, spec.tokenizer)
    ids = torch.tensor(prompt.ids + answer)
    scored = torch.arange(len(ids) - 1) >= len(prompt.ids) - 1
    return Example(inputs={"input_ids": ids[:-1]}, targets=ids[1:], masks={MAIN: scored})


def _answered_in_gap(prompt: _Prompt, answer: list[int], where: str, tokenizer: Any) -> Example:
    """Widens the prompt's mask token to the answer's length. A prompt without one ends in one."""
    gap = tokenizer.mask_token
    text = prompt.text if gap in prompt.text else f"{prompt.text}{' ' * prompt.n_spaces}{gap}."
    ids = torch.tensor(tokenizer(text.replace(gap, gap * len(answer), 1))["input_ids"])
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
