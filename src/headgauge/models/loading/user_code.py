"""Runs a user's Python file, and builds a model with a factory in it."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from headgauge.errors import HeadgaugeError, first_line, raise_if_out_of_memory, short_list
from headgauge.models.architecture import Architecture
from headgauge.spelling import option


def split_factory(name: str) -> tuple[Path, str] | None:
    """Returns the two halves of `file.py:factory`, or None for a name of another form."""
    file, _, factory = name.rpartition(":")
    return (Path(file), factory) if file.endswith(".py") else None


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Sends the prints of a user's code to standard error, and names `what` if it fails."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except HeadgaugeError:
        raise
    except (Exception, SystemExit) as error:
        raise_if_out_of_memory(error)
        raise HeadgaugeError(
            f"{what} raised {type(error).__name__}: {first_line(error)}."
        ) from error


@contextmanager
def fixed_seed() -> Iterator[None]:
    """Makes a new model's random weights the same in every run, and spares the caller's seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def beside(path: Path) -> Iterator[None]:
    """Lets code import the neighbours of a Python file, and see none of our flags."""
    old_path, old_argv = sys.path, sys.argv
    sys.path, sys.argv = [str(path.parent.resolve()), *sys.path], [str(path)]
    try:
        yield
    finally:
        sys.path, sys.argv = old_path, old_argv


def import_file(path: Path) -> ModuleType:
    """Runs a Python file as a module."""
    spec = importlib.util.spec_from_file_location(f"headgauge_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise HeadgaugeError(f"There is no file {path}.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    with beside(path), users_code(str(path)):
        spec.loader.exec_module(module)
    return module


def build_with_factory(path: Path, factory: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Returns the model that the file's `factory` builds, with the file's `ARCHITECTURE` if any."""
    file = import_file(path)
    if not callable(getattr(file, factory, None)):
        defined = [
            name
            for name, value in vars(file).items()
            if getattr(value, "__module__", "") == file.__name__
        ]
        raise HeadgaugeError(
            f"{path} defines no {factory} (found: {short_list(defined) or 'nothing'})."
        )
    try:
        inspect.signature(getattr(file, factory)).bind(**arguments)
    except TypeError as error:
        raise HeadgaugeError(
            f"{factory}() in {path} cannot be called ({error}); give its arguments with "
            f"{option('model_args')}, or name a function that builds the model."
        ) from error
    with users_code(f"{factory}() in {path}"), fixed_seed():
        model = getattr(file, factory)(**arguments)
    if not isinstance(model, nn.Module):
        raise HeadgaugeError(f"{factory}() returned a {type(model).__name__}, not an nn.Module.")
    architecture = getattr(file, "ARCHITECTURE", None)
    if isinstance(architecture, Architecture | tuple | list):
        vars(model).setdefault("headgauge_architecture", architecture)
    return model
