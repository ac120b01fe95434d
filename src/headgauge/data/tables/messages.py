"""Reads the cells of a chat into the messages and tools that a chat template takes."""

from collections.abc import Mapping
from typing import Any

from headgauge.data.sources.records import is_blank, is_chat, native
from headgauge.data.tables.cells import as_text, mended, parsed
from headgauge.errors import HeadgaugeError

Messages = list[dict[str, Any]]
# ShareGPT's speakers, and other names of the usual roles.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}


def as_messages(cell: object, where: str) -> Messages:
    """Returns turns of `role` and `content`, also from ShareGPT's `from` and `value`."""
    turns = parsed(cell)
    if not is_chat(turns):
        raise HeadgaugeError(f"The {where} is not a list of messages with a role and a content.")
    return [_message(turn, where) for turn in turns]


def as_prompt(cell: object, where: str) -> str | Messages:
    """Returns the messages of a prompt that is a chat, and otherwise its text."""
    return as_messages(cell, where) if is_chat(parsed(cell)) else as_text(cell, where)


def as_tools(cell: object, where: str) -> list[Any]:
    """Returns the descriptions of the functions that a chat may call."""
    tools = [] if is_blank(cell) else parsed(cell)
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise HeadgaugeError(f"The {where} is not a list of functions' descriptions.")
    return tools


def _message(turn: Mapping[str, Any], where: str) -> dict[str, Any]:
    speaker = as_text(turn.get("role", turn.get("from")), where).strip().lower()
    content = _content(turn, where)
    if speaker == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(content, where)}
    others = {k: v for k, v in turn.items() if v is not None and k not in ("from", "value")}
    return others | {"role": _ROLES.get(speaker, speaker), "content": content}


def _content(turn: Mapping[str, Any], where: str) -> str:
    content = native(turn.get("content", turn.get("value")))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise HeadgaugeError(f"The {where} has a message that is not all text.")
        return "".join(_as_written(part.get("text"), where) for part in content)
    if content is None and not turn.get("tool_calls"):
        raise HeadgaugeError(f"The {where} has a message with no content.")
    return _as_written(content, where)


def _as_written(text: object, where: str) -> str:
    """Keeps even a text that is all white space, since the template may write it."""
    return mended(text) if isinstance(text, str) else as_text(text, where)


def _tool_calls(content: str, where: str) -> list[dict[str, Any]]:
    """Returns the calls that ShareGPT spells in a turn of their own."""
    spelled = parsed(content)
    calls = spelled if isinstance(spelled, list) else [spelled]
    if not all(isinstance(call, Mapping) and "name" in call for call in calls):
        raise HeadgaugeError(f"The {where} has a function_call that is no JSON with a name.")
    return [{"type": "function", "function": call} for call in calls]
