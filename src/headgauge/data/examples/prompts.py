"""Rows with a prompt and an answer, or with chat messages."""

import os
from dataclasses import replace
from typing import Any

import jinja2
import torch

from headgauge.batch import MAIN, Example, InputSpec
from headgauge.data.dataset import DataOptions
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import clipped, encode, next_token, paired, require_tokenizer, row_length
from headgauge.errors import HeadgaugeError, cause
from headgauge.spelling import option

_ANCHORS = ("", "\n", "§", "q", "0")  # Texts that seldom merge with what follows them.


def _shared_length(a: list[int], b: list[int]) -> int:
    return len(os.path.commonprefix([a, b]))


def _continuation(tokenizer: Any, prompt: str, answer: str, space: bool) -> list[int]:
    """The answer's tokens as they come after the prompt, with or without a space between."""
    joined = space or prompt.endswith("\n")
    answer = f" {answer.strip()}" if space and not prompt.endswith("\n") else answer.strip()
    alone, together = encode(tokenizer, prompt), encode(tokenizer, prompt + answer)
    if together[: len(alone)] == alone and together != alone:
        return together[len(alone) :]
    if joined:
        return encode(tokenizer, answer)
    # One token spans the join. The answer alone might be spelled as the start of a word.
    for anchor in _ANCHORS:
        pieces = encode(tokenizer, anchor + answer)[len(encode(tokenizer, anchor)) :]
        if pieces and tokenizer.decode(alone + pieces) == tokenizer.decode(together):
            return pieces
    raise Skipped("because the tokenizer cannot spell the answer as the rest of a word")


def prompt_example(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
    """Never cut. With a distractor, the first token that differs from the answer is scored."""
    tokenizer = require_tokenizer(spec)
    too_long = Skipped(f"for length: the model takes at most {spec.max_length} tokens")
    for text in (row.prompt, row.answer, row.distractor, row.counterfactual):
        if clipped(text, None, spec.max_length or 0) != text:
            raise too_long if spec.max_length else Skipped("for length")
    prompt = row.prompt.strip(" \t")
    before = prompt
    if spec.task.hides_tokens and not options.space:
        before = prompt.partition(tokenizer.mask_token)[0]
    space = options.space or row.prompt.endswith(" ") or before.endswith(" ")
    answer = _continuation(tokenizer, before.rstrip(" "), row.answer, space)
    rival = None
    if row.distractor:
        other = _continuation(tokenizer, before.rstrip(" "), row.distractor, space)
        shared = _shared_length(answer, other)
        if shared == min(len(answer), len(other)):
            raise Skipped(
                "because no token tells the answer from the distractor: one starts with the other"
            )
        answer, rival = answer[: shared + 1], other[shared]

    def example(text: str) -> Example:
        if spec.task.causal:
            ids = encode(tokenizer, text)
            start = tokenizer.bos_token_id
            while ids[:1] == [start]:
                ids = ids[1:]
            ids = [start, *ids] if options.bos and start is not None else ids
            scored = torch.arange(len(ids) + len(answer) - 1) >= len(ids) - 1
            whole = torch.tensor(ids + answer)
            return Example(
                inputs={"input_ids": whole[:-1]}, targets=whole[1:], masks={MAIN: scored}
            )
        if spec.task.has_decoder:
            return paired({"input_ids": torch.tensor(tokenizer(text)["input_ids"])}, answer, spec)
        if not spec.task.hides_tokens:
            raise HeadgaugeError(f"Prompts and answers need a language model ({row.where}).")
        gap = tokenizer.mask_token
        text = text if gap in text else f"{text}{' ' * space}{gap}."
        given = torch.tensor(tokenizer(text.replace(gap, gap * len(answer), 1))["input_ids"])
        scored = given == tokenizer.mask_token_id
        if scored.sum() != len(answer):
            raise HeadgaugeError(f"The prompt in {row.where} has more than one {gap}.")
        targets = given.masked_scatter(scored, torch.tensor(answer))
        return Example(inputs={"input_ids": given}, targets=targets, masks={MAIN: scored})

    result = replace(example(prompt), where=row.where)
    if spec.max_length and max(map(len, result.inputs.values())) > spec.max_length:
        raise too_long
    if row.counterfactual:
        result = replace(result, counterfactual=example(row.counterfactual.strip(" \t")).inputs)
    if rival is None:
        return result, False
    scored = result.masks[MAIN]
    last = scored & (scored.cumsum(0) == scored.sum())
    return replace(result, masks={MAIN: last}, distractors=last * rival), False


def _has_template(spec: InputSpec) -> bool:
    return spec.task.causal and bool(getattr(spec.tokenizer, "chat_template", None))


def instruction_example(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
    """One turn of a chat or, for a model without a template, the answer on a line of its own."""
    asked = "\n\n".join(part.strip() for part in (row.prompt, row.context) if part)
    if not _has_template(spec):
        prompt = f"{row.system.strip()}\n\n{asked}\n".lstrip()
        return prompt_example(replace(row, prompt=prompt), spec, options)
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": row.answer}]
    return chat_example(replace(row, messages=turns), spec, options)


def chat_example(row: Row, spec: InputSpec, options: DataOptions) -> tuple[Example, bool]:
    """The conversation with the assistant's tokens scored, and whether it was cut."""
    tokenizer = require_tokenizer(spec)
    if not _has_template(spec):
        raise HeadgaugeError(
            "A messages column needs a causal model with a chat template; name the tokenizer "
            f"that the model was tuned with as {option('tokenizer')}, or give the chats as text."
        )

    def tokens(messages: list[Any], prompted: bool = False) -> list[int]:
        text = tokenizer.apply_chat_template(
            messages, tools=list(row.tools) or None, tokenize=False, add_generation_prompt=prompted
        )
        return encode(tokenizer, text)

    limit = row_length(spec, options)
    messages = [{**m, "content": clipped(m["content"], None, limit)} for m in row.messages]
    if row.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row.system})
    try:
        ids = tokens(messages)
        plain = [{key: v for key, v in m.items() if key != "tool_calls"} for m in messages]
        if any(m.get("tool_calls") for m in messages) and tokens(plain) == ids:
            raise Skipped("because the model's chat template does not write tool calls")
        turns = [
            (tokens(messages[:i], prompted=True), tokens(messages[: i + 1]))
            for i, message in enumerate(messages)
            if i and message["role"] == "assistant"
        ]
    except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
        raise HeadgaugeError(
            f"The chat template refuses the messages in {row.where} ({cause(error)})."
        ) from error
    scored = torch.zeros(len(ids), dtype=torch.bool)
    for before, through in turns:
        if through != ids[: len(through)]:
            raise HeadgaugeError(
                f"The chat template rewrites earlier turns in {row.where}, so the assistant's "
                "tokens cannot be told; give each row one assistant turn, at its end."
            )
        scored[_shared_length(before, through) - 1 : len(through) - 1] = True
    return next_token(ids[:limit], scored[:limit]), len(ids) > limit
