"""Ablates heads as a group, and compares that with their single costs and with random groups."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from headgauge.ablation.estimate import estimate
from headgauge.ablation.sweep import check_reached
from headgauge.engine.engine import Engine
from headgauge.heads import Head, head_names
from headgauge.results.ablation import Joint

N_CONTROLS = 5


def joint(
    engine: Engine,
    heads: Sequence[Head],
    singles: Mapping[Head, float],
    *,
    seed: int,
    keep_only: bool = False,
    restore: Sequence[Head] = (),
    mask: int = 0,
    ids: Sequence[int] | None = None,
) -> Joint:
    """Measures the damage of removing `heads` together, or with `keep_only` all other heads.

    `singles` holds the damage of each head alone. Each head in `restore` is also put back, one at
    a time, to see how much it wins back.
    """
    check_reached(engine, heads)
    layers = engine.model.layers

    def to_remove(chosen: Sequence[Head]) -> tuple[Head, ...]:
        return tuple(sorted(set(engine.heads) - set(chosen) if keep_only else chosen))

    group = to_remove(heads)
    every_head = tuple(engine.heads)
    controls = _random_groups(engine.heads, heads, seed)
    control_groups = [to_remove(control) for control in controls]
    groups_less_one = [tuple(head for head in group if head != restored) for restored in restore]

    groups = [group, *control_groups, *groups_less_one, every_head]
    totals = engine.measure(groups, "Groups", ids)[:, 0, mask]
    damage = estimate(engine.metrics[0].info, totals)
    group_delta, *other_deltas, every_head_delta = damage.delta.tolist()
    control_deltas = other_deltas[: len(controls)]
    won_back = [group_delta - delta for delta in other_deltas[len(controls) :]]
    heads_clearly_matter = damage.low[-1] > 0
    return Joint(
        heads=head_names(layers, heads),
        keep_only=keep_only,
        delta=group_delta,
        low=float(damage.low[0]),
        high=float(damage.high[0]),
        sum_of_singles=float(sum(singles.get(head, np.nan) for head in group)),
        controls=tuple(control_deltas),
        control_heads=tuple(head_names(layers, control) for control in controls),
        restored=dict(zip(head_names(layers, restore), won_back, strict=True)),
        left=float(totals[0].baseline + totals[0].change),
        recovered=1 - group_delta / every_head_delta if heads_clearly_matter else None,
    )


def _random_groups(
    all_heads: Sequence[Head], group: Sequence[Head], seed: int
) -> list[tuple[Head, ...]]:
    """Draws groups as large as `group`, which differ from it and from each other.

    They share no head with it where enough others exist. A small model may have few, or none.
    """
    size = len(group)
    pool = [head for head in all_heads if head not in group]
    if len(pool) > size:
        n_possible = math.comb(len(pool), size)
    else:
        pool = list(all_heads)
        n_possible = math.comb(len(pool), size) - 1
    random = np.random.default_rng([seed, size])
    controls: list[tuple[Head, ...]] = []
    while len(controls) < min(N_CONTROLS, n_possible):
        drawn = tuple(sorted(pool[i] for i in random.choice(len(pool), size, replace=False)))
        if set(drawn) != set(group) and drawn not in controls:
            controls.append(drawn)
    return controls
