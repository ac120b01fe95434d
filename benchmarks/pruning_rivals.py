"""Prunes in other ways than headgauge does.

Most rivals give a score to each unit at each point. The units with the lowest scores then go, with
no repair.
"""

from unittest import mock

import torch
from torch.nn import functional

import headgauge as hg
from headgauge.errors import Unsupported
from headgauge.pruning import constraints
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.choosing.costs import FixedCosts
from headgauge.pruning.choosing.orders import removal_order
from headgauge.pruning.draft import Draft
from headgauge.pruning.units import joined, units_at


def blocks_alone(name, data, **options):
    """Returns what `prune` makes of a model whose single heads and neurons may not be cut."""
    refuse = mock.Mock(side_effect=Unsupported("This rival drops only whole blocks."))
    with mock.patch.multiple(constraints, _offer_of_heads=refuse, _offer_of_neurons=refuse):
        return hg.attach(hg.prune(name, data, **options)[0])


def random_scores(model, points):
    return {point: torch.rand(units_at(model, point).count) for point in points}


def torch_pruning_scores(model, points, data):
    """Returns Torch-Pruning's Taylor importances, or without labels its magnitude importances.

    Its dependency graph cannot follow every attention. So it is told which weights go together,
    on plain linear layers that hold the weights and their gradients.
    """
    import torch_pruning as tp

    has_labels = data.get(0).targets is not None
    if has_labels:
        _accumulate_gradients(model, data)
    importance = tp.importance.TaylorImportance if has_labels else tp.importance.MagnitudeImportance

    def add_to(group, projection, prune, indices, root_indices):
        node = tp.dependency.Node(_as_plain_linear(projection), None)
        group.add_dep(tp.dependency.Dependency(prune, prune, node, node), indices)
        group[-1].root_idxs = root_indices

    scores = {}
    for point in points:
        units = units_at(model, point)
        coordinates = list(range(units.reader.n_in))
        group = tp.dependency.Group()
        for rows in _rows_that_write(model, point):
            indices = rows.index.flatten().tolist()
            add_to(group, rows.projection, tp.prune_linear_out_channels, indices, coordinates)
        add_to(group, units.reader, tp.prune_linear_in_channels, coordinates, coordinates)
        scores[point] = importance()(group).view(units.count, -1).mean(1)
    model.module.zero_grad()
    return scores


def _accumulate_gradients(model, data):
    for ids in data.plan(512):
        batch = data.batch(ids)
        is_scored = batch.masks["main"]
        logits = model.run(batch.inputs)[is_scored]
        functional.cross_entropy(logits, batch.targets[is_scored], reduction="sum").backward()


def _rows_that_write(model, point):
    """Returns the rows of Q, K and V for heads, or of the up and gate projections for neurons."""
    if point.kind == "mlp":
        return model.mlps[point.layer].writers
    return model.sites[point.layer].rows.values()


def _as_plain_linear(projection):
    """Returns an `nn.Linear` with the projection's weight and gradient, laid out as (out, in)."""
    weight = projection.module.weight
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter((weight.T if projection.transposed else weight).detach())
    if weight.grad is not None:
        layer.weight.grad = weight.grad.T if projection.transposed else weight.grad
    return layer


def without_lowest(model, scores, share):
    """Returns a draft without this share of the heads, and of the neurons, over all layers.

    The units go by the same rules as headgauge's, so that the draft can be cut and is as fast.
    """
    steps = []
    for kind in dict.fromkeys(point.kind for point in scores):
        all_units = [units_at(model, point) for point in scores if point.kind == kind]
        count = round(share * sum(units.count for units in all_units))
        orders = {
            units.point: removal_order(units, FixedCosts(scores[units.point].tolist()))
            for units in all_units
        }
        offer = Offer(units=all_units, n_wanted=count, is_cut=True)
        steps += offer.cheapest_steps(orders, count)
    return Draft(model, joined(*steps))
