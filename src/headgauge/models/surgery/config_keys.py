"""Finds the keys of a transformers config that give its heads, MLP widths and depth."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from headgauge.errors import Unsupported, short_list
from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.model import Attached
from headgauge.models.layout.families import family_of
from headgauge.models.surgery.cut import head_counts
from headgauge.models.surgery.neurons import projections_of
from headgauge.models.surgery.twin import ConfigChanges, ConfigKey, configs_in, shapes_of, skeleton
from headgauge.spelling import option

# A width may be left at None, for the model to work out. Then only its name gives it away.
_NAMED_LIKE_A_WIDTH = re.compile("inner|intermediate|ff|mlp|hidden")
_NAMED_AFTER_BLOCKS = re.compile("layer|block|depth")


def head_changes(model: Attached, keep: Mapping[str, Sequence[int]]) -> ConfigChanges:
    """Returns the changes to the config that should state the heads `keep[site.name]`.

    The keys are guessed from their names and values, so a twin must confirm them.
    """
    configs = configs_in(model.module.config)
    changes: ConfigChanges = {}
    for site in model.sites:
        if site.name not in keep:
            continue
        n_heads, n_kv_heads = head_counts(site, keep[site.name])
        layer_config = vars(site.attention).get("config")
        path = next((path for path, config in configs.items() if config is layer_config), ())
        for name, value in vars(configs[path]).items():
            # The heads of a hybrid's linear attention are none of ours.
            if type(value) is not int or not name.endswith(("head", "heads")) or "linear" in name:
                continue
            counts_kv_heads = "kv" in name or "key_value" in name
            if counts_kv_heads and value == len(site.kv_heads):
                changes[path, name] = n_kv_heads
            elif not counts_kv_heads and value == len(site.heads):
                changes[path, name] = n_heads
        if vars(configs[path]).get("head_dim") is None:  # It would follow from the new count.
            changes[path, "head_dim"] = site.d_head
    return changes


def width_keys(
    model: Attached, mlps: Sequence[Mlp], blocks_gone: Collection[str] = ()
) -> dict[ConfigKey, list[Mlp]]:
    """Returns each key that sets the width of some of these MLPs and nothing else, with those MLPs.

    A key is tried by building a twin with another value for it. An MLP without a key is refused.
    What a key does to the blocks that will be gone does not matter.
    """
    if not mlps:
        return {}
    paths = {module: path for path, module in model.module.named_modules()}
    gone = (block.module for block in model.blocks if block.name in blocks_gone)
    layers_gone = {paths[module] for block in gone for module in block.modules()}
    layers_of = {
        mlp.name: {paths[projection.module] for projection in projections_of(mlp)} for mlp in mlps
    }
    widths = {mlp.reader.n_in for mlp in mlps}
    trial_width = min(widths) - 1
    old_shapes = shapes_of(skeleton(model.module, {}))
    mlps_by_key = {}
    without_key = list(mlps)
    for key in _possible_width_keys(model.module.config, widths):
        new_shapes = shapes_of(skeleton(model.module, {key: trial_width}))
        changed_parameters = old_shapes.items() ^ new_shapes.items()
        changed_layers = {name.rpartition(".")[0] for name, _ in changed_parameters} - layers_gone
        resized = [
            mlp
            for mlp in without_key
            if layers_of[mlp.name] <= changed_layers
            and trial_width in new_shapes.get(f"{paths[mlp.reader.module]}.weight", ())
        ]
        resized_layers = {layer for mlp in resized for layer in layers_of[mlp.name]}
        if resized and changed_layers == resized_layers:
            mlps_by_key[key] = resized
            without_key = [mlp for mlp in without_key if mlp not in resized]
        if not without_key:
            return mlps_by_key
    raise Unsupported(
        f"An ordinary {family_of(model.module)} config has no setting for the width of "
        f"{short_list([mlp.name for mlp in without_key], 3)} alone; leave out "
        f"{option('stock', True)}."
    )


def _possible_width_keys(model_config: Any, widths: set[int]) -> Iterator[ConfigKey]:
    for path, config in configs_in(model_config).items():
        for name, value in vars(config).items():
            equals_a_width = type(value) is int and value in widths
            if equals_a_width or (value is None and _NAMED_LIKE_A_WIDTH.search(name)):
                yield path, name


def depth_changes(network: Any, block_list: nn.Module, places: Sequence[int]) -> ConfigChanges:
    """Returns the changes to the config that should leave the blocks at `places` of one list.

    The keys are guessed from their names and values, so a twin must confirm them.
    """
    depth = len(block_list._modules)
    candidates = [
        {(path, name): len(places)} | _settings_by_block(path, config, depth, places)
        for path, config in configs_in(network.config).items()
        for name, value in vars(config).items()
        if type(value) is int and value == depth and _NAMED_AFTER_BLOCKS.search(name)
    ]
    if len(candidates) == 1:
        return candidates[0]
    list_path = next(path for path, module in network.named_modules() if module is block_list)
    for changes in candidates:  # Two stacks are often equally deep.
        twin = skeleton(network, changes)
        if twin and len(twin.get_submodule(list_path)._modules) == len(places):
            return changes
    raise Unsupported(f"A {family_of(network)} config has no setting for the number of blocks.")


def _settings_by_block(
    path: tuple[str, ...], config: Any, depth: int, places: Sequence[int]
) -> ConfigChanges:
    """Returns the lists that name some blocks or have an entry for each, as `layer_types` has."""
    changes: ConfigChanges = {}
    for name, entries in vars(config).items():
        if not isinstance(entries, list | tuple) or not _NAMED_AFTER_BLOCKS.search(name):
            continue
        if list(entries) == [place for place in range(depth) if place in entries]:
            changes[path, name] = [new for new, old in enumerate(places) if old in entries]
        elif len(entries) == depth:
            changes[path, name] = [entries[place] for place in places]
    if stages := vars(config).get("stage_names"):  # A backbone hands out the states of some blocks.
        depths = (index % len(stages) for index in config.out_indices)
        indices = sorted({sum(place < depth for place in places) for depth in depths})
        changes[path, "stage_names"] = stages[: len(places) + 1]
        changes[path, "_out_indices"] = indices
        changes[path, "_out_features"] = [stages[index] for index in indices]
    return changes
