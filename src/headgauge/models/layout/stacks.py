"""Gathers the layouts of single attention modules into the stacks that a user would declare."""

import re
from dataclasses import replace

from torch import nn

from headgauge.models.architecture import Architecture
from headgauge.models.hooking.patching import submodule
from headgauge.models.layout.trace import ModelTrace, parent, relative

_Groups = dict[Architecture, list[str]]  # The paths of the blocks that have each layout.


def as_stacks(trace: ModelTrace, layouts: dict[str, Architecture]) -> tuple[Architecture, ...]:
    """Returns a stack for each group of attention modules that sit alike in one list of blocks.

    `layouts` holds the layout of each attention module, by its path.
    """
    groups: _Groups = {}
    for attention, layout in layouts.items():
        block, block_list = _block_around(attention)
        layout = replace(layout, blocks=block_list, attention=relative(attention, block))
        groups.setdefault(_with_input_norm(trace, layout, attention, block), []).append(block)

    stacks = []
    for layout, blocks in groups.items():
        if _covers_its_list(trace.model, layout, blocks):
            stacks.append(layout)
        else:
            stacks.append(replace(layout, blocks=tuple(blocks)))
    if _block_numbers_are_unique(groups):
        return tuple(stacks)
    names = [_stack_name(blocks[0], layout.attention) for layout, blocks in groups.items()]
    if len(set(names)) < len(names):
        names = [f"s{number}" for number in range(len(names))]
    return tuple(replace(stack, stack=name) for stack, name in zip(stacks, names, strict=True))


def _block_around(attention: str) -> tuple[str, str | tuple[()]]:
    """Returns the path of the outermost numbered module around `attention`, and that of its list.

    Where nothing is numbered, the attention module is a block of its own, and its list is `()`.
    """
    names = attention.split(".")
    for depth, name in enumerate(names, 1):
        if name.isdecimal():
            block = ".".join(names[:depth])
            return block, parent(block)
    return attention, ()


def _with_input_norm(
    trace: ModelTrace, layout: Architecture, attention: str, block: str
) -> Architecture:
    """Returns `layout` with the norm that feeds its values, and the other layers that read that."""
    value_layer = submodule(trace.module_at(attention), layout.paths.get("v"))
    if value_layer is None or layout.fusion == "latent":  # The norm of a latent is not the block's.
        return layout
    norm = trace.norm_feeding(value_layer, block)
    if not norm:
        return layout
    other_readers = [
        relative(path, block)
        for path in trace.linears_sharing_input(value_layer)
        if relative(path, attention) not in layout.paths.values()
    ]
    return replace(layout, norm=relative(norm, block), norm_readers=tuple(other_readers))


def _covers_its_list(model: nn.Module, layout: Architecture, blocks: list[str]) -> bool:
    """Returns whether `blocks` are all the blocks in their list that have such a module."""
    if not isinstance(layout.blocks, str):
        return False
    entries = model.get_submodule(layout.blocks).children()
    n_with_attention = sum(submodule(entry, layout.attention) is not None for entry in entries)
    return n_with_attention == len(blocks)


def _block_numbers_are_unique(groups: _Groups) -> bool:
    """Returns whether a block's number is enough to name a layer, so that stacks need no names."""
    if len(groups) == 1:
        return True
    block_lists = {layout.blocks for layout in groups}
    all_blocks = [block for blocks in groups.values() for block in blocks]
    in_one_list = len(block_lists) == 1 and () not in block_lists
    return in_one_list and len(set(all_blocks)) == len(all_blocks)


def _stack_name(block: str, attention: str) -> str:
    """Guesses a stack's name from its paths. It becomes the prefix of the heads' names."""
    if "dec" in block and re.search("cross|enc|multihead", attention.lower()):
        return "cross"
    for name in ("text", "vision", "dec"):
        if name in block:
            return name
    return "enc"
