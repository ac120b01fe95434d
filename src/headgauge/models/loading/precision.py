"""Gives a new model's tensors the dtypes in which its source stores them, and rounds no others.

A model is often run in another dtype than it was stored in, and a 16-bit checkpoint may keep some
tensors in float32.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.models.loading.source import Source, read_weights
from headgauge.models.loading.task_head import names_of

_ADDED_BY_ADAPTERS = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")


@dataclass(frozen=True)
class Precision:
    """Says in which dtype a model is stored, and each of its floating-point tensors."""

    dtype: torch.dtype
    by_name: Mapping[str, torch.dtype]


def stored_precision(module: nn.Module) -> Precision:
    """Returns the dtypes of the module's checkpoint, but for tensors that have outgrown theirs.

    That happens where the caller has gone on to train a 16-bit model in float32.
    """
    tensors = _floats(module)
    stored = vars(module).get("headgauge_source", {})
    dtype_in_memory = next(p.dtype for p in module.parameters() if p.is_floating_point())
    dtype = stored.get("dtype") or dtype_in_memory
    by_name = {}
    for name, tensor in tensors.items():
        own_name = _ADDED_BY_ADAPTERS.sub("", name)
        wanted = stored.get("dtypes", {}).get(own_name, stored.get("dtype") or tensor.dtype)
        if wanted != tensor.dtype and not torch.equal(tensor.to(wanted).to(tensor), tensor):
            is_rounding_of_loading = tensor.dtype.itemsize == 2
            if not is_rounding_of_loading:
                wanted = tensor.dtype
                if own_name in stored.get("dtypes", {}):
                    dtype = tensor.dtype
        by_name[own_name] = wanted
    if dtype != (stored.get("dtype") or dtype):  # All of it is read in the dtype that it states.
        by_name = dict.fromkeys(by_name, dtype)
    return Precision(dtype, by_name)


def n_stored_bytes(module: nn.Module, precision: Precision) -> int:
    """Returns the size of a module's weights in a file."""
    sizes = {}
    for name, tensor in module.state_dict().items():
        dtype = precision.by_name.get(_ADDED_BY_ADAPTERS.sub("", name), tensor.dtype)
        sizes[tensor.data_ptr()] = tensor.numel() * dtype.itemsize  # Tied ones are stored once.
    return sum(sizes.values())


def convert_for_storing(
    module: nn.Module, precision: Precision, name_in_source: Callable[[str], str]
) -> None:
    """Converts each tensor to its stored dtype. Its old values may be shared, and stay unchanged.

    A tensor that loading had rounded, and that is still the same, gets the source's bits back.
    """
    tensors = {name_in_source(name): tensor for name, tensor in _floats(module).items()}
    dtypes = {name: precision.by_name.get(name, precision.dtype) for name in tensors}
    was_rounded = any(t.dtype.itemsize == 2 and t.dtype != dtypes[n] for n, t in tensors.items())
    originals = _source_tensors(module, tensors) if was_rounded else {}
    for name, tensor in tensors.items():
        original = originals.get(name)
        is_unchanged = original is not None and torch.equal(original.to(tensor), tensor)
        values = original.to(tensor.device) if original is not None and is_unchanged else tensor
        tensor.data = values.data.to(dtypes[name])


def _floats(module: nn.Module) -> dict[str, Tensor]:
    tensors = module.state_dict(keep_vars=True)
    return {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }


def _source_tensors(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = vars(model).get("headgauge_source", {})
    source: Source | None = stored.get("weights")
    weights = read_weights(source.weight_files(), "cpu") if source else {}
    names = names_of(model, weights, tensors) if weights else {}
    return {name: weights[key] for key, name in names.items()}
