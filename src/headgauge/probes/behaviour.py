"""Measures how alike heads attend on data, and whether those that are alike back each other up."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy.cluster import hierarchy
from torch import Tensor
from torch.nn import functional

from headgauge.ablation.cover import GroupChanges, with_singles
from headgauge.batch import Inputs
from headgauge.data.dataset import Dataset
from headgauge.data.sampling import take_ids
from headgauge.engine.engine import Engine
from headgauge.engine.running.batching import Batching
from headgauge.engine.running.passes import halved_to_fit
from headgauge.engine.running.runner import Runner
from headgauge.engine.scheduling import workers
from headgauge.heads import Head, all_heads, head_names
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations
from headgauge.probes.builtin import Repeats
from headgauge.probes.patterns import layer_patterns
from headgauge.results.ablation import Ablation, by_work, least_real_damage
from headgauge.results.layers import measured, per_layer
from headgauge.results.probes import Backup, Redundancy

Likeness = Float[np.ndarray, "head head"]
_Members = tuple[int, ...]  # The heads of a group, as rows of a `Likeness`.
_Positions = tuple[str, torch.Size]  # A stack, and how many queries and keys its attention has.

_N_WATCHED_EXAMPLES = 8
_N_WATCHED_REPEATS = 4
_N_WATCHED_POSITIONS = 64  # Of each example.
_LEAST_UNEVENNESS = 1e-4  # Below this norm, a head differs from even attention only by rounding.
_N_PAIRS = 3
_N_CLUSTERS = 2
_CLUSTER_LIKENESSES = (0.9, 0.7)  # The least likeness within a tight cluster, and a loose one.
# Groups are ablated on about this many positions, and on at least this many examples.
_N_ABLATED_POSITIONS = 256
_FEWEST_ABLATED_EXAMPLES = 8


def watched_inputs(data: Dataset, repeats: Repeats | None, most_positions: int = 0) -> list[Inputs]:
    """Returns the few examples on which heads are compared, in batches of up to `most_positions`.

    Repeated tokens are added, since they show jobs that ordinary text seldom calls for.
    """
    plan = data.plan(most_positions, take_ids(data.size, _N_WATCHED_EXAMPLES, seed=0))
    inputs = [data.batch(ids).inputs for ids in Batching.SAME_SHAPE.split(data, plan)]
    if repeats:
        rows = repeats.ids[:_N_WATCHED_REPEATS]
        inputs += [{"input_ids": ids} for ids in rows.split(most_positions // rows.shape[1] or 1)]
    return inputs


def likeness(models: Sequence[Attached], inputs: Sequence[Inputs]) -> Likeness:
    """Returns the cosine between the attention of any two heads, listed model after model."""
    n_heads = sum(len(all_heads(model.layers)) for model in models)
    gram = torch.zeros(n_heads, n_heads, dtype=torch.float64)
    for example in inputs:
        for members, attention in _comparable_attention(models, example):
            gram[members[:, None], members] += attention @ attention.T
    norms = gram.diagonal().sqrt()
    norms = norms.where(norms > _LEAST_UNEVENNESS, torch.inf)  # Such a head is like no other.
    return (gram / norms / norms[:, None]).clamp(-1, 1).numpy()


def _comparable_attention(
    models: Sequence[Attached], example: Inputs
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each set of heads that look at the same positions, with their flattened attention."""
    members: dict[_Positions, list[int]] = defaultdict(list)
    attention: dict[_Positions, list[Tensor]] = defaultdict(list)
    first_row = 0
    for model in models:
        heads = all_heads(model.layers)
        with model.evaluating():
            for layer, pattern in layer_patterns(model, example):
                uneven = torch.stack([_uneven_part(one) for one in pattern], dim=1)
                positions = model.sites[layer].architecture.stack, uneven.shape[1:]
                rows = [row for row, head in enumerate(heads, first_row) if head.layer == layer]
                members[positions] += rows
                attention[positions].append(uneven.flatten(1))
        first_row += len(heads)
    for positions in members:
        yield torch.tensor(members[positions]), torch.cat(attention[positions])


def _uneven_part(pattern: Float[Tensor, "head seq source"]) -> Float[Tensor, "head query key"]:
    """Takes from some rows of a layer's attention what would make all heads look alike.

    Most heads rest on the first position when they have nothing to do, and all see the same
    positions. So the first is left out, and even attention to the rest is subtracted.
    """
    rows = pattern[:, take_ids(pattern.shape[1], _N_WATCHED_POSITIONS, seed=0), 1:]
    is_visible = rows.sum(0) > 0
    n_visible = is_visible.sum(1, keepdim=True).clamp_min(1)
    return rows - rows.sum(2, keepdim=True) * is_visible / n_visible


def redundancy(engine: Engine, repeats: Repeats | None, ablation: Ablation) -> Redundancy:
    """Finds the heads that attend alike, and ablates the likeliest groups of them.

    `ablation` is the sweep of the engine's data, which tells the groups that matter most.
    """
    model = engine.model
    damage = measured(by_work(ablation).delta)
    heads = all_heads(model.layers)

    def likeness_in_batches(room: int) -> Likeness:
        return likeness([model], watched_inputs(engine.data, repeats, room))

    cosines, room = halved_to_fit(likeness_in_batches, max(engine.room_for_small_batches, 1))
    inputs = watched_inputs(engine.data, repeats, room)
    candidates = _most_alike_pairs(cosines)
    candidates += _weightiest_clusters(cosines, [abs(damage.get(head, 0)) for head in heads])
    candidates = workers.gather(candidates)[0]  # Another machine may round a tie the other way.
    groups = [tuple(heads[row] for row in members) for members in candidates]

    n_examples = math.ceil(_N_ABLATED_POSITIONS * engine.data.size / sum(engine.data.lengths))
    ids = take_ids(engine.data.size, max(n_examples, _FEWEST_ABLATED_EXAMPLES), seed=0)
    writes = _centred_writes(model, inputs, {head for group in groups for head in group})
    changes = GroupChanges(engine, with_singles(groups), engine.masks[0], ids)
    backups = []
    for members, group in zip(candidates, groups, strict=True):
        cover = changes.cover(group, least_real_damage(ablation))
        pairs = itertools.combinations(group, 2)
        write_cosines = [_cosine(writes.get(a), writes.get(b)) for a, b in pairs]
        attention = float(cosines[np.ix_(members, members)].min())
        output = float(np.mean(write_cosines))
        backups.append(Backup(**vars(cover), attention=attention, output=output))

    to_others = np.where(np.eye(len(heads), dtype=bool), -np.inf, cosines)
    to_nearest = dict(zip(heads, to_others.max(1).clip(-1), strict=True))
    names = head_names(model.layers, heads)
    return Redundancy(
        likeness=per_layer(model.layers, to_nearest),
        nearest={name: names[row] for name, row in zip(names, to_others.argmax(1), strict=True)},
        groups=tuple(sorted(backups, key=lambda backup: backup.sum_of_singles - backup.delta)),
        n_examples=len(ids),
        mode=engine.mode,
    )


def _most_alike_pairs(cosines: Likeness) -> list[_Members]:
    first, second = np.triu_indices(len(cosines), 1)
    of_pairs = cosines[first, second]
    best = np.argsort(-of_pairs, kind="stable")[:_N_PAIRS]
    return [(int(first[pair]), int(second[pair])) for pair in best if of_pairs[pair] > 0]


def _weightiest_clusters(cosines: Likeness, damages: Sequence[float]) -> list[_Members]:
    """Returns clusters of three heads or more: tight before loose, and then by their damage."""
    distances = 1 - cosines[np.triu_indices(len(cosines), 1)]
    tree = hierarchy.linkage(distances, "complete")
    chosen: list[_Members] = []
    for least_likeness in _CLUSTER_LIKENESSES:
        labels = hierarchy.fcluster(tree, 1 - least_likeness, "distance")
        clusters = [tuple(np.flatnonzero(labels == label).tolist()) for label in np.unique(labels)]
        new = [cluster for cluster in clusters if len(cluster) > 2 and cluster not in chosen]
        chosen += sorted(new, key=lambda cluster: -sum(damages[row] for row in cluster))
    return chosen[:_N_CLUSTERS]


def _centred_writes(
    model: Attached, inputs: Sequence[Inputs], heads: Collection[Head]
) -> dict[Head, Tensor]:
    """Returns what each head writes at some positions, less its mean. No gauge changes that."""
    if not heads or "weights" in model.lacks:
        return {}
    units = {head: model.sites[head.layer].heads.index(head.number) for head in heads}
    outputs: dict[Head, list[Tensor]] = defaultdict(list)

    def keep(point: Point, z: Activations) -> None:
        positions = take_ids(z.shape[1], _N_WATCHED_POSITIONS, seed=0)
        for head, unit in units.items():
            if head.layer == point.layer:
                outputs[head].append(z[:, positions, unit].flatten(0, 1).cpu().float())

    writes = {}
    with model.evaluating():
        for example in inputs:
            Runner(model).on_inputs(example).watch({Point(head.layer) for head in heads}, keep)
        for head, by_example in outputs.items():
            w_o = model.weights(head.layer).W_O
            if w_o is not None:
                z = torch.cat(by_example)
                writes[head] = ((z - z.mean(0)) @ w_o[units[head]].cpu().float()).flatten()
    return writes


def _cosine(a: Tensor | None, b: Tensor | None) -> float:
    if a is None or b is None or a.shape != b.shape:
        return math.nan
    return float(functional.cosine_similarity(a, b, dim=0))
