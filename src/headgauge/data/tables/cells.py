"""One cell to the type that its role needs. `where` names the cell in a refusal."""

import ast
import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from headgauge.errors import HeadgaugeError

SURROGATE = re.compile("[\ud800-\udfff]")
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{4}")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\deE]+""")
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Answer(NamedTuple):
    """A stretch of a context. It is empty where the question cannot be answered."""

    text: str
    start: int | None = None


def native(cell: Any) -> Any:
    """Arrays, tensors and their scalars as Python's lists and numbers."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, numbers.Real) and cell != cell)


def is_prose(cell: object) -> bool:
    """Whether a cell holds words, and not an id, a class or a list."""
    return (
        isinstance(cell, str)
        and not cell.startswith(("['", '["', "[[", "[{", "{"))
        and bool(_PROSE.search(cell[:200]))
    )


def number(cell: object) -> float | None:
    cell = native(cell)
    if isinstance(cell, str | numbers.Number):
        with suppress(ValueError, TypeError, OverflowError):
            return value if math.isfinite(value := float(cell)) else None  # type: ignore[arg-type]
    return None


def mended(text: str) -> str:
    """Half of a surrogate pair, which no tokenizer takes, becomes the replacement character."""
    return SURROGATE.sub("\ufffd", text)


def text(cell: object, where: str) -> str:
    cell = native(cell)
    if is_blank(cell):
        return ""
    if not isinstance(cell, str | numbers.Number):
        raise HeadgaugeError(
            f"The {where} is of type {type(cell).__name__}, and text is needed; give one string."
        )
    return mended(str(cell)).replace("\r\n", "\n")


def parsed(cell: Any) -> Any:
    """A list or dict that a CSV holds as text, in JSON's spelling or Python's; or else the cell."""
    if isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return native(cell)


def listed(cell: Any) -> list[Any] | None:
    """The items of a list, or of one that was saved as text. NumPy writes those without commas."""
    if not isinstance(cell, str):
        cell = native(cell)
        return [native(item) for item in cell] if isinstance(cell, list | tuple) else None
    if not re.fullmatch(r"\[[\s,]*\]", _ITEM.sub("", cell).strip()):
        return None
    items = [parsed(f"[{item}]") for item in _ITEM.findall(cell)]
    return [item[0] for item in items] if all(isinstance(i, list) for i in items) else None


def words(cell: object, where: str) -> list[str] | str:
    """Words that are split already, or else plain text."""
    items = listed(cell)
    return text(cell, where) if items is None else [text(item, where) for item in items]


def answer(cell: object, where: str) -> Answer | None:
    """The first answer, of `{text: [...], answer_start: [...]}`, a list of dicts, or plain text."""
    value = parsed(cell)
    if is_blank(value):
        return None
    if isinstance(value, str) and value.startswith("{") and "answer_start" in value:
        raise HeadgaugeError(f"The {where} holds answers as unreadable text; save it as JSONL.")
    if isinstance(cell, str) and isinstance(value, list) and not all(map(_is_answer, value)):
        value = cell  # Such as "[12]".
    if isinstance(value, list | tuple):
        value = value[0] if value else ""
    if not isinstance(value, Mapping) or "text" not in value:
        return Answer(text(value, where))
    first = [native(value.get(key)) for key in ("text", "answer_start")]
    found, start = (next(iter(x), None) if isinstance(x, list | tuple) else x for x in first)
    offset = number(start)
    return Answer(text(found, where), None if offset is None else int(offset))


def _is_answer(item: object) -> bool:
    return isinstance(item, str | Mapping)


def is_message(item: object) -> bool:
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def messages(cell: object, where: str) -> list[dict[str, Any]]:
    """Turns of `role` and `content`, or of `from` and `value` as ShareGPT has them."""
    turns = parsed(cell)
    if not isinstance(turns, list | tuple) or not turns or not all(map(is_message, turns)):
        raise HeadgaugeError(f"The {where} is not a list of role and content.")
    return [_message(turn, where) for turn in turns]


def _message(turn: Mapping[str, Any], where: str) -> dict[str, Any]:
    role = text(turn.get("role", turn.get("from")), where).strip().lower()
    content = native(turn.get("content", turn.get("value")))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise HeadgaugeError(f"The {where} has a message that is not all text.")
        content = "".join(text(part.get("text"), where) for part in content)
    if content is None and not turn.get("tool_calls"):
        raise HeadgaugeError(f"The {where} has a message with no content.")
    said = mended(content) if isinstance(content, str) else text(content, where)
    rest = {key: v for key, v in turn.items() if v is not None and key not in ("from", "value")}
    return rest | {"role": _SPEAKERS.get(role, role), "content": said}


def tools(cell: object, where: str) -> list[Any]:
    """The functions that a chat may call."""
    found = [] if is_blank(cell) else parsed(cell)
    if not isinstance(found, list) or not all(isinstance(tool, Mapping) for tool in found):
        raise HeadgaugeError(f"The {where} is not a list of functions' descriptions.")
    return found


def image(cell: Any, where: str, beside: Path | None) -> object:
    """A picture, its bytes or its file. A relative path may start from the table's own folder."""
    if isinstance(cell, Mapping) and (cell.get("bytes") or cell.get("path")):
        cell = cell.get("bytes") or cell["path"]
    if isinstance(cell, str | os.PathLike):
        places = [Path(cell), *([beside / cell] if beside else [])]
        if path := next(filter(os.path.isfile, places), None):
            return path
        raise HeadgaugeError(f"There is no file {cell!s:.200}, which the {where} names.")
    if isinstance(cell, bytes | Image.Image) or hasattr(cell, "read"):
        return cell
    raise HeadgaugeError(f"The {where} is of type {type(cell).__name__}; give a picture or a path.")


def file_in(folder: Path, cell: str | Path, where: str) -> Path:
    """The file that a folder's metadata names, or that its listing has found."""
    path = cell if isinstance(cell, Path) else folder / cell.strip().replace("\\", "/")
    if not path.is_file():
        raise HeadgaugeError(f"There is no file {path}, which the {where} names.")
    return path
