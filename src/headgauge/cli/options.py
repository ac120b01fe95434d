"""The options that commands share, declared once."""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from headgauge.errors import HeadgaugeError

Declared = dict[str, tuple[Any, Any]]  # By name: the annotation, and the default.


def option(kind: Any, text: str, *names: str, metavar: str | None = None) -> Any:
    return Annotated[kind, typer.Option(*names, help=text, metavar=metavar, show_default=False)]


def _declare(**options: tuple[Any, ...]) -> Declared:
    """Each option is its type, its help, and for one that takes a value a name for that."""
    return {
        name: (option(bool, text, f"--{name.replace('_', '-')}"), False)
        if kind is bool
        else (option(kind | None, text, metavar=rest[0] if rest else None), None)
        for name, (kind, text, *rest) in options.items()
    }


LOADING = _declare(
    ckpt=(str, "A state dict to load into the model.", "FILE"),
    ckpt_key=(str, "The key under which the checkpoint holds it.", "KEY"),
    model_arg=(list[str], "An argument for the model's constructor. Repeatable.", "KEY=VALUE"),
    device=(str, "cpu (the default), cuda, mps, auto, ...", "NAME"),
    device_map=(str, "auto spreads a large model over several devices.", "NAME"),
    dtype=(str, "float32 (the default), bfloat16, float16 or float64.", "NAME"),
    tokenizer=(str, "A tokenizer, where the model brings none.", "NAME"),
    processor=(str, "An image or audio processor, where the model brings none.", "NAME"),
    example=(str, "An input as .npy, where none can be made up.", "FILE"),
    discover=(bool, "Search for the heads, even in a family that is known."),
    trust=(bool, "Run a hub model's own code, and unpickle any checkpoint."),
)
DATA = _declare(
    data=(str, "Text, token ids, a table, a folder, or hf:NAME.", "PATH"),
    batches=(int, "Use this many times --batch-size examples.", "N"),
    batch_size=(int, "Examples in a batch (8 where only --batches is given).", "N"),
    seq_len=(int, "Tokens in a window of text, or at most in a row.", "N"),
    text_column=(str, "The table's column of text.", "NAME"),
    label_column=(str, "The table's column of labels.", "NAME"),
    labels=(str, "A file of class names in the model's order, or 'sorted'.", "FILE"),
    no_bos=(bool, "Put no beginning-of-sequence token before prompts."),
)
RUNNING = _declare(
    out=(str, "Where results go (default headgauge-out/MODEL/COMMAND).", "DIR"),
    seed=(int, "Seeds all that is random (default 0).", "N"),
    tf32=(bool, "Allow TF32 matrix products on CUDA: faster, and less exact."),
)
PRINTING = _declare(
    json=(bool, "Print the results as JSON, and nothing else."),
    quiet=(bool, "Print no progress and no summary."),
)


def sharing(*groups: Declared) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options, which it receives as keyword arguments."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters.values()
        shared = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
            )
            for group in groups
            for name, (kind, default) in group.items()
        ]
        parameters = [*(p for p in own if p.kind != p.VAR_KEYWORD), *shared]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return extend


def assignments(flag: str, given: list[str] | None) -> dict[str, Any] | None:
    """`KEY=VALUE` pairs. A value is a Python literal if it reads as one, else text."""
    found: dict[str, Any] = {}
    for pair in given or ():
        key, equals, text = pair.rpartition("=") if flag == "marker" else pair.partition("=")
        if not key or not equals or key in found:
            raise HeadgaugeError(f"--{flag} takes NAME=VALUE, each name once, and got {pair!r}.")
        found[key] = {"true": True, "false": False}.get(text, text)
        with suppress(ValueError, SyntaxError):
            found[key] = ast.literal_eval(text)
    return found or None


def as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, named as the Python functions name them."""
    options = dict(options)
    options["model_args"] = assignments("model-arg", options.pop("model_arg", None))
    no_bos = options.pop("no_bos", False)
    given = {
        key: value for key, value in options.items() if value is not None and value is not False
    }
    return given | ({"bos": False} if no_bos else {})
