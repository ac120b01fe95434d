"""Making a new model of an attached one: what must hold first, and the copy that is changed."""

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
from headgauge.models.loading.load import is_state_folder
from headgauge.models.loading.opening import Model, open_module, reattach
from headgauge.models.loading.saving import WEIGHTS
from headgauge.models.surgery.modeling_pruned import has_own_code, is_stock
from headgauge.options import LoadOptions, ModelOptions
from headgauge.tolerances import relative_error


def check_rewritable(model: Attached) -> None:
    """Before any work: whether `plain_copy` will give weights that can be written and saved."""
    if is_offloaded(model.module):
        raise Unsupported(f"The weights cannot be rewritten, {OFFLOADED}.")
    if packed_linears(model.module):
        raise Unsupported(f"The weights cannot be rewritten, {QUANTISED}.")
    for adapter in {type(a): a for a in adapters_in(model.module).values()}.values():
        ordinary(adapter)
    for site in model.sites:
        for projection in site.projections:
            if not is_adapter(projection.module):
                projection.require_plain()


def plain_copy(
    model: Attached, dtype: torch.dtype | None = None, *, only: Iterable[nn.Module] | None = None
) -> Attached:
    """A copy that may be written to (`only` in those modules), with any adapters merged."""
    only = None if adapters_in(model.module) else only
    module = independent_copy(model.module, dtype=dtype, only=only)
    if not adapters_in(module):
        return reattach(model, module)
    merge_adapters(module)
    new = reattach(model, module)
    with model.evaluating(), new.evaluating():
        error = relative_error(new.run_example(), model.run_example())
    if not error <= max(1e-4, 16 * torch.finfo(model.dtype).eps):
        raise Unsupported(
            f"Merging the adapter changes the model's output by {error:.2g}, so no new model can "
            "be made of it."
        )
    return new


def own_copy(model: Attached, given: Model, dtype: torch.dtype) -> Attached:
    """As `plain_copy`, but `model` itself if it was loaded here and needs no change."""
    as_it_is = dtype == model.dtype and not adapters_in(model.module)
    if isinstance(given, str | os.PathLike) and as_it_is:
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
    """What was saved in `folder`, read back onto the devices that `model` is on.

    To `use_up` the model lets go of its tensors first. They are never written to.
    """
    old: Any = model.module
    kind, device, dtype = getattr(old, "stock_class", type(old)), model.device, dtype or model.dtype
    spread = getattr(old, "hf_device_map", None) or options.get("device_map")
    rebuilt = is_transformers(old) or is_sentence_transformer(old) or is_state_folder(str(folder))
    for parameter in old.parameters() if use_up else ():
        # One number stands for all, or else fresh memory waits for the saved state.
        hollow = parameter.new_zeros(()).expand_as(parameter)
        parameter.data = hollow if rebuilt else torch.empty_like(parameter)
    if not rebuilt:  # Its class is the caller's, so it takes the saved state.
        module = old if use_up else independent_copy(old)
        fill(module, read_checkpoint(folder / WEIGHTS)[0], folder)
    elif is_sentence_transformer(old):
        with quiet_transformers():  # All the code in the folder is ours, or running already.
            module = kind(str(folder), device=str(device), trust_remote_code=True).to(dtype).eval()
    elif is_transformers(old) and not is_stock(kind) and not has_own_code(kind):
        with quiet_transformers():  # The class is the caller's.
            module = type(old).from_pretrained(folder, dtype=dtype, device_map=spread)
        module = module if spread else module.to(device)
    else:
        same: LoadOptions = {"device": device, "dtype": dtype}
        same["trust"] = has_own_code(kind)  # That code is running already.
        same["device_map"] = spread if is_transformers(old) else None
        module = open_module(folder, same)
    return reattach(model, module)
