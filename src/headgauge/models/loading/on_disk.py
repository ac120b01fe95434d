"""Attaches to a safetensors checkpoint without loading it. Each tensor is read when it is needed.

The model is a skeleton without weights, which cannot run. So its layout is proved on a miniature
with the same attention, one layer and next to nothing else.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.hooking.projection import Affine, Projection
from headgauge.models.layout import families
from headgauge.models.layout.attach import attach_module, kept_heads, limits_of
from headgauge.models.layout.locate import locate
from headgauge.models.loading import hub, task_head
from headgauge.models.loading.source import ADAPTER_CONFIG, Source, explained, read_weights

_MINIATURE_SIZES = {
    "vocab_size": 128,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "ffn_dim": 16,
}
_LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")


@dataclass(frozen=True, eq=False)
class _OnDisk:
    """Reads the values of a skeleton's parameters from the checkpoint's files, in float32."""

    locations: dict[Tensor, tuple[str, str]]  # Each parameter's file and key.

    def rows(self, parameter: Tensor, rows: slice = slice(None)) -> Tensor:
        if parameter not in self.locations:
            return parameter.detach()[rows]
        path, key = self.locations[parameter]
        # It is opened anew each time, since an open file keeps all that was read from it mapped.
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[rows].to(torch.float32, copy=True)

    def read(self, projection: Projection) -> Affine:
        module: Any = projection.module
        weight = self.rows(module.weight)
        bias = None if module.bias is None else self.rows(module.bias)
        return weight.T if projection.transposed else weight, bias


def attach_on_disk(name: str, revision: str | None = None) -> Attached | None:
    """Returns the attached skeleton, or None where the checkpoint must be loaded whole.

    That is so for adapters, pruned or quantised models, other files, and families in no table.
    """
    with hub.quiet_transformers(), explained(name, revision):
        source = Source.pinned(name, revision)
        if source.file(ADAPTER_CONFIG):
            return None
        config = hub.load_config(source)
        if kept_heads(config) or getattr(config, "quantization_config", None):
            return None
        files = source.weight_files(("model.safetensors",))
        model_class = task_head.model_class(source, config, read_weights(files, "meta"))
        skeleton = task_head.skeleton(model_class, config)
        entry = families.look_up(skeleton)
        if not files or entry is None:
            return None
        sites = [site for stack in entry.stacks for site in locate(skeleton, stack)]
        locations = _locations(skeleton, files)
        if not all(_is_stored(site, locations) for site in sites):
            return None
        first_block_with_attention = min(site.index for site in sites)  # A hybrid's may come late.
        small_config = _miniature_config(config, max(first_block_with_attention + 1, 1))
        with torch.random.fork_rng(devices=[]):
            miniature = attach_module(task_head.build(model_class, small_config))

    sites = _with_proofs_of(miniature, sites)
    lacks, notes = limits_of(sites)
    return replace(
        miniature,
        module=skeleton,
        sites=sites,
        run=skeleton,
        name=name,
        revision=source.revision,
        layout=f"table entry {entry.family}, proved on a one-layer twin; read from the files",
        notes=tuple(notes),
        lacks=lacks,
        store=_OnDisk(locations),
        finder=None,
    )


def _with_proofs_of(miniature: Attached, sites: list[Site]) -> list[Site]:
    """Gives each site what was proved of its stack, and returns them in order of execution."""
    proved_by_stack = {site.architecture.stack: site for site in miniature.sites}
    for site in sites:
        proved = proved_by_stack[site.architecture.stack]
        site.value_gauge = proved.value_gauge
        site.proof = proved.proof
        site.rows = {role: site.rows[role] for role in proved.rows}
    block_lists = [site.architecture.blocks for site in miniature.sites]
    stacks = list(proved_by_stack)

    def turn(site: Site) -> tuple[int, int, int]:
        # An encoder's blocks run before a decoder's, in each of which two stacks take turns.
        architecture = site.architecture
        return block_lists.index(architecture.blocks), site.index, stacks.index(architecture.stack)

    return sorted(sites, key=turn)


def _locations(skeleton: Any, files: list[str]) -> dict[Tensor, tuple[str, str]]:
    """Returns the file and key of each parameter that is stored in its own shape."""
    locations: dict[Tensor, tuple[str, str]] = {}
    for path in files:
        stored = read_weights([path], "meta")
        for key, parameter in task_head.parameters_of(skeleton, stored).items():
            if parameter.shape == stored[key].shape:
                locations[parameter] = path, key
    return locations


def _is_stored(site: Site, locations: dict[Tensor, tuple[str, str]]) -> bool:
    return all(
        parameter in locations
        for projection in site.projections
        for parameter in projection.module.parameters()
    )


def _miniature_config(config: Any, n_layers: int) -> Any:
    """Returns a copy of the config with few layers, and all but their attention made small."""
    config = copy.deepcopy(config)
    limits = _MINIATURE_SIZES | dict.fromkeys(_LAYER_COUNTS, n_layers)
    sub_configs = [getattr(config, name, None) for name in config.sub_configs]
    for part in (config, *filter(None, sub_configs)):
        for name, limit in limits.items():
            if isinstance(getattr(part, name, None), int):
                setattr(part, name, min(getattr(part, name), limit))
        if vars(part).get("layer_types"):
            part.layer_types = part.layer_types[:n_layers]
        for name in ("pad_token_id", "decoder_start_token_id"):
            if getattr(part, name, None):  # It may lie beyond the small vocabulary.
                setattr(part, name, 1)
    return config
