"""Lists the layouts that fit the shapes of some linear layers. Only a proof can choose among them.

Each has its paths from the attention module and no `blocks`, and the largest heads come first.
`z_width` is the width of all heads' output together, or None if no projection reads it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from headgauge.models.architecture import Architecture, Fusion


def value_layouts(path: str, n_rows: int, z_width: int | None) -> Iterator[Architecture]:
    """Yields each way in which the `n_rows` of the layer at `path` could hold the heads' values."""
    possible_widths = [z_width] if z_width else [n_rows, n_rows // 2, n_rows // 3]
    for d_head in _head_sizes(possible_widths):
        values_only = Architecture(blocks="", v=path, d_head=d_head)
        yield from _arrangements(values_only, n_rows, z_width or n_rows)

        with_queries_and_keys = Architecture(blocks="", qkv=path, d_head=d_head)
        n_query_rows = z_width or n_rows // 3
        yield from _arrangements(with_queries_and_keys, (n_rows - n_query_rows) // 2, n_query_rows)

        with_keys = Architecture(blocks="", k=path, v=path, d_head=d_head)
        yield from _arrangements(with_keys, n_rows // 2, z_width or n_rows // 2)

        if z_width and _fits_latent(n_rows, z_width, d_head):
            yield replace(with_keys, fusion="latent")


def _head_sizes(z_widths: Sequence[int]) -> list[int]:
    """Returns the sizes above one that divide any of the widths, largest first."""
    sizes = {size for width in z_widths for size in range(2, width + 1) if width % size == 0}
    return sorted(sizes, reverse=True)


def _arrangements(layout: Architecture, n_value_rows: int, z_width: int) -> Iterator[Architecture]:
    """Yields `layout` in each order of rows and of heads that can differ at these sizes."""
    assert isinstance(layout.d_head, int)
    if n_value_rows < 1 or z_width % n_value_rows or n_value_rows % layout.d_head:
        return
    has_several_kv_heads = n_value_rows > layout.d_head
    heads_share_values = n_value_rows < z_width
    fusions: list[Fusion] = ["concatenated"]
    if has_several_kv_heads and "k" in layout.paths:
        fusions.append("grouped")
    for fusion in fusions:
        yield replace(layout, fusion=fusion)
        if has_several_kv_heads and heads_share_values:
            yield replace(layout, fusion=fusion, grouping="tiled")


def _fits_latent(n_rows: int, z_width: int, d_head: int) -> bool:
    """Returns whether each of several heads could have a key of any size before its value."""
    n_heads = z_width // d_head
    return n_heads > 1 and n_rows > z_width and n_rows % n_heads == 0


def partial_layouts(path: str, n_rows: int, z_width: int | None) -> Iterator[Architecture]:
    """Yields layouts with Q, K and V at either end of a projection that also feeds an MLP."""
    if not z_width:
        return
    for d_head in _head_sizes([z_width]):
        # Either each head has a key and a value, or all heads share one.
        for n_used in dict.fromkeys((3 * z_width, z_width + 2 * d_head)):
            if n_used < n_rows:
                for qkv_rows in ((0, n_used), (n_rows - n_used, n_rows)):
                    yield Architecture(blocks="", qkv=path, qkv_rows=qkv_rows, d_head=d_head)


def tied_layouts(layouts: Sequence[Architecture], other_paths: Sequence[str]) -> list[Architecture]:
    """Returns layouts whose values are keys too, where only one other layer is left for Q and K."""
    if len(other_paths) != 1:
        return []
    return [
        replace(layout, q=other_paths[0], k=layout.v, fusion="tied")
        for layout in layouts
        if layout.paths.keys() == {"v"}
    ]


def with_query_key(layout: Architecture, other_paths: Sequence[str]) -> Iterator[Architecture]:
    """Yields each way to give the roles that `layout` lacks to the layers at `other_paths`."""
    if "q" in layout.paths:
        return
    if "k" in layout.paths:
        for q in other_paths:
            yield replace(layout, q=q)
        return
    for q, k in itertools.permutations(other_paths, 2):
        yield replace(layout, q=q, k=k)
        yield replace(layout, q=q, k=k, fusion="gated")
