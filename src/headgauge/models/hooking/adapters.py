"""Finds the layers that PEFT has wrapped, and makes the ordinary layers that they amount to."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

from headgauge.errors import Unsupported, first_line
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.offloading import is_offloaded
from headgauge.models.hooking.patching import outermost
from headgauge.models.hooking.tying import state_untied_embeddings


def is_adapter(module: nn.Module) -> bool:
    """Returns whether `module` is one of the wrappers that PEFT puts around a layer."""
    if "peft" not in sys.modules:  # Then no model can hold one, and importing it is slow.
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def adapters_in(root: nn.Module) -> dict[str, nn.Module]:
    """Returns the outermost adapters, by path."""
    return outermost(root, is_adapter)


def base_layer(module: Any) -> nn.Module:
    """Returns the layer that an adapter adds to, and any other module as it is."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def ordinary(module: nn.Module) -> nn.Module:
    """Returns a layer that stores the tensors which are in effect in `module`.

    That is `module` itself, or a copy on the CPU if it is adapted or offloaded.
    """
    if not is_adapter(module) and not is_offloaded(module):
        return module
    layer = independent_copy(module, device=torch.device("cpu"))
    return _merged(layer) if is_adapter(layer) else layer


def merge_adapters(root: Any) -> None:
    """Replaces every adapter in `root` by an ordinary layer that computes the same.

    Each is merged in a copy, so a weight that was tied changes only where its adapter was.
    """
    adapters = adapters_in(root)
    if not adapters:
        return
    for path, adapter in adapters.items():
        root.set_submodule(path, _merged(independent_copy(adapter)))
    for module in root.modules():
        for name in ("peft_config", "_hf_peft_config_loaded"):
            vars(module).pop(name, None)
    state_untied_embeddings(root)


def _merged(adapter: Any) -> nn.Module:
    """Returns the ordinary layer that `adapter` amounts to, and leaves `adapter` unusable."""
    is_off = adapter.disable_adapters or not adapter.active_adapters
    if is_off and hasattr(adapter, "original_module"):
        return adapter.original_module
    try:
        # PEFT warns when there is nothing to merge or unmerge, which is no concern here.
        with warnings.catch_warnings(action="ignore"):
            if is_off:
                adapter.unmerge()
            elif hasattr(type(adapter), "unload_and_optionally_merge_module"):
                return adapter.unload_and_optionally_merge_module(
                    merge=True, safe_merge=False, adapter_names=None
                )
            else:
                adapter.merge()
    except (NotImplementedError, ValueError) as error:
        raise Unsupported(
            f"The adapter {type(adapter).__name__} cannot be merged into the weights "
            f"({first_line(error)})."
        ) from error
    return base_layer(adapter)
