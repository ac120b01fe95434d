"""Spells an option for a message: as a keyword in Python, and as a flag on the command line."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_as_flags: ContextVar[bool] = ContextVar("as_flags", default=False)
# These options take several items. The flag is repeated for each item, so its name is singular.
_SINGULAR = {
    "probes": "probe",
    "markers": "marker",
    "model_args": "model_arg",
    "columns": "column",
    "checkpoints": "ckpt",
}


@contextmanager
def on_command_line() -> Iterator[None]:
    """Makes `option` spell flags, for the length of a `with` block."""
    token = _as_flags.set(True)
    try:
        yield
    finally:
        _as_flags.reset(token)


def flag(name: str, value: object = None) -> str:
    """Returns a flag: `--seq-len`, `--seq-len 64`, `--trust` for True or `--no-bos` for False."""
    word = _SINGULAR.get(name, name).replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{word}" if value is False else f"--{word}"
    return f"--{word} {quoted(str(value))}"


def option(name: str, value: object = None) -> str:
    """Returns the option with the Python name `name`, set to `value`, as the user would type it."""
    if _as_flags.get():
        return flag(name, value)
    return f"{name}=" if value is None else f"{name}={value!r}"


def quoted(word: str) -> str:
    """Quotes `word` for a shell. If a terminal could not show it, its bytes are spelled out."""
    if word.replace("\n", "").isprintable():
        return shlex.quote(word)
    characters = (chr(byte) for byte in os.fsencode(word))
    spelled = (
        c if re.fullmatch(r"[\w./=-]", c, re.ASCII) else f"\\x{ord(c):02x}" for c in characters
    )
    return f"$'{''.join(spelled)}'"
