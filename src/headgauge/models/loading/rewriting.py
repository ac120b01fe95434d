"""Prepares the copy from which a new model is made, and reads that model back once it is saved."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from headgauge.errors import Unsupported
from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import adapters_in, is_adapter, merge_adapters, ordinary
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.offloading import is_offloaded
from headgauge.models.hooking.projection import OFFLOADED, QUANTISED, packed_linears
from headgauge.models.loading.checkpoint import fill, read_checkpoint
from headgauge.models.loading.hub import quiet_transformers
from headgauge.models.loading.load import is_timm_folder
from headgauge.models.loading.opening import Model, open_module, reattach
from headgauge.models.loading.saving import WEIGHTS
from headgauge.models.surgery.modeling_pruned import has_own_code, is_stock
from headgauge.options import LoadOptions, ModelOptions
from headgauge.tolerances import pass_tolerance, relative_error


def check_rewritable(model: Attached) -> None:
    """Refuses, before any work, unless `plain_copy` will give weights that can be rewritten."""
    if is_offloaded(model.module):
        raise Unsupported(f"The weights cannot be rewritten, {OFFLOADED}.")
    if packed_linears(model.module):
        raise Unsupported(f"The weights cannot be rewritten, {QUANTISED}.")
    one_of_each_class = {type(adapter): adapter for adapter in adapters_in(model.module).values()}
    for adapter in one_of_each_class.values():
        ordinary(adapter)  # It raises for an adapter that cannot be merged.
    for site in model.sites:
        for projection in site.projections:
            if not is_adapter(projection.module):
                projection.require_plain()


def plain_copy(
    model: Attached, dtype: torch.dtype | None = None, *, only: Iterable[nn.Module] | None = None
) -> Attached:
    """Returns a copy that may be written to, with any adapters merged.

    With `only`, just those modules may be written to, and the rest may share the model's tensors.
    """
    if not adapters_in(model.module):
        return reattach(model, independent_copy(model.module, dtype=dtype, only=only))
    module = independent_copy(model.module, dtype=dtype)
    merge_adapters(module)
    merged = reattach(model, module)
    with model.evaluating(), merged.evaluating():
        error = relative_error(merged.run_example(), model.run_example())
    # Merging rounds every weight once more, on top of the rounding in the pass.
    if not error <= 2 * pass_tolerance(model.dtype):
        raise Unsupported(
            f"Merging the adapter changes the model's output by {error:.2g}, so no new model can "
            "be made of it."
        )
    return merged


def own_copy(model: Attached, argument: Model, dtype: torch.dtype) -> Attached:
    """Returns a `plain_copy` in `dtype`, or `model` itself if nobody else holds it and it will do.

    Nobody else holds a model if the caller's `argument` was a name.
    """
    needs_no_change = dtype == model.dtype and not adapters_in(model.module)
    if isinstance(argument, str | os.PathLike) and needs_no_change:
        return model
    return plain_copy(model, None if dtype == model.dtype else dtype)


def reopened(
    model: Attached,
    folder: Path,
    options: ModelOptions,
    *,
    dtype: torch.dtype | None = None,
    use_up: bool = False,
) -> Attached:
    """Reads back what was saved in `folder`, onto the devices that `model` is on.

    With `use_up`, `model` lets go of its tensors first, so that only one model is in memory. It
    may share those tensors with another model, so they are never written to.
    """
    old = model.module
    if is_transformers(old) or is_sentence_transformer(old) or is_timm_folder(str(folder)):
        if use_up:
            for parameter in old.parameters():  # One number stands for all.
                parameter.data = parameter.new_zeros(()).expand_as(parameter)
        return reattach(model, _load_folder(model, folder, options, dtype or model.dtype))
    # Only the caller can build this model, so the saved state goes into the one that we have.
    if use_up:
        for parameter in old.parameters():
            parameter.data = torch.empty_like(parameter)
    module = old if use_up else independent_copy(old)
    state, _ = read_checkpoint(folder / WEIGHTS)
    fill(module, state, folder)
    return reattach(model, module)


def _load_folder(
    model: Attached, folder: Path, options: ModelOptions, dtype: torch.dtype
) -> nn.Module:
    """Builds a new module of the model's class from the folder.

    Code in the folder is trusted, since it is either ours or running already.
    """
    old: Any = model.module
    model_class = getattr(old, "stock_class", type(old))
    device_map = getattr(old, "hf_device_map", None) or options.get("device_map")
    if is_sentence_transformer(old):
        with quiet_transformers():
            module = model_class(str(folder), device=str(model.device), trust_remote_code=True)
        return module.to(dtype).eval()
    if is_transformers(old) and not is_stock(model_class) and not has_own_code(model_class):
        with quiet_transformers():  # The class is the caller's, and the folder does not hold it.
            module = type(old).from_pretrained(folder, dtype=dtype, device_map=device_map)
        return module if device_map else module.to(model.device)
    load_options: LoadOptions = {
        "device": model.device,
        "dtype": dtype,
        "trust": has_own_code(model_class),
        "device_map": device_map if is_transformers(old) else None,
    }
    return open_module(folder, load_options)
