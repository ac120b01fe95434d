"""Makes flags from the options of the Python functions, and turns their values into arguments."""

import ast
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from headgauge.errors import HeadgaugeError
from headgauge.options import OPTIONS, Option, declared_options
from headgauge.spelling import flag

_PRINTING_OPTIONS = {
    "verbose": Option("Also print every finding, the map of heads and the tables.", bool),
    "json": Option("Print the results as JSON, and nothing else.", bool),
    "quiet": Option("Print no progress and no summary.", bool),
}
_ALL_OPTIONS = OPTIONS | _PRINTING_OPTIONS
# Flags with these metavars name an input. Typer keeps only the last of a repeated flag, which would
# drop an input without a word. So they are collected as lists, and a second value is refused.
_INPUT_METAVARS = ("FILE", "PATH", "LIST", "REV")
_ADVICE_ON_REPEATS = {
    "ckpt": "To follow several checkpoints use `headgauge track`, and for two `headgauge compare`",
    "heads": "Join the lists with commas",
    "layers": "Join the lists with commas",
}


def flags(*names_or_groups: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns a decorator that gives a command a flag for each option, or group of options.

    Typer reads a command's flags from its signature, so the decorator rewrites that. The command
    receives the values as keywords. Every command also gets the flags that control printing.
    """
    names: list[str] = []
    for entry in names_or_groups:
        names += [entry] if isinstance(entry, str) else declared_options(entry)
    names += _PRINTING_OPTIONS
    flag_parameters = [_parameter(name) for name in names if _ALL_OPTIONS[name].flag]

    def add_flags(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        parameters += flag_parameters
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add_flags


def _parameter(name: str) -> inspect.Parameter:
    """Returns the parameter from which Typer makes the flag of the option `name`."""
    option = _ALL_OPTIONS[name]
    value_type = list[str] if option.flag is dict else option.flag
    help_text = option.text
    if typing.get_origin(value_type) is list:
        help_text += " Repeatable."
    if option.metavar in _INPUT_METAVARS:
        value_type = list[value_type]  # type: ignore[valid-type]
    declaration = typer.Option(
        flag(name, False) if option.on_by_default else flag(name),
        help=help_text,
        metavar=option.metavar,
        show_default=False,
    )
    is_switch = value_type is bool
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_switch else None,
        annotation=Annotated[bool if is_switch else value_type | None, declaration],
    )


def as_arguments(flag_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that the user gave, as keyword arguments of the Python functions.

    The other flags are left out, so that the functions' defaults apply.
    """
    arguments: dict[str, Any] = {}
    for name, value in flag_values.items():
        if name not in OPTIONS or value is None or value is False:
            continue
        option = OPTIONS[name]
        if option.on_by_default:  # Its flag is the one that switches it off.
            arguments[name] = False
        elif option.metavar in _INPUT_METAVARS:
            arguments[name] = _only_value(name, value)
        elif option.flag is dict:
            arguments[name] = _parse_pairs(name, value)
        else:
            arguments[name] = value
    return arguments


def _only_value(name: str, values: list[str]) -> str:
    """Returns the value of a flag that takes one, and refuses two that differ."""
    if len(set(values)) > 1:
        advice = _ADVICE_ON_REPEATS.get(name, "Run the command once for each")
        raise HeadgaugeError(
            f"{flag(name)} was given {len(values)} times, and takes one value. {advice}."
        )
    return values[0]


def _parse_pairs(name: str, pairs: list[str]) -> dict[str, Any]:
    """Returns the `KEY=VALUE` pairs of the option `name` as a dict."""
    parsed: dict[str, Any] = {}
    for pair in pairs:
        # The name of a marker may hold an equals sign, and its token id cannot.
        key, equals, text = pair.rpartition("=") if name == "markers" else pair.partition("=")
        if not key or not equals or key in parsed:
            raise HeadgaugeError(
                f"{flag(name)} takes NAME=VALUE, each name once, and got {pair!r}."
            )
        # The name of a column stays text, even if the column is called 2024.
        parsed[key] = text if name == "columns" else _parse_value(text)
    return parsed


def _parse_value(text: str) -> Any:
    """Returns the Python literal that `text` spells, or else `text` itself."""
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
