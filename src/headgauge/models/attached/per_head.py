"""Lists the entries of an attention module's parameters that belong to each head.

Cutting or reordering heads must treat all of them alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from headgauge.errors import Unsupported
from headgauge.models.attached.site import Site
from headgauge.models.hooking.composite import Joined
from headgauge.models.hooking.projection import Projection

Slot = tuple[nn.Module, str]  # A parameter, by its module and its name there.


@dataclass(frozen=True, eq=False)
class HeadEntries:
    """Says which entries of one parameter belong to each head.

    Those of head `i` are `index[i]`, along `axis`. With `over_kv_heads`, `i` is a key-value head.
    """

    slot: Slot
    axis: int
    index: Tensor
    over_kv_heads: bool

    @property
    def tensor(self) -> Tensor:
        module, name = self.slot
        return getattr(module, name).detach()

    def entries(self, heads: Sequence[int], kv_heads: Sequence[int]) -> Tensor:
        """Returns the entries of these heads, or of these key-value heads, in the order given."""
        return self.index[list(kv_heads if self.over_kv_heads else heads)].flatten()


def slots_of(projection: Projection) -> tuple[Slot, Slot | None]:
    """Returns where a projection stores its weight, and its bias if it has one."""
    if isinstance(projection, Joined):
        raise Unsupported("Heads that are modules of their own cannot be moved or rescaled.")
    module = projection.module
    has_bias = getattr(module, projection.bias_name, None) is not None
    bias_slot = (module, projection.bias_name) if has_bias else None
    return (module, projection.weight_name), bias_slot


def parts(site: Site) -> Iterator[HeadEntries]:
    """Yields the heads' entries in Q, K, V and O, in attention sinks, and in norms on Q and K."""
    if site.entanglement:
        raise Unsupported(f"The heads of {site.name} cannot be moved, since {site.entanglement}.")
    if site.out is None or "q" not in site.rows:
        raise Unsupported(f"Q, K, V and O are not all known in {site.name}.")

    for role, rows in site.rows.items():
        weight_slot, bias_slot = slots_of(rows.projection)
        output_axis = 1 if rows.projection.transposed else 0
        yield HeadEntries(weight_slot, output_axis, rows.owned, over_kv_heads=role != "q")
        if bias_slot:
            yield HeadEntries(bias_slot, 0, rows.owned, over_kv_heads=role != "q")

    weight_slot, _ = slots_of(site.out)
    input_axis = 0 if site.out.transposed else 1
    columns = torch.arange(site.out.n_in).view(len(site.heads), site.d_head)
    yield HeadEntries(weight_slot, input_axis, columns, over_kv_heads=False)

    if isinstance(getattr(site.attention, "sinks", None), nn.Parameter):
        one_entry_each = torch.arange(len(site.heads))[:, None]
        yield HeadEntries((site.attention, "sinks"), 0, one_entry_each, over_kv_heads=False)
    yield from _norm_gains(site)


def _norm_gains(site: Site) -> Iterator[HeadEntries]:
    """Yields the gains of the norms on Q and K, unless all heads share one gain."""
    for role in ("q", "k"):
        norm = getattr(site.attention, f"{role}_norm", None)
        gain = getattr(norm, "weight", None)
        n_heads, size = site.rows[role].index.shape
        if norm is None or gain is None or n_heads <= 1:
            continue
        if gain.shape == (n_heads * size,):
            index = torch.arange(n_heads * size).view(n_heads, size)
        elif gain.shape == (n_heads, size):
            index = torch.arange(n_heads)[:, None]
        else:
            continue
        yield HeadEntries((norm, "weight"), 0, index, over_kv_heads=role == "k")


def bias_table(site: Site) -> nn.Module | None:
    """Returns T5's table of position biases, with a column for each head. A stack shares it."""
    return getattr(site.attention, "relative_attention_bias", None)


def reordered(site: Site, order: Sequence[int]) -> dict[Slot, Tensor]:
    """Returns the site's parameters with head `order[i]` in place `i`.

    Heads that share a key-value head must stay together.
    """
    wanted_kv_heads = site.kv_head_of[list(order)]
    kv_order = list(dict.fromkeys(wanted_kv_heads.tolist()))
    # The model pairs heads with key-value heads by their places, and that does not change.
    paired_kv_heads = torch.tensor(kv_order)[site.kv_head_of]
    if not paired_kv_heads.equal(wanted_kv_heads):
        raise Unsupported(f"That order would part heads of {site.name} from their keys and values.")
    for projection in site.projections:
        projection.require_plain()

    all_parts = list(parts(site))
    table = bias_table(site)
    if table is not None:
        columns = torch.tensor(site.heads)[:, None]
        all_parts.append(HeadEntries((table, "weight"), 1, columns, over_kv_heads=False))
    parameters: dict[Slot, Tensor] = {}
    for part in all_parts:
        original = part.tensor
        if part.slot not in parameters:  # Q, K and V may be parts of one parameter.
            parameters[part.slot] = original.clone()
        sources = part.entries(order, kv_order).to(original.device)
        places = part.index.flatten().to(original.device)
        moved = original.index_select(part.axis, sources)
        parameters[part.slot].index_copy_(part.axis, places, moved)
    return parameters
