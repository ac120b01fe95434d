"""Cuts neurons out of an MLP's modules."""

from collections.abc import Collection, Sequence

import torch

from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.model import Attached
from headgauge.models.attached.per_head import slots_of
from headgauge.models.hooking.projection import Projection
from headgauge.models.surgery.cut import Surgery, keep_entries, replace_by_empty, restate_sizes


def cut_neurons(mlp: Mlp, keep: Sequence[int], surgery: Surgery) -> None:
    """Leaves the neurons at the places `keep`. `mlp` is stale afterwards."""
    places = torch.tensor(sorted(keep), dtype=torch.long)
    for rows in mlp.writers:
        entries = rows.index[places].flatten().sort().values
        weight, bias = slots_of(rows.projection)
        output_axis = 1 if rows.projection.transposed else 0
        keep_entries(weight, output_axis, entries, surgery)
        if bias:
            keep_entries(bias, 0, entries, surgery)
    weight, _ = slots_of(mlp.reader)
    input_axis = 0 if mlp.reader.transposed else 1
    keep_entries(weight, input_axis, places, surgery)
    if keep:
        for projection in projections_of(mlp):
            restate_sizes(projection, surgery)
        return
    for rows in mlp.writers:
        replace_by_empty(mlp.block, rows.projection, rows.index.shape[1], surgery)
    replace_by_empty(mlp.block, mlp.reader, mlp.reader.n_out, surgery)


def projections_of(mlp: Mlp) -> list[Projection]:
    """Returns the projections that shrink when the MLP loses neurons."""
    return [mlp.reader, *(rows.projection for rows in mlp.writers)]


def mlps_named(model: Attached, names: Collection[str]) -> list[Mlp]:
    # Finding the MLPs takes forward passes, which a cut of heads alone is spared.
    return [mlp for mlp in model.mlps if mlp.name in names] if names else []
