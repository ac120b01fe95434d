"""Records a cut: which heads are left, and the state of each module that was resized."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from headgauge.models.architecture import Architecture
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.site import Site
from headgauge.models.surgery.cut import SIZE_NAMES
from headgauge.models.surgery.modeling_pruned import modules_of

# The keys are `kept_heads`, `head_layout` and, from format 2 on, `cuts`; see docs/formats.md.
Record = dict[str, Any]


def heads_record(
    sites: Sequence[Site], keep: Mapping[str, Sequence[int]], *, in_table: bool
) -> Record:
    """Returns the record of leaving the heads `keep[site.name]`, as yet without its `cuts`."""
    kept_heads = {
        site.name: {
            "heads": sorted(keep.get(site.name, site.heads)),
            "kv_head_of": list(site.kv_head_of_original),
        }
        for site in sites
    }
    layout = None if in_table else [dataclasses.asdict(stack) for stack in by_head_size(sites)]
    return {"kept_heads": kept_heads, "head_layout": layout}


def by_head_size(sites: Sequence[Site]) -> tuple[Architecture, ...]:
    """Declares the sites' stacks by the size of a head, which outlasts a cut as no count does."""
    stacks = {
        site.architecture: dataclasses.replace(site.architecture, n_heads=None, d_head=site.d_head)
        for site in sites
    }
    return tuple(stacks.values())


def declared(record: Mapping[str, Any]) -> tuple[Architecture, ...]:
    """Returns the stacks in a record's `head_layout`.

    The copies of modeling_pruned.py in saved folders call this, so it never moves.
    """
    stacks = []
    for stored in record.get("head_layout") or ():
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
            for name, value in stored.items()
        }
        stacks.append(Architecture(**fields))
    return tuple(stacks)


def record_on(model: Any) -> Record | None:
    """Returns the record that an earlier cut left on the model, if there is one."""
    stored = (
        vars(model.config) if is_transformers(model) else vars(model).get("headgauge_pruned", {})
    )
    keys = ("kept_heads", "head_layout", "cuts")
    return {key: stored[key] for key in keys if key in stored} or None


def attention_with_lost_heads(sites: Iterable[Site], record: Mapping[str, Any]) -> list[nn.Module]:
    """Returns the attention modules that have fewer heads in the record than they first had."""
    names = {
        name
        for name, layer in record["kept_heads"].items()
        if len(layer["heads"]) < len(layer["kv_head_of"])
    }
    return [site.attention for site in sites if site.name in names]


def cuts_of(model: nn.Module, resized: Iterable[nn.Module]) -> dict[str, Any]:
    """Returns what `modeling_pruned.resize` needs to give a fresh model these modules' state.

    It is read off the modules, so that it holds after any number of cuts. Emptied projections and
    lists that lost blocks show by themselves what was done to them, and need not be named.
    """
    resized_parts = {part for module in resized for part in module.modules()}
    resized_parts |= {part for part in model.modules() if _is_empty(part) or _lost_blocks(part)}
    paths_of: dict[nn.Module, list[str]] = {}
    for path, module in modules_of(model).items():
        if module in resized_parts:
            paths_of.setdefault(module, []).append(path)
    cuts: dict[str, Any] = {}
    for module, paths in paths_of.items():
        paths_in_base = [path for path in paths if path.startswith("base_model.")]
        if state := _state_of(module):
            cuts |= dict.fromkeys(paths_in_base or paths, state)
    return cuts


def resized_earlier(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that an earlier cut resized. Ask before any block changes its place."""
    modules = modules_of(model)
    paths = (record_on(model) or {}).get("cuts", ())
    return [modules[path] for path in paths if path in modules and not _lost_blocks(modules[path])]


def _is_empty(module: nn.Module) -> bool:
    # Classes go by name, since a model that transformers loaded has its folder's copy of them.
    return type(module).__name__ == "EmptyProjection"


def _lost_blocks(module: nn.Module) -> bool:
    return "kept_blocks" in vars(module)


def _state_of(module: Any) -> dict[str, Any]:
    """Returns one module's entry of `cuts`."""
    attributes = vars(module)
    parameters = module.named_parameters(recurse=False)
    state: dict[str, Any] = {
        "shapes": {name: list(parameter.shape) for name, parameter in parameters},
        "sizes": {
            name: attributes[name] for name in SIZE_NAMES if type(attributes.get(name)) is int
        },
    }
    if _is_empty(module):
        state["empty"] = module.width
    config = attributes.get("config")
    if type(config).__name__ == "ConfigView":
        state["config"] = {name: size for name, size in vars(config).items() if name != "shared"}
    if slicer := attributes.get("bias_slicer"):
        state["biases"] = {"n_heads": slicer.n_heads, "kept": list(slicer.kept)}
    if fitter := attributes.get("cache_fitter"):
        state["cache"] = {"n_heads": fitter.n_heads, "kept": list(fitter.kept)}
    if narrow_input := attributes.get("narrow_input"):
        state["narrow_input"] = narrow_input.width
    if skipped := attributes.get("skipped_attention"):
        state["skipped"] = {"last_layer": skipped.last_layer, "n_results": skipped.n_results}
    state["blocks"] = list(attributes.get("kept_blocks", ()))
    return {key: value for key, value in state.items() if value}
