"""Turns an `Architecture` into the sites of a model, by its paths and sizes alone.

Nothing here runs the model, so a site is only a claim until `prove` has passed it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.architecture import Architecture
from headgauge.models.attached.points import numbered_blocks
from headgauge.models.attached.site import Rows, Site, kv_heads_read
from headgauge.models.hooking.composite import projection_at
from headgauge.models.hooking.patching import submodule
from headgauge.models.hooking.projection import Projection

# What pruning leaves on a model: for each site's name, its `heads` and its `kv_head_of`.
KeptHeads = Mapping[str, Mapping[str, Sequence[int]]]


class LayoutError(HeadgaugeError):
    """Says that a declared or candidate layout does not fit the model."""


def kept_heads(model: nn.Module) -> Any:
    """Returns the record that pruning leaves on a model or on its config, or None."""
    on_model = getattr(model, "kept_heads", None)
    return getattr(getattr(model, "config", None), "kept_heads", on_model)


def locate(
    model: nn.Module, architecture: Architecture, pruning_record: KeptHeads | None = None
) -> list[Site]:
    """Returns a site for each block that has the attention module which `architecture` names."""
    sites = []
    for index, block in _numbered_blocks(model, architecture.blocks):
        if submodule(block, architecture.attention) is None:
            continue
        site = site_in(block, index, architecture)
        if isinstance(architecture.blocks, str):
            site.block_list = model.get_submodule(architecture.blocks)
            site.listed_blocks = tuple(site.block_list.children())
        if pruning_record and site.name in pruning_record:  # Heads keep their original numbers.
            site.heads = tuple(pruning_record[site.name]["heads"])
            site.kv_head_of_original = tuple(pruning_record[site.name]["kv_head_of"])
        sites.append(site)
    if not sites:
        raise LayoutError(
            f"No block in {architecture.blocks!r} has a module {architecture.attention!r}."
        )
    return sites


def site_in(block: nn.Module, index: int, architecture: Architecture) -> Site:
    """Returns the site of one block, with its heads numbered from zero."""
    attention = _required_module(block, architecture.attention)
    projections = {role: _projection(attention, path) for role, path in architecture.paths.items()}
    out = _projection(attention, architecture.out) if architecture.out else None
    if architecture.fusion == "tied":  # Its keys are the rows of its values.
        del projections["k"]

    n_rows, fused_roles = _fused_with_values(projections, architecture)
    z_width = out.n_in if out else n_rows // len(fused_roles)
    d_head = _head_size(attention, architecture, z_width)
    n_heads = _divide(z_width, d_head)
    rows = _rows_by_role(projections, architecture, n_heads, d_head)
    n_kv_heads = len(rows["v"].index) if "v" in rows else n_heads

    tap_module = out.module if out else None
    if architecture.tap:
        tap_module = _required_module(attention, architecture.tap)
    return Site(
        architecture=architecture,
        index=index,
        block=block,
        attention=attention,
        rows=rows,
        out=out,
        d_head=d_head,
        heads=tuple(range(n_heads)),
        kv_head_of_original=kv_heads_read(n_heads, n_kv_heads, architecture.grouping),
        tap_module=tap_module,
    )


def _numbered_blocks(model: nn.Module, paths: str | Sequence[str]) -> list[tuple[int, nn.Module]]:
    if isinstance(paths, str):
        return numbered_blocks(_required_module(model, paths))
    blocks = [_required_module(model, path) for path in paths]
    # Paths that end in numbers keep those numbers, so that a hybrid's layers are named by block.
    endings = [re.search(r"\.(\d+)$", path) for path in paths]
    numbers = [int(ending[1]) for ending in endings if ending]
    if len(set(numbers)) == len(paths):
        return list(zip(numbers, blocks, strict=True))
    return list(enumerate(blocks))


def _required_module(root: nn.Module, path: str) -> nn.Module:
    module = submodule(root, path)
    if module is None:
        children = short_list(name for name, _ in root.named_children()) or "nothing"
        raise LayoutError(f"{type(root).__name__} has no module {path!r} (it holds {children}).")
    return module


def _projection(attention: nn.Module, path: str) -> Projection:
    if path == "in_proj_weight" and isinstance(attention, nn.MultiheadAttention):
        projection = Projection.of(attention)
        if projection is None:
            raise LayoutError("nn.MultiheadAttention with its own kdim or vdim is not supported.")
        return projection
    projection = projection_at(attention, path)
    if projection is None:
        _required_module(attention, path.partition(".*")[0])  # A missing module has its own error.
        raise LayoutError(f"{path!r} in {type(attention).__name__} is not a linear layer.")
    return projection


def _fused_with_values(
    projections: dict[str, Projection], architecture: Architecture
) -> tuple[int, list[str]]:
    """Returns how many rows the heads use in the projection of the values, and the roles in them.

    In a site that makes no values, the projection of the queries stands in.
    """
    projection = projections.get("v") or projections["q"]
    start, stop = architecture.qkv_rows or (0, projection.n_out)
    if not 0 <= start <= stop <= projection.n_out:
        raise LayoutError(
            f"qkv_rows={architecture.qkv_rows} lie outside the {projection.n_out} rows of qkv."
        )
    return stop - start, _roles_in(projection, projections)


def _roles_in(projection: Projection, projections: dict[str, Projection]) -> list[str]:
    return [role for role in projections if projections[role] == projection]


def _head_size(attention: nn.Module, architecture: Architecture, z_width: int) -> int:
    """Returns `d_head`, from a size or a count that is given as a number or as an attribute."""
    declared = architecture.d_head if architecture.n_heads is None else architecture.n_heads
    number: object = declared
    if isinstance(declared, str):
        owner, _, name = declared.rpartition(".")
        number = getattr(submodule(attention, owner), name, None)
    if not isinstance(number, int) or number < 1:
        raise LayoutError(
            f"{declared!r} is no head size or count of {type(attention).__name__}; give a number "
            "above zero, or the name of an attribute that holds one."
        )
    return number if architecture.n_heads is None else _divide(z_width, number)


def _rows_by_role(
    projections: dict[str, Projection], architecture: Architecture, n_heads: int, d_head: int
) -> dict[str, Rows]:
    if n_heads == 0:  # Pruning has taken them all.
        no_rows = torch.empty(0, d_head, dtype=torch.long)
        return {role: Rows(linear, no_rows, no_rows) for role, linear in projections.items()}
    if architecture.fusion == "latent":
        return _latent_rows(projections, n_heads, d_head)
    if architecture.fusion == "reused":
        return _split_rows(projections["q"], {"q": n_heads}, 1, architecture)

    n_kv_heads = _count_kv_heads(projections, architecture, n_heads, d_head)
    heads_of_role = {"q": n_heads, "k": n_kv_heads, "v": n_kv_heads}
    n_groups = n_kv_heads if architecture.fusion == "grouped" else 1
    rows: dict[str, Rows] = {}
    for projection in dict.fromkeys(projections.values()):
        head_counts = {role: heads_of_role[role] for role in _roles_in(projection, projections)}
        rows |= _split_rows(projection, head_counts, n_groups, architecture)
    return rows


def _count_kv_heads(
    projections: dict[str, Projection], architecture: Architecture, n_heads: int, d_head: int
) -> int:
    """Returns how many key-value heads fit into the rows that the queries leave."""
    n_rows, fused_roles = _fused_with_values(projections, architecture)
    n_query_rows = n_heads * d_head if "q" in fused_roles else 0
    rows_per_kv_head = 2 * d_head if "k" in fused_roles else d_head
    n_kv_heads = _divide(n_rows - n_query_rows, rows_per_kv_head)
    if n_kv_heads < 1:
        raise LayoutError(f"{n_rows} rows are too few for the values of {n_heads} heads.")
    if n_heads % n_kv_heads:
        raise LayoutError(f"{n_heads} heads cannot share {n_kv_heads} key-value heads evenly.")
    return n_kv_heads


def _split_rows(
    projection: Projection, head_counts: dict[str, int], n_groups: int, architecture: Architecture
) -> dict[str, Rows]:
    """Shares a projection's rows among its roles. Each group of rows holds role after role."""
    start, stop = architecture.qkv_rows or (0, projection.n_out)
    rows_per_head = _divide(stop - start, sum(head_counts.values()))
    by_group = torch.arange(start, stop).view(n_groups, -1, rows_per_head)
    by_role = by_group.split([count // n_groups for count in head_counts.values()], dim=1)
    rows = {}
    for role, role_rows in zip(head_counts, by_role, strict=True):
        owned = role_rows.reshape(-1, rows_per_head)
        is_followed_by_gate = architecture.fusion == "gated" and role == "q"
        index = owned[:, : rows_per_head // 2] if is_followed_by_gate else owned
        rows[role] = Rows(projection, index, owned)
    return rows


def _latent_rows(projections: dict[str, Projection], n_heads: int, d_head: int) -> dict[str, Rows]:
    """Returns rows where a head's key is followed by its value, and its query by rotary rows."""

    def by_head(projection: Projection) -> Tensor:
        return torch.arange(projection.n_out).view(n_heads, _divide(projection.n_out, n_heads))

    keys, values = by_head(projections["v"]).tensor_split([-d_head], dim=1)
    rows = {"v": Rows(projections["v"], values, values)}
    if "q" in projections:
        queries = by_head(projections["q"])
        rows["q"] = Rows(projections["q"], queries[:, : keys.shape[1]], queries)
        rows["k"] = Rows(projections["v"], keys, keys)
    return rows


def _divide(total: int, part: int) -> int:
    if total % part:
        raise LayoutError(f"The sizes do not fit: {total} is not a multiple of {part}.")
    return total // part
