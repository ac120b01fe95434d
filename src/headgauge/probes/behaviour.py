"""How alike heads are in what they do on data, and whether those that are back each other up."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy.cluster import hierarchy
from torch import Tensor
from torch.nn import functional

from headgauge.ablation.estimate import Estimate, estimate
from headgauge.batch import Inputs
from headgauge.data.dataset import Dataset, evenly
from headgauge.engine.engine import Engine
from headgauge.engine.running.runner import Runner
from headgauge.engine.scheduling import workers
from headgauge.engine.scoring.scorer import Scorer
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.replacement import Group
from headgauge.heads import Head, all_heads, head_names
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.probes.builtin import Repeats
from headgauge.probes.patterns import layer_patterns
from headgauge.results.layers import per_layer
from headgauge.results.probes import Backup, Redundancy

_N_WATCHED, _N_QUERIES = 8, 64
_ALIKE = 0.9, 0.7
_N_PAIRS, _N_GROUPS = 3, 2
_POSITIONS, _LEAST_EXAMPLES = 512, 8  # On which groups are removed.


def watched_inputs(data: Dataset, repeats: Repeats | None) -> list[Inputs]:
    """A few examples, each alone. Repeats show jobs that ordinary text seldom calls for."""
    own = [data.batch([i]).inputs for i in evenly(data.size, _N_WATCHED)]
    return own + [{"input_ids": row[None]} for row in (repeats.ids[:4] if repeats else ())]


def likeness(
    models: Sequence[Attached], inputs: Sequence[Inputs]
) -> Float[np.ndarray, "head head"]:
    """The cosine of attention patterns, over the heads of one model after another's.

    Most heads rest on the first position when they have nothing to do, and all see the same
    positions. So the first is left out, and even attention to the rest is taken off.
    """
    starts = [
        {head.layer: at for at, head in reversed([*enumerate(all_heads(model.layers), first)])}
        for model, first in zip(models, _firsts(models), strict=False)
    ]
    gram = torch.zeros(2 * (_firsts(models)[-1],), dtype=torch.float64)
    for one in inputs:
        by_stack: dict[tuple[str, torch.Size], list[tuple[Tensor, Tensor]]] = {}
        for model, start in zip(models, starts, strict=True):
            with model.evaluating():
                for layer, pattern in layer_patterns(model, one):
                    rows = pattern[0][:, evenly(pattern.shape[2], _N_QUERIES), 1:]
                    seen = rows.sum(0) > 0
                    even = rows.sum(2, keepdim=True) * seen / seen.sum(1, keepdim=True).clamp_min(1)
                    key = model.sites[layer].architecture.stack, rows.shape[1:]
                    places = start[layer] + torch.arange(len(rows))
                    by_stack.setdefault(key, []).append((places, (rows - even).flatten(1)))
        for parts in by_stack.values():
            places, features = (torch.cat(each) for each in zip(*parts, strict=True))
            gram[places[:, None], places] += features @ features.T
    sizes = gram.diagonal().sqrt()
    sizes = sizes.where(sizes > 1e-4, torch.inf)  # Even attention is like nothing.
    return (gram / sizes / sizes[:, None]).clamp(-1, 1).numpy()


def _firsts(models: Sequence[Attached]) -> list[int]:
    return [0, *itertools.accumulate(len(all_heads(model.layers)) for model in models)]


def redundancy(
    engine: Engine, inputs: Sequence[Inputs], damage: Mapping[Head, float]
) -> Redundancy:
    model, heads = engine.model, all_heads(engine.model.layers)
    alike = likeness([model], inputs)
    others, names = alike - 3 * np.eye(len(heads)), head_names(model.layers, heads)
    places = _likeliest(alike, [abs(damage.get(head, 0)) for head in heads])
    places = workers.gather(places)[0]  # Another machine may round a tie the other way.
    groups = [tuple(heads[at] for at in own) for own in places]
    enough = math.ceil(_POSITIONS * engine.data.size / sum(engine.data.lengths))
    ids = evenly(engine.data.size, max(enough, _LEAST_EXAMPLES))
    writes, backups = _writes(model, inputs, {head for group in groups for head in group}), []
    for own, group, (joint, excess) in zip(
        places, groups, _removed(engine, groups, ids), strict=True
    ):
        cosines = [
            _cosine(writes.get(a), writes.get(b)) for a, b in itertools.combinations(group, 2)
        ]
        backups.append(
            Backup(
                heads=head_names(model.layers, group),
                attention=float(alike[np.ix_(own, own)].min()),
                output=float(np.mean(cosines)),
                delta=float(joint.delta),
                low=float(joint.low),
                high=float(joint.high),
                sum_of_singles=float(joint.delta - excess.delta),
                excess_low=float(excess.low),
                excess_high=float(excess.high),
            )
        )
    return Redundancy(
        likeness=per_layer(model.layers, dict(zip(heads, others.max(1).clip(-1), strict=True))),
        nearest={name: names[at] for name, at in zip(names, others.argmax(1), strict=True)},
        groups=tuple(sorted(backups, key=lambda one: one.sum_of_singles - one.delta)),
        n_examples=len(ids),
    )


def _likeliest(alike: np.ndarray, sizes: Sequence[float]) -> list[tuple[int, ...]]:
    """The most alike pairs, and of the tightest larger groups those that matter most."""
    first, second = np.triu_indices(len(alike), 1)
    between = alike[first, second]
    best = (at for at in np.argsort(-between, kind="stable")[:_N_PAIRS] if between[at] > 0)
    pairs: list[tuple[int, ...]] = [(int(first[at]), int(second[at])) for at in best]
    tree, groups = hierarchy.linkage(1 - between, "complete"), list[tuple[int, ...]]()
    for least in _ALIKE:
        labels = hierarchy.fcluster(tree, 1 - least, "distance")
        clusters = [tuple(np.flatnonzero(labels == label).tolist()) for label in np.unique(labels)]
        several = [own for own in clusters if len(own) > 2 and own not in groups]
        groups += sorted(several, key=lambda own: -sum(sizes[at] for at in own))
    return pairs + groups[:_N_GROUPS]


def _removed(
    engine: Engine, groups: Sequence[Group], ids: Sequence[int]
) -> list[tuple[Estimate, Estimate]]:
    """Each group's damage, and by how much that exceeds the sum of its heads' damages."""
    singles = [(head,) for head in sorted({head for group in groups for head in group})]
    changes = torch.from_numpy(engine.changes([*groups, *singles], "Backups", ids)[..., 0, 0])
    scorers = (Scorer(engine.data.batch([i]), engine.metrics, torch.device("cpu")) for i in ids)
    counts = torch.cat([scorer.counts[0] for scorer in scorers])

    def damage(sums: Tensor) -> Estimate:
        totals = Totals(reduce_examples(sums, 0 * sums, counts).numpy())
        return estimate(engine.metrics[0].info, totals)

    apart = [changes[[len(groups) + singles.index((h,)) for h in group]].sum(0) for group in groups]
    return [
        (damage(joint), damage(joint - own)) for joint, own in zip(changes, apart, strict=False)
    ]


def _writes(model: Attached, inputs: Sequence[Inputs], heads: set[Head]) -> dict[Head, Tensor]:
    """What each head writes at some positions, less its mean. No gauge changes that."""
    seen: dict[Head, list[Tensor]] = {head: [] for head in heads}

    def keep(point: Point, z: Tensor) -> None:
        layer = point.layer
        for head in (head for head in heads if head.layer == layer):
            unit = model.sites[layer].heads.index(head.number)
            seen[head].append(z[0, evenly(z.shape[1], _N_QUERIES), unit].cpu().float())

    writes = {}
    with model.evaluating():
        for one in inputs if heads and "weights" not in model.lacks else ():
            Runner(model).on_inputs(one).watch({Point(head.layer) for head in heads}, keep)
        for head, parts in seen.items():
            if parts and (w_o := model.weights(head.layer).W_O) is not None:
                z, unit = torch.cat(parts), model.sites[head.layer].heads.index(head.number)
                writes[head] = ((z - z.mean(0)) @ w_o[unit].cpu().float()).flatten()
    return writes


def _cosine(a: Tensor | None, b: Tensor | None) -> float:
    if a is None or b is None or a.shape != b.shape:
        return math.nan
    return float(functional.cosine_similarity(a, b, dim=0))
