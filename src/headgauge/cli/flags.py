"""Flags made from the options of the Python functions, and the way back from their values."""

import ast
import inspect
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from headgauge.errors import HeadgaugeError
from headgauge.options import OPTIONS, Option, shared
from headgauge.spelling import flag

_DESCRIBED = OPTIONS | {
    "json": Option("Print the results as JSON, and nothing else.", bool),
    "verbose": Option("Also print every finding, the map of heads and the tables.", bool),
    "quiet": Option("Print no progress and no summary.", bool),
}
# Flags that name input. A second one would not overrule the first, but drop it without a word.
_ONCE = ("FILE", "PATH", "LIST", "REV")


def flags(*names: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each option, or group of options. It receives them as keywords."""
    every = [one for name in names for one in ([name] if isinstance(name, str) else shared(name))]
    added = [
        _parameter(name) for name in [*every, "verbose", "json", "quiet"] if _DESCRIBED[name].flag
    ]

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters.values()
        parameters = [*(p for p in own if p.kind != p.VAR_KEYWORD), *added]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return extend


def _parameter(name: str) -> inspect.Parameter:
    described = _DESCRIBED[name]
    kind = list[str] if described.flag is dict else described.flag
    repeatable = typing.get_origin(kind) is list
    kind = list[kind] if described.metavar in _ONCE else kind  # type: ignore[valid-type]
    declared = typer.Option(
        flag(name, False if described.on_by_default else None),
        help=described.text + " Repeatable." * repeatable,
        metavar=described.metavar,
        show_default=False,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[bool if kind is bool else kind | None, declared],
    )


def as_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the Python functions take them. Defaults stay theirs."""
    arguments: dict[str, Any] = {}
    for name, given in values.items():
        if name in OPTIONS and given is not None and given is not False:
            value: Any = _single(name, given) if OPTIONS[name].metavar in _ONCE else given
            value = _assignments(name, value) if OPTIONS[name].flag is dict else value
            arguments[name] = False if OPTIONS[name].on_by_default else value
    return arguments


def _single(name: str, values: list[str]) -> str:
    if len(set(values)) > 1:
        advice = {
            "ckpt": "Follow them with `headgauge track`, or set two side by side with `compare`",
            "heads": "Join the lists with commas",
            "layers": "Join the lists with commas",
        }.get(name, "Run once for each")
        raise HeadgaugeError(
            f"{flag(name)} was given {len(values)} times, and takes one. {advice}."
        )
    return values[0]


def _assignments(name: str, pairs: list[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs. A value is a Python literal if it reads as one, else text."""
    assigned: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.rpartition("=") if name == "markers" else pair.partition("=")
        if not key or not equals or key in assigned:
            raise HeadgaugeError(
                f"{flag(name)} takes NAME=VALUE, each name once, and got {pair!r}."
            )
        assigned[key] = {"true": True, "false": False}.get(text, text)
        with suppress(ValueError, SyntaxError):
            assigned[key] = ast.literal_eval(text)
        if name == "columns":  # A column may be called 2024.
            assigned[key] = text
    return assigned
