"""Builds examples from chats and instructions, in which only the assistant is scored."""

from dataclasses import replace
from typing import Any

import torch

from headgauge.batch import InputSpec
from headgauge.data.examples.prompts import prompt_example
from headgauge.data.examples.templates import Chat, cannot_chat, has_template
from headgauge.data.examples.tokenising import Tokenised
from headgauge.data.options import DataOptions
from headgauge.data.tables.rows import Row
from headgauge.data.tokens import from_ids, next_token, row_length


def instruction_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Makes one turn of a chat or, without a template, puts the answer on a line of its own."""
    request = f"{row.prompt}\n\n{row.context}" if row.context else row.prompt
    if not (spec.task.causal and has_template(spec)):
        prompt = f"{row.system}\n\n{request}\n" if row.system else f"{request}\n"
        return prompt_example(replace(row, prompt=prompt), spec, options)
    reply = {"role": "assistant", "content": row.answers[0]}
    turns: list[dict[str, Any]] = [{"role": "user", "content": request}, reply]
    return chat_example(replace(row, messages=turns), spec, options)


def chat_example(row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
    """Writes a chat through the model's template, and scores the assistant's tokens."""
    if not spec.task.causal:
        raise cannot_chat()
    length = row_length(spec, options)
    chat = Chat.of(row.messages, row, spec, length)
    remark = chat.check_all_is_written()
    if spec.scored:
        ids, is_reply = chat.with_replies_marked(length)
        # A token is scored at the position before it, which predicts it.
        example = next_token(ids[:length], torch.tensor(is_reply[:length]).roll(-1))
    else:
        ids = chat.write(add_generation_prompt=chat.awaits_reply)
        example = from_ids(ids[:length], spec, seed=options.seed, number=row.number)
    return Tokenised(example, len(ids) > length, remark)
