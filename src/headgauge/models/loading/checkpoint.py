"""Reads state dicts as trainers save them, and fills models with them."""

import argparse
import copy
import itertools
import pickle
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, first_line, raise_if_out_of_memory, short_list
from headgauge.models.loading.steps import Counts, stored_counts
from headgauge.spelling import option


def _harmless_globals() -> list[Any]:
    """Returns the classes and functions that unpickle what trainers store beside the weights."""
    rebuilders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    as_in_numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in rebuilders]
    return [argparse.Namespace, np.ndarray, np.dtype, *rebuilders, *dtypes, *as_in_numpy_1]


def read_checkpoint(
    path: Path, *, key: str | None = None, trust: bool = False
) -> tuple[dict[str, Tensor], Counts]:
    """Returns the state dict in a file, and the counts of steps and epochs that are beside it.

    `key` names an entry of the file, or else a prefix of the keys in its state dict.
    """
    content = _read_file(path, trust)
    if not isinstance(content, Mapping):
        content = {"model": content}
    state = _as_state(content[key]) if key in content else _only_state(content)
    if key is not None and key not in content:
        prefix = f"{key.removesuffix('.')}."
        state = {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}
        if not state:
            raise HeadgaugeError(f"{path} has no key {key!r} (found: {short_list(content)}).")
    if content and not state:
        raise HeadgaugeError(
            f"{path} has no state dict where expected (found: {short_list(content)}); name it with "
            f"{option('ckpt_key')}."
        )
    return state, stored_counts(content)


def _as_state(value: Any) -> dict[str, Tensor]:
    """Returns the tensors of a module or a state dict, and none for anything else."""
    if isinstance(value, nn.Module):
        return value.state_dict()
    is_state = isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items()
    )
    return dict(value) if is_state else {}


def _only_state(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the state dict that `content` is, or holds under a usual key, or holds alone."""
    states = {name: state for name, value in content.items() if (state := _as_state(value))}
    for name in ("model", "state_dict", "model_state_dict"):
        if name in states:
            return states[name]
    return states.popitem()[1] if len(states) == 1 else _as_state(content)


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
        raise_if_out_of_memory(error)
        refused_class = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused_class:
            raise HeadgaugeError(
                f"{path} holds a pickled {refused_class[1]}, and loading that can run code; "
                f"pass {option('trust', True)} if you trust the file."
            ) from error
        raise HeadgaugeError(
            f"{path} is not a readable checkpoint ({first_line(error)})."
        ) from error


def fill(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    """Loads a state with the model's own keys into it, or refuses if it does not fit.

    Weights that the model ties are untied if the state has different values for them.
    """
    expected = model.state_dict(keep_vars=True)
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
    _untie_where_different(model, state, path)
    model.load_state_dict(state, strict=False)


def _untie_where_different(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    """Gives a tensor of its own to each name whose values would overwrite those of another."""
    names_by_memory: dict[int, list[str]] = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if name in state and type(tensor) in (Tensor, nn.Parameter):
            names_by_memory.setdefault(tensor.data_ptr() or id(tensor), []).append(name)
    for names in names_by_memory.values():
        for earlier, name in itertools.combinations(names, 2):
            if torch.equal(state[earlier], state[name]):
                continue
            owner, attribute = _place_of(model, name)
            if (owner, attribute) == _place_of(model, earlier):
                raise HeadgaugeError(
                    f"{path} has different values for {earlier} and {name}, which in this model "
                    "belong to one module."
                )
            setattr(owner, attribute, copy.deepcopy(getattr(owner, attribute)))


def _place_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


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
