"""Calls a tokenizer's chat template, and finds the assistant's tokens in what it writes."""

import difflib
import os
import re
from dataclasses import dataclass
from typing import Any

import jinja2

from headgauge.batch import InputSpec
from headgauge.data.tables.messages import Messages
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tokens import most_characters, require_tokenizer
from headgauge.errors import HeadgaugeError, first_line
from headgauge.spelling import option

_MARKS_REPLIES = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "headgauge"  # It takes the place of a message's text, to show where that is written.


def has_template(spec: InputSpec) -> bool:
    return bool(getattr(spec.tokenizer, "chat_template", None))


def cannot_chat() -> HeadgaugeError:
    """Returns the error for chats that are given to a model which has no way to read them."""
    return HeadgaugeError(
        "Chats need a causal model with a chat template; name the tokenizer "
        f"that the model was tuned with as {option('tokenizer')}, or give the chats as text."
    )


def shared_length(*sequences: list[int]) -> int:
    """Returns how many tokens the sequences have in common at their start."""
    return len(os.path.commonprefix(sequences))


@dataclass(frozen=True)
class Chat:
    """Holds the messages of one row, and the tokenizer whose template writes them."""

    tokenizer: Any
    messages: Messages
    row: Row

    @staticmethod
    def of(messages: Messages, row: Row, spec: InputSpec, length: int) -> "Chat":
        """Adds the row's system prompt, and cuts messages that are far over `length` tokens."""
        tokenizer = require_tokenizer(spec)
        if not has_template(spec):
            raise cannot_chat()
        longest = most_characters(length)
        messages = [message | {"content": message["content"][:longest]} for message in messages]
        if row.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": row.system})
        return Chat(tokenizer, messages, row)

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages[-1]["role"] != "assistant")

    def write(self, messages: Messages | None = None, **settings: Any) -> Any:
        """Returns what `apply_chat_template` does for `messages`, by default as token ids."""
        try:
            return self.tokenizer.apply_chat_template(
                messages or self.messages,
                tools=list(self.row.tools) or None,
                **{"return_dict": False, "tokenizer_kwargs": {"verbose": False}} | settings,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise HeadgaugeError(
                f"The chat template refuses the messages in {self.row.where} ({first_line(error)})."
            ) from error

    def starts_reply_with_space(self) -> bool:
        """Tells whether the template puts a space between its call for a reply and the reply."""
        reply = {"role": "assistant", "content": _STAND_IN}
        answered = self.write([*self.messages, reply], tokenize=False)
        return f" {_STAND_IN}" in answered[answered.rfind(_STAND_IN) - 1 :]

    def check_all_is_written(self) -> str:
        """Skips a row of which the template leaves out turns or tool calls, without a word.

        Returns a remark if it leaves out only a system message, as some are made to do.
        """
        roles = {message["role"] for message in self.messages} - {"user", "assistant"}
        has_calls = any(message.get("tool_calls") for message in self.messages)
        if not roles and not has_calls:
            return ""
        text = self.write(tokenize=False)
        without_calls = [{k: v for k, v in m.items() if k != "tool_calls"} for m in self.messages]
        if has_calls and self.write(without_calls, tokenize=False) == text:
            raise Skipped("because the model's chat template does not write tool calls")
        remark = ""
        for role in sorted(roles):
            changed = [
                m | {"content": _STAND_IN} if m["role"] == role else m for m in self.messages
            ]
            if self.write(changed, tokenize=False) != text:
                continue
            if role != "system":
                raise Skipped(f"because the model's chat template does not write the role {role!r}")
            remark = "read without the system message, which the chat template does not write"
        return remark

    def with_replies_marked(self, length: int) -> tuple[list[int], list[bool]]:
        """Returns the chat's tokens, and which of them are the assistant's.

        Replies that start after `length` tokens may go unmarked.
        """
        template = self.tokenizer.get_chat_template(tools=list(self.row.tools) or None)
        if _MARKS_REPLIES.search(template) and getattr(self.tokenizer, "is_fast", False):
            encoded = self.write(return_dict=True, return_assistant_tokens_mask=True)
            return encoded["input_ids"], [bool(flag) for flag in encoded["assistant_masks"]]
        ids = self.write()
        is_reply = [False] * len(ids)
        for turn, message in enumerate(self.messages):
            if turn > 0 and message["role"] == "assistant":
                reply = self._reply_in(ids, turn)
                is_reply[reply.start : reply.stop] = [True] * len(reply)
                if reply.stop >= length:
                    break
        return ids, is_reply

    def _reply_in(self, ids: list[int], turn: int) -> range:
        """Returns the positions of one reply among the whole chat's `ids`.

        A template may write a chat's last turn in a way of its own: with its reasoning, with the
        system message before it, or with another end. The two spellings are then aligned.
        """
        through_reply = self.write(self.messages[: turn + 1])
        before_reply = self.write(self.messages[:turn], add_generation_prompt=True)
        start = shared_length(before_reply, through_reply)
        n_shared = shared_length(through_reply, ids)
        if n_shared == len(through_reply):
            return range(start, n_shared)
        rests = through_reply[n_shared:], ids[n_shared : len(through_reply)]
        places = list(range(start, n_shared))
        for block in difflib.SequenceMatcher(None, *rests, autojunk=False).get_matching_blocks():
            n_before_reply = max(start - n_shared - block.a, 0)
            places += range(n_shared + block.b + n_before_reply, n_shared + block.b + block.size)
        if not places:
            return range(0)
        return range(places[0], self._end_of_turn(ids, places[-1] + 1))

    def _end_of_turn(self, ids: list[int], end: int) -> int:
        """Adds the special token that closes a reply, if it stops just short of that."""
        special = self.tokenizer.added_tokens_decoder
        is_closed = ids[end - 1] in special or self.tokenizer.decode(ids[end - 1]).isspace()
        return end + 1 if not is_closed and end < len(ids) and ids[end] in special else end
