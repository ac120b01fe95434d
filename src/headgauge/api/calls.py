"""What a public function's signature gives: its documented options, and a record of each call."""

import inspect
import os
import random
import textwrap
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeVar

import numpy as np
import torch

from headgauge.errors import HeadgaugeError, first_line, is_out_of_memory
from headgauge.models.hooking.patching import matmul_precision
from headgauge.options import OPTIONS
from headgauge.spelling import option

F = TypeVar("F", bound=Callable[..., Any])


def option_names(function: Callable[..., Any]) -> list[str]:
    """Its own parameters that are options, and then those that it shares."""
    *own, rest = inspect.signature(function).parameters.values()
    (group,) = typing.get_args(rest.annotation)
    return [*(given.name for given in own if given.name in OPTIONS), *group.__annotations__]


@contextmanager
def apart_from_caller() -> Iterator[None]:
    """The caller's precision settings do not reach our work, and our work draws no random number
    of theirs. Libraries draw some when they are imported or build a model."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices), matmul_precision(tf32=False):
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise HeadgaugeError(
            f"The model and one example do not fit in memory ({first_line(error)}); try a smaller "
            f"{option('seq_len')}, {option('dtype', 'bfloat16')} or {option('device_map', 'auto')}."
        ) from error
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def documented(function: F) -> F:
    """Run `function` apart from its caller, and describe each of its options in its docstring."""
    lines = [
        f"{name}{'=False' * OPTIONS[name].on_by_default}: {OPTIONS[name].text}"
        for name in option_names(function)
    ]
    wrapped = [
        textwrap.fill(x, 92, initial_indent=" " * 4, subsequent_indent=" " * 8) for x in lines
    ]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *wrapped])
    return apart_from_caller()(function)


@dataclass(frozen=True)
class Call:
    """The options that a public function was called with, its own defaults included."""

    options: Mapping[str, Any]

    @staticmethod
    def of(function: Callable[..., Any], scope: Mapping[str, Any]) -> "Call":
        """`scope` is the function's `locals()`. An option that it does not have is refused."""
        known = option_names(function)
        for name in (name for name in scope["options"] if name not in known):
            alike = " or ".join(map(option, get_close_matches(name, known, 2, 0.75)))
            verdict = "does not apply to" if name in OPTIONS else "is no option of"
            advice = f"; did you mean {alike}?" if alike else "."
            raise HeadgaugeError(f"{option(name)} {verdict} {function.__name__}{advice}")
        own = inspect.signature(function).parameters
        return Call({name: scope[name] for name in known if name in own} | scope["options"])

    @property
    def settings(self) -> dict[str, Any]:
        """Those that bear on the numbers, as JSON can hold them."""
        return _plain({name: v for name, v in self.options.items() if OPTIONS[name].recorded})


def _plain(value: Any, key: str = "") -> Any:
    """Settings as JSON can hold them. An object is recorded by its kind."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike | torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if isinstance(value, dict) and key not in ("data", "eval_data"):
        return {str(k): _plain(v, k) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple) and key not in ("data", "eval_data"):
        return [_plain(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
