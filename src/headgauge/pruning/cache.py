"""Asks a model that writes text whether its key-value cache works, and what that holds."""

from typing import Any

import torch
from torch import nn

from headgauge.engine.running.generating import can_generate, generate
from headgauge.errors import raise_if_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.tracing import hooks_firing
from headgauge.models.surgery.narrowing import SHAPE_ERRORS


def writes_with_a_cache(model: Attached) -> bool:
    """Says whether the model has the `generate()` of transformers, and can run it."""
    return _growth_of_cache(model) is not None


def kv_cache_size(model: Attached) -> int:
    """Counts the numbers cached for one token, or else those of its keys and values."""
    growth = _growth_of_cache(model)
    if growth is not None:
        return growth
    task = model.spec.task
    growing = ("dec",) if task.has_decoder else ("", "text") if task.causal else ()
    widths = (
        len(site.kv_heads) * (site.d_head + site.rows.get("k", site.rows["v"]).owned.shape[1])
        for site in model.sites
        if site.architecture.stack in growing
    )
    return sum(widths)


def _growth_of_cache(model: Attached) -> int | None:
    """Writes two tokens, and returns how many numbers the second adds to the cache."""
    task = model.spec.task
    if not (can_generate(model) and (task.causal or task.has_decoder)):
        return None
    from transformers import Cache

    sizes: list[int] = []

    def measure(_module: nn.Module, _arguments: Any, output: Any) -> None:
        # The cache's name among the outputs differs between versions of transformers.
        caches = (value for value in output.values() if isinstance(value, Cache))
        sizes.append(sum(map(_n_numbers, caches)))

    example = {key: tensor[:1] for key, tensor in model.example.items()}
    ids = example.pop("decoder_input_ids" if task.has_decoder else "input_ids")
    module = model.module
    try:
        with model.evaluating(), module.register_forward_hook(measure), hooks_firing([module]):
            encoder_inputs = example if task.has_decoder else None
            generate(model, ids[:, :1], 2, lambda logits: logits.argmax(1), encoder_inputs)
    except SHAPE_ERRORS as failure:
        raise_if_out_of_memory(failure)
        return None
    return sizes[1] - sizes[0]


def _n_numbers(cache: Any) -> int:
    """Counts what the layers of a cache hold, but not the states of an encoder."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    held = (value for layer in layers for value in vars(layer).values())
    return sum(value.numel() for value in held if isinstance(value, torch.Tensor))
