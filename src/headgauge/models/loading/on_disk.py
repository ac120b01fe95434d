"""A safetensors checkpoint as a model without weights, read from its files a tensor at a time.

The layout is proved on a twin with the same attention, one layer and next to nothing else.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from headgauge.models.attached.model import Attached
from headgauge.models.hooking.projection import Affine, Projection
from headgauge.models.layout import families
from headgauge.models.layout.attach import attach_module, kept_heads, limits_of
from headgauge.models.layout.locate import locate
from headgauge.models.loading import hub, task_head
from headgauge.models.loading.source import ADAPTER_CONFIG, Source, explained, read_weights

_SMALL = {
    "vocab_size": 128,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "ffn_dim": 16,
}


@dataclass(frozen=True, eq=False)
class _OnDisk:
    places: dict[Tensor, tuple[str, str]]  # Each parameter's file and key.

    def rows(self, parameter: Tensor, rows: slice = slice(None)) -> Tensor:
        if parameter not in self.places:
            return parameter.detach()[rows]
        path, key = self.places[parameter]
        # Opened anew each time, since an open file keeps all that was read from it mapped.
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[rows].to(torch.float32, copy=True)

    def read(self, projection: Projection) -> Affine:
        module: Any = projection.module
        weight = self.rows(module.weight)
        bias = None if module.bias is None else self.rows(module.bias)
        return weight.T if projection.transposed else weight, bias


def attach_on_disk(name: str, revision: str | None = None) -> Attached | None:
    """None where the checkpoint must be loaded whole: other files, or a family in no table."""
    with hub.quiet_transformers(), explained(name, revision):
        source = Source.pinned(name, revision)
        if source.file(ADAPTER_CONFIG):
            return None
        config = hub.load_config(source)
        if kept_heads(config) or getattr(config, "quantization_config", None):
            return None
        files = source.weight_files(("model.safetensors",))
        model_class = task_head.model_class(source, config, read_weights(files, "meta"))
        build = getattr(model_class, "_from_config", None) or model_class.from_config
        skeleton = task_head.skeleton(model_class, config)
        entry = families.look_up(skeleton)
        if not files or entry is None:
            return None
        sites = [site for stack in entry.stacks for site in locate(skeleton, stack)]
        places = _places(skeleton, files)
        needed = [p for site in sites for x in site.projections for p in x.module.parameters()]
        if not all(parameter in places for parameter in needed):
            return None
        with torch.random.fork_rng(devices=[]):
            small = _shrunk(config, max(min(s.index for s in sites) + 1, 1))
            twin = attach_module(build(small, dtype=torch.float32))

    proved = {site.architecture.stack: site for site in twin.sites}
    for site in sites:
        model = proved[site.architecture.stack]
        site.value_gauge, site.proof = model.value_gauge, model.proof
        site.rows = {role: site.rows[role] for role in model.rows}
    stacks = list(proved)  # In order of execution; a decoder's two stacks take turns.
    sites.sort(
        key=lambda s: (_first_with_blocks(twin, s), s.index, stacks.index(s.architecture.stack))
    )
    lacks, notes = limits_of(sites)
    return replace(
        twin,
        module=skeleton,
        sites=sites,
        run=skeleton,
        name=name,
        revision=source.revision,
        layout=f"table entry {entry.family}, proved on a one-layer twin; read from the files",
        notes=tuple(notes),
        lacks=lacks,
        store=_OnDisk(places),
        finder=None,
    )


def _first_with_blocks(twin: Attached, site: Any) -> int:
    return [s.architecture.blocks for s in twin.sites].index(site.architecture.blocks)


def _places(model: Any, files: list[str]) -> dict[Tensor, tuple[str, str]]:
    """Each parameter's file and key."""
    places: dict[Tensor, tuple[str, str]] = {}
    for path in files:
        stored = read_weights([path], "meta")
        for key, parameter in task_head.parameters_of(model, stored).items():
            if parameter.shape == stored[key].shape:
                places[parameter] = path, key
    return places


def _shrunk(config: Any, n_layers: int) -> Any:
    config = copy.deepcopy(config)
    parts = (getattr(config, name, None) for name in config.sub_configs)
    for part in (config, *filter(None, parts)):
        counts = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
        for name, value in (_SMALL | dict.fromkeys(counts, n_layers)).items():
            if isinstance(getattr(part, name, None), int):
                setattr(part, name, min(getattr(part, name), value))
        if vars(part).get("layer_types"):
            part.layer_types = part.layer_types[:n_layers]
        for name in ("pad_token_id", "decoder_start_token_id"):
            if getattr(part, name, None):
                setattr(part, name, 1)
    return config
