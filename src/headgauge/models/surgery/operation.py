"""Cuts heads, neurons and blocks out of an attached model, for a moment or for good."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from headgauge.models.attached.alignment import renumber_alignment_heads, renumber_alignment_layers
from headgauge.models.attached.capabilities import Origin
from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.surgery import pruned
from headgauge.models.surgery.blocks import cut_blocks
from headgauge.models.surgery.cut import Surgery, cut, serve_caches, sites_losing_heads
from headgauge.models.surgery.narrowing import cut_by_trial
from headgauge.models.surgery.neurons import cut_neurons, mlps_named, projections_of
from headgauge.models.surgery.record import (
    Record,
    attention_with_lost_heads,
    cuts_of,
    heads_record,
    resized_earlier,
)
from headgauge.models.surgery.skipping import skip_attention
from headgauge.models.surgery.stock import restating


@dataclass(frozen=True, kw_only=True)
class KeptUnits:
    """Holds what stays in each layer and MLP that loses something, under its name.

    Heads go by their original numbers, and neurons by their places among those that are present.
    The layers and MLPs of a block that goes whole are not listed.
    """

    heads: Mapping[str, Sequence[int]] = field(default_factory=dict)
    neurons: Mapping[str, Sequence[int]] = field(default_factory=dict)
    blocks_gone: Collection[str] = ()


def cut_out(model: Attached, kept_units: KeptUnits, surgery: Surgery) -> None:
    """Cuts out all but the kept units. Until `surgery` is undone, the model may only be run."""
    mlps = mlps_named(model, kept_units.neurons)  # They are found on the intact model.
    if model.origin is Origin.TABLE:
        cut(model.sites, kept_units.heads, surgery)
    else:
        cut_by_trial(model, kept_units.heads, surgery)
    for mlp in mlps:
        cut_neurons(mlp, kept_units.neurons[mlp.name], surgery)
    cut_blocks(model, kept_units.blocks_gone, surgery)
    losing = sites_losing_heads(model.sites, kept_units.heads)
    skip_attention(model, [site for site in losing if not kept_units.heads[site.name]], surgery)


def operate(model: Attached, kept_units: KeptUnits, *, stock: bool) -> None:
    """Cuts out all but the kept units for good, leaves a record of that, and attaches anew.

    With `stock` there is no record, since the model's ordinary config then states its shape.
    """
    for site in model.sites:
        kept_heads = kept_units.heads.get(site.name, site.heads)
        renumber_alignment_heads(model, site, sorted(map(site.heads.index, kept_heads)))
    if stock:
        with restating(model, kept_units.heads, kept_units.neurons, kept_units.blocks_gone):
            cut_out(model, kept_units, Surgery())
    else:
        cut_and_mark(model, kept_units)
    renumber_alignment_layers(model)
    model.refresh()


def cut_and_mark(model: Attached, kept_units: KeptUnits, grown: Sequence[nn.Module] = ()) -> None:
    """Cuts the model and marks it as pruned. The record also names the layers that have `grown`."""
    gone = {block.module for block in model.blocks if block.name in kept_units.blocks_gone}
    sites = [site for site in model.sites if site.block not in gone]
    record = heads_record(sites, kept_units.heads, in_table=model.origin is Origin.TABLE)
    module: Any = model.module
    resized = [*grown, *resized_earlier(module), *attention_with_lost_heads(sites, record)]
    for mlp in mlps_named(model, kept_units.neurons):
        resized += [projection.module for projection in projections_of(mlp)]
    if is_sentence_transformer(module):
        resized += resized_earlier(module.transformers_model)

    cut_out(model, kept_units, Surgery())
    if is_transformers(module):
        serve_caches(sites, {name: layer["heads"] for name, layer in record["kept_heads"].items()})
    if is_sentence_transformer(module):  # It is saved by the model inside it.
        _mark_inner_model(module, record, resized)
    record |= {"cuts": cuts_of(module, resized)}
    pruned.mark(module, record)


def _mark_inner_model(outer: Any, record: Record, resized: Sequence[nn.Module]) -> None:
    """Marks the transformers model in a `SentenceTransformer`, with paths that start from it."""
    inner = outer.transformers_model
    prefix = next(f"{path}." for path, module in outer.named_modules() if module is inner)

    def from_inner(blocks: str | Sequence[str]) -> str | list[str]:
        if isinstance(blocks, str):
            return blocks.removeprefix(prefix)
        return [path.removeprefix(prefix) for path in blocks]

    stacks = record["head_layout"] or ()
    layout = [stack | {"blocks": from_inner(stack["blocks"])} for stack in stacks]
    pruned.mark(inner, record | {"head_layout": layout or None, "cuts": cuts_of(inner, resized)})
