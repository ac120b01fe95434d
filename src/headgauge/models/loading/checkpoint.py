"""Reads state dicts as trainers save them, and fills models with them."""

import argparse
import pickle
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, first_line, short_list
from headgauge.spelling import option


def _harmless_globals() -> list[Any]:
    """Returns the classes and functions that unpickle what trainers store beside the weights."""
    rebuilders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    as_in_numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in rebuilders]
    return [argparse.Namespace, np.ndarray, np.dtype, *rebuilders, *dtypes, *as_in_numpy_1]


def read_checkpoint(
    path: Path, *, key: str | None = None, trust: bool = False
) -> tuple[dict[str, Tensor], int | None]:
    """Returns the state dict in a file, and the training step if the file gives it."""
    content = _read_file(path, trust)
    if not isinstance(content, Mapping):
        content = {"model": content}
    if key is not None and key not in content:
        raise HeadgaugeError(f"{path} has no key {key!r} (found: {short_list(content)}).")
    key = key or next((name for name in ("model", "state_dict") if name in content), None)
    state = content[key] if key else content
    if isinstance(state, nn.Module):
        state = state.state_dict()
    if not isinstance(state, Mapping) or not all(isinstance(t, Tensor) for t in state.values()):
        raise HeadgaugeError(
            f"{path} has no state dict where expected (found: {short_list(content)}); name it with "
            f"{option('ckpt_key')}."
        )
    return dict(state), _step_in(content)


def _read_file(path: Path, trust: bool) -> Any:
    """Returns what the file holds. Without `trust`, a pickle that could run code is refused."""
    if not path.is_file():
        raise HeadgaugeError(f"There is no checkpoint file {path}.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_harmless_globals()):
            return torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:
        refused_class = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused_class:
            raise HeadgaugeError(
                f"{path} holds a pickled {refused_class[1]}, and loading that can run code; "
                f"pass {option('trust', True)} if you trust the file."
            ) from error
        raise HeadgaugeError(
            f"{path} is not a readable checkpoint ({first_line(error)})."
        ) from error


def _step_in(content: Mapping[str, Any]) -> int | None:
    for name in ("step", "iter_num", "global_step"):
        if isinstance(content.get(name), int | float | np.number | Tensor):
            return int(content[name])
    return None


def without_wrappers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops what torch.compile and data-parallel wrappers add to the keys."""
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    while state and all(name.startswith("module.") for name in state):
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    return state


def fill(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    """Loads the state that was read from `path` into the model, or refuses if it does not fit."""
    expected = model.state_dict(keep_vars=True)
    if state.keys() != expected.keys():
        state = without_wrappers(state)
    # Tensors go by identity, since tied weights are stored under one of their names.
    filled = {id(expected[name]) for name in state if name in expected}
    check_fit(
        path,
        missing=[name for name, tensor in expected.items() if id(tensor) not in filled],
        unexpected=[name for name in state if name not in expected],
        mismatched=[
            (name, tensor.shape, expected[name].shape)
            for name, tensor in state.items()
            if name in expected and tensor.shape != expected[name].shape
        ],
    )
    model.load_state_dict(state, strict=False)


def check_fit(
    source: object,
    *,
    missing: Collection[str],
    unexpected: Collection[str] = (),
    mismatched: Iterable[Any] = (),
) -> None:
    """Refuses weights with any such keys. A mismatch is a key, its shape, and the right shape."""
    shapes = [f"{name} is {list(got)}, not {list(wanted)}" for name, got, wanted in mismatched]
    faults = {"missing keys": missing, "unexpected keys": unexpected, "wrong shapes": shapes}
    if clauses := [
        f"{fault}: {short_list(sorted(keys))}" for fault, keys in faults.items() if keys
    ]:
        raise HeadgaugeError(f"{source} does not fit the model ({'; '.join(clauses)}).")
