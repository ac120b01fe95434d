"""Cuts heads out of a model's modules, which then run their unchanged code on smaller tensors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.errors import Unsupported
from headgauge.models.attached.per_head import Slot, parts
from headgauge.models.attached.site import Site, kv_heads_read
from headgauge.models.hooking.composite import Joined
from headgauge.models.hooking.projection import Projection
from headgauge.models.surgery.modeling_pruned import (
    BiasSlicer,
    ConfigView,
    EmptyProjection,
    bypass_adapters,
    fit_caches,
    linear_sizes,
)
from headgauge.spelling import option

# Attention modules remember their sizes under these names.
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "heads", "nhead")
_KV_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
_GROUP_SIZES = ("num_key_value_groups", "n_rep")
_WIDTHS = (
    "split_size",
    "all_head_size",
    "inner_dim",
    "attn_dim",
    "embed_dim",
    "hidden_size",
    "n_embd",
)
SIZE_NAMES = (*_HEAD_COUNTS, *_KV_COUNTS, *_GROUP_SIZES, *_WIDTHS)
_WHY_MISPAIRED = {
    "adjacent": "the key-value groups would keep unequal numbers of heads; remove whole groups or "
    "equally many from each",
    "tiled": "heads read the key-value heads in turn, and those left would read the wrong ones; "
    "remove whole groups or whole turns",
}


class Surgery:
    """Makes changes to modules, which last until `undo` is called."""

    def __init__(self) -> None:
        self._reversals: list[Callable[[], Any]] = []

    def set(self, table: dict[str, Any], key: str, value: Any) -> None:
        """Sets an entry in one of a module's dicts, such as its attributes or parameters."""
        if key in table:
            old_entry = {key: table[key]}
            self.on_undo(lambda: table.update(old_entry))
        else:
            self.on_undo(lambda: table.pop(key))
        table[key] = value

    def on_undo(self, reversal: Callable[[], Any]) -> None:
        """Notes how to take back a change that was made by other means."""
        self._reversals.append(reversal)

    def undo(self) -> None:
        """Takes back every change, the latest first."""
        while self._reversals:
            reversal = self._reversals.pop()
            reversal()


def evenly_grouped(site: Site, keep: Sequence[int]) -> bool:
    """Says whether each head of `keep` would still read its key-value head after the cut.

    Attention pairs queries with keys by their places, and a cut changes the places.
    """
    kv_head_of = [site.kv_head_of_original[head] for head in sorted(keep)]
    kv_heads = sorted(set(kv_head_of))
    if kv_heads and len(keep) % len(kv_heads):
        return False
    places_read = kv_heads_read(len(keep), len(kv_heads), site.architecture.grouping)
    return kv_head_of == [kv_heads[place] for place in places_read]


def cut(sites: Sequence[Site], keep: Mapping[str, Sequence[int]], surgery: Surgery) -> None:
    """Leaves the heads `keep[site.name]`, by original number. The sites are stale afterwards."""
    for site in sites_losing_heads(sites, keep):
        kept_heads = sorted(keep[site.name])
        _check_cuttable(site, kept_heads)
        _cut_tensors(site, kept_heads, surgery)
        # An emptied layer still runs with one head, of zeros.
        running_heads = kept_heads or [site.heads[0]]
        _set_counts(site, running_heads, surgery)
        _slice_biases(site, running_heads, surgery)


def sites_losing_heads(sites: Sequence[Site], keep: Mapping[str, Sequence[int]]) -> list[Site]:
    return [site for site in sites if sorted(keep.get(site.name, site.heads)) != list(site.heads)]


def _check_cuttable(site: Site, kept_heads: list[int]) -> None:
    if not evenly_grouped(site, kept_heads):
        why = _WHY_MISPAIRED[site.architecture.grouping]
        raise Unsupported(f"In {site.name}, {why}, or use {option('keep_shape', True)}.")
    if any(isinstance(projection, Joined) for projection in site.projections):
        why = f"The heads of {site.name} are modules of their own"
    elif not all(projection.is_module for projection in site.projections):
        why = "nn.MultiheadAttention needs its heads to fill its width"
    elif site.architecture.qkv_rows:
        why = f"The heads of {site.name} share their projection with other rows"
    elif site.entanglement:
        why = f"For the heads of {site.name}, {site.entanglement}"
    else:
        return
    raise Unsupported(
        f"{why}, so they cannot be cut out; {option('keep_shape', True)} masks them instead."
    )


def _cut_tensors(site: Site, kept_heads: list[int], surgery: Surgery) -> None:
    """Cuts every tensor of the site that has entries for each head."""
    places = [site.heads.index(head) for head in kept_heads]
    kv_places = sorted(set(site.kv_head_of[places].tolist()))
    projections = {projection.module: projection for projection in site.projections}
    kept_entries: dict[tuple[Slot, int], list[Tensor]] = {}  # A fused tensor has several parts.
    width_of_one_head: dict[nn.Module, int] = {}
    for part in parts(site):
        module, name = part.slot
        if kept_heads or module in projections:
            entries = part.entries(places, kv_places)
        else:  # Norms and sinks must still serve the one head of zeros.
            entries = part.entries([0], [0])
        kept_entries.setdefault((part.slot, part.axis), []).append(entries)
        if name == "weight":
            width_of_one_head[module] = width_of_one_head.get(module, 0) + part.index.shape[1]
    for (slot, axis), pieces in kept_entries.items():
        keep_entries(slot, axis, torch.cat(pieces).sort().values, surgery)
    for module, projection in projections.items():
        if kept_heads:
            restate_sizes(projection, surgery)
        else:
            width = projection.n_out if projection == site.out else width_of_one_head[module]
            replace_by_empty(site.attention, projection, width, surgery)


def keep_entries(slot: Slot, axis: int, index: Tensor, surgery: Surgery) -> None:
    """Replaces a parameter by its entries `index` along `axis`."""
    module, name = slot
    old = getattr(module, name)
    if old.is_meta:
        shape = list(old.shape)
        shape[axis] = len(index)
        new = old.new_empty(shape)
    else:
        new = old.detach().index_select(axis, index.to(old.device))
    surgery.set(module._parameters, name, nn.Parameter(new, old.requires_grad))


def restate_sizes(projection: Projection, surgery: Surgery) -> None:
    """Makes a linear layer's attributes agree with its weight."""
    for name, size in linear_sizes(projection.module).items():
        surgery.set(vars(projection.module), name, size)


def replace_by_empty(root: nn.Module, projection: Projection, width: int, surgery: Surgery) -> None:
    """Puts an `EmptyProjection` of this `width` in the place of a projection below `root`."""
    module: Any = projection.module
    weight = module.weight.detach()
    if projection.transposed:
        weight = weight.T
    bias = None if module.bias is None else module.bias.detach()
    empty = EmptyProjection(weight.contiguous(), bias, width)
    for parent in list(root.modules()):
        for name, child in list(parent._modules.items()):
            if child is module:
                surgery.set(parent._modules, name, empty)
                if bypass_adapters not in parent._forward_pre_hooks.values():
                    surgery.on_undo(parent.register_forward_pre_hook(bypass_adapters).remove)


def _set_counts(site: Site, heads: list[int], surgery: Surgery) -> None:
    """Updates the attributes in which the attention's modules remember their sizes."""
    n_heads, n_kv_heads = head_counts(site, heads)
    old_n_heads, old_n_kv_heads = len(site.heads), len(site.kv_heads)
    changes = {
        _HEAD_COUNTS: (old_n_heads, n_heads),
        _KV_COUNTS: (old_n_kv_heads, n_kv_heads),
        _GROUP_SIZES: (old_n_heads // old_n_kv_heads, n_heads // n_kv_heads),
        _WIDTHS: (old_n_heads * site.d_head, n_heads * site.d_head),
    }
    for module in site.attention.modules():
        for names, (before, after) in changes.items():
            for name in names:
                if type(vars(module).get(name)) is int and vars(module)[name] == before:
                    surgery.set(vars(module), name, after)
    config = vars(site.attention).get("config")
    # A fused projection's output is split by the counts in the config, which all layers share.
    if site.architecture.qkv and hasattr(config, "num_key_value_heads"):
        view = ConfigView(config, num_attention_heads=n_heads, num_key_value_heads=n_kv_heads)
        surgery.set(vars(site.attention), "config", view)


def head_counts(site: Site, keep: Sequence[int]) -> tuple[int, int]:
    """Returns the number of heads in `keep`, and of the key-value heads that they read."""
    return len(keep), len({site.kv_head_of_original[head] for head in keep})


def _slice_biases(site: Site, heads: list[int], surgery: Surgery) -> None:
    """Leaves the layer only these heads' part of a shared position bias, if it takes one."""
    attention = site.attention
    arguments = inspect.signature(attention.forward).parameters
    slicer = vars(attention).get("bias_slicer")
    bias_is_in_mask = getattr(vars(attention).get("config"), "alibi", False)
    if slicer is None and (bias_is_in_mask or "alibi" in arguments or "position_bias" in arguments):
        slicer = BiasSlicer(site.layer.n_heads)
        surgery.set(vars(attention), "bias_slicer", slicer)
        for handle in slicer.hook(attention):
            surgery.on_undo(handle.remove)
    if slicer is not None:
        surgery.set(vars(slicer), "kept", heads)


def serve_caches(sites: Sequence[Site], keep: Mapping[str, Sequence[int]]) -> None:
    """Lets layers that are left with the heads `keep` use caches that are sized by the config."""
    for site in sites:
        if site.architecture.stack in ("enc", "cross", "vision"):  # No config sizes their caches.
            continue
        heads = list(keep[site.name]) or [0]  # An emptied layer caches one head of zeros.
        for module in site.attention.modules():
            if type(vars(module).get("layer_idx")) is not int:
                continue
            # Caches take the number of key-value heads from this key, or else that of all heads.
            if getattr(vars(module).get("config"), "num_key_value_heads", None):
                cached_for = site.kv_head_of_original
            else:
                cached_for = tuple(range(len(site.kv_head_of_original)))
            n_cached, kept = len(set(cached_for)), sorted({cached_for[head] for head in heads})
            if len(kept) < n_cached:
                fit_caches(module, n_cached, kept)
