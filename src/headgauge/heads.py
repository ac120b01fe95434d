"""Describes attention layers and their heads, and converts between heads and their names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from headgauge.errors import HeadgaugeError, short_list


class Head(NamedTuple):
    """Identifies a head, as an index into the `[layer][head]` tables of results."""

    layer: int  # The position among the attention layers, which need not be the block number.
    number: int  # The head's number in the unpruned model.


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Describes one attention layer. `n_heads` and `kv_head_of` include removed heads."""

    name: str
    stack: str
    index: int
    n_heads: int
    d_head: int
    kv_head_of: tuple[int, ...]
    removed: tuple[int, ...] = ()
    value_gauge: str = "none"

    @property
    def present(self) -> list[int]:
        """Lists the numbers of the heads that pruning has not removed."""
        return [head for head in range(self.n_heads) if head not in self.removed]

    @property
    def n_kv_heads(self) -> int:
        """Counts the key-value heads, which several query heads may share."""
        return max(self.kv_head_of) + 1


def all_heads(layers: Sequence[Layer]) -> list[Head]:
    """Returns every head that pruning has not removed, layer by layer."""
    return [Head(i, number) for i, layer in enumerate(layers) for number in layer.present]


def head_name(layers: Sequence[Layer], head: Head) -> str:
    """Returns the name by which users know a head, such as `L5H1` or `enc.L0H3`."""
    return f"{layers[head.layer].name}H{head.number}"


def head_names(layers: Sequence[Layer], heads: Iterable[Head]) -> tuple[str, ...]:
    """Returns the name of each of the `heads`."""
    return tuple(head_name(layers, head) for head in heads)


def parse_heads(layers: Sequence[Layer], names: str | Iterable[str]) -> list[Head]:
    """Returns the heads that `names` name, in that order and each once.

    Names such as `L5H1`, and patterns such as `L5H*`, come as a list, or as one string with commas
    between them.
    """
    if isinstance(names, str):
        names = names.split(",")
    heads = []
    for name in filter(None, (str(name).strip() for name in names)):
        is_pattern = any(wildcard in name for wildcard in "*?[")
        heads += _matching_heads(layers, name) if is_pattern else [parse_head(layers, name)]
    if not heads:
        raise HeadgaugeError(f"No head was named; write them like {layers[0].name}H0.")
    return list(dict.fromkeys(heads))


def _matching_heads(layers: Sequence[Layer], pattern: str) -> list[Head]:
    """Returns the heads still present whose whole name fits a shell's pattern, in any case."""
    heads = [
        head
        for head in all_heads(layers)
        if fnmatchcase(head_name(layers, head).lower(), pattern.lower())
    ]
    if not heads:
        with_heads = [layer for layer in layers if layer.present]
        raise HeadgaugeError(
            f"No head matches {pattern}: the layers with heads are {layer_ranges(with_heads)}, and "
            f"a pattern covers the whole name, as {layers[0].name}H* does."
        )
    return heads


def parse_head(layers: Sequence[Layer], name: str) -> Head:
    """Returns the head with this name, in any letter case. A removed head is refused."""
    match = re.fullmatch(r"((?:\w+\.)?l\d+)h(\d+)", name.lower())
    if not match:
        raise HeadgaugeError(f"{name!r} is not a head name; write it like {layers[0].name}H0.")
    position_by_name = {layer.name.lower(): i for i, layer in enumerate(layers)}
    position = position_by_name.get(match[1])
    if position is None:
        raise HeadgaugeError(
            f"There is no head {name}: the layers with attention are {layer_ranges(layers)}, "
            "counted from zero."
        )
    layer = layers[position]
    number = int(match[2])
    if number >= layer.n_heads:
        raise HeadgaugeError(
            f"There is no head {name}: {layer.name} has H0 to H{layer.n_heads - 1}, "
            "counted from zero."
        )
    if number in layer.removed:
        raise HeadgaugeError(f"{name} was removed when this model was pruned.")
    return Head(position, number)


def layer_ranges(layers: Sequence[Layer]) -> str:
    """Names the layers for a message, as in "enc.L0 to enc.L5, dec.L0, dec.L2"."""
    parts = []
    for stack in dict.fromkeys(layer.stack for layer in layers):
        stack_layers = [layer for layer in layers if layer.stack == stack]
        first, last = stack_layers[0], stack_layers[-1]
        has_no_gap = last.index - first.index == len(stack_layers) - 1
        if len(stack_layers) > 1 and has_no_gap:
            parts.append(f"{first.name} to {last.name}")
        else:
            parts.append(short_list([layer.name for layer in stack_layers], 12))
    return ", ".join(parts)
