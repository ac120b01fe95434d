"""Builds examples from chats and instructions, in which only the assistant is scored."""

from dataclasses import replace
from typing import Any

import jinja2
import torch

from headgauge.batch import InputSpec
from headgauge.data.dataset import DataOptions
from headgauge.data.examples.prompts import prompt_example, shared_length
from headgauge.data.examples.tokenising import Tokenised
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import (
    encode,
    most_characters,
    next_token,
    require_tokenizer,
    row_length,
)
from headgauge.errors import HeadgaugeError, first_line
from headgauge.spelling import option

Messages = list[dict[str, Any]]


def instruction_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Makes one turn of a chat or, without a template, puts the answer on a line of its own."""
    request = "\n\n".join(part.strip() for part in (row.prompt, row.context) if part)
    if not _has_template(spec):
        prompt = f"{row.system.strip()}\n\n{request}\n".lstrip()
        return prompt_example(replace(row, prompt=prompt), spec, options)
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": row.answer}]
    return chat_example(replace(row, messages=turns), spec, options)


def chat_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Writes a chat through the model's template, and scores the assistant's tokens."""
    tokenizer = require_tokenizer(spec)
    if not _has_template(spec):
        raise cannot_chat()
    length = row_length(spec, options)
    longest = most_characters(length)
    messages = [{**message, "content": message["content"][:longest]} for message in row.messages]
    if row.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row.system})

    ids = _template_ids(tokenizer, messages, row)
    if any(message.get("tool_calls") for message in messages):
        ids_without_calls = _template_ids(tokenizer, _without_tool_calls(messages), row)
        if ids_without_calls == ids:
            raise Skipped("because the model's chat template does not write tool calls")
    scored = torch.zeros(len(ids), dtype=torch.bool)
    for i, message in enumerate(messages):
        if i == 0 or message["role"] != "assistant":
            continue
        before_turn = _template_ids(tokenizer, messages[:i], row, add_generation_prompt=True)
        through_turn = _template_ids(tokenizer, messages[: i + 1], row)
        if through_turn != ids[: len(through_turn)]:
            raise HeadgaugeError(
                f"The chat template rewrites earlier turns in {row.where}, so the assistant's "
                "tokens cannot be told; give each row one assistant turn, at its end."
            )
        # A token is scored at the position before it, which predicts it.
        scored[shared_length(before_turn, through_turn) - 1 : len(through_turn) - 1] = True
    return Tokenised(next_token(ids[:length], scored[:length]), was_cut=len(ids) > length)


def cannot_chat() -> HeadgaugeError:
    """Returns the error for chats that are given to a model which has no way to read them."""
    return HeadgaugeError(
        "A messages column needs a causal model with a chat template; name the tokenizer "
        f"that the model was tuned with as {option('tokenizer')}, or give the chats as text."
    )


def _has_template(spec: InputSpec) -> bool:
    return spec.task.causal and bool(getattr(spec.tokenizer, "chat_template", None))


def _template_ids(
    tokenizer: Any, messages: Messages, row: Row, *, add_generation_prompt: bool = False
) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(
            messages,
            tools=list(row.tools) or None,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
        )
        return encode(tokenizer, text)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
        raise HeadgaugeError(
            f"The chat template refuses the messages in {row.where} ({first_line(error)})."
        ) from error


def _without_tool_calls(messages: Messages) -> Messages:
    return [
        {key: value for key, value in message.items() if key != "tool_calls"}
        for message in messages
    ]
