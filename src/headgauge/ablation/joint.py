"""Ablates heads as a group, and compares that with their single costs and with random groups."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from headgauge.ablation.estimate import Estimate, as_damage, estimate
from headgauge.ablation.sweep import check_reached
from headgauge.engine.engine import Engine
from headgauge.engine.variants.replacement import Group
from headgauge.heads import Head, head_names
from headgauge.results.ablation import Joint

N_CONTROLS = 5


class JointTrial:
    """Lists what must be ablated to judge the removal of `heads`, or with `keep_only` all others.

    Each head in `restore` is also put back, one at a time, to see how much it wins back.
    """

    def __init__(
        self,
        engine: Engine,
        heads: Sequence[Head],
        *,
        seed: int,
        keep_only: bool = False,
        restore: Sequence[Head] = (),
    ) -> None:
        check_reached(engine, heads)

        def to_remove(chosen: Sequence[Head]) -> Group:
            return tuple(sorted(set(engine.heads) - set(chosen) if keep_only else chosen))

        self._engine = engine
        self._heads = heads
        self._keep_only = keep_only
        self._group = to_remove(heads)
        self._less_one = {head: tuple(h for h in self._group if h != head) for head in restore}
        self._control_heads = _random_groups(engine.heads, heads, seed)
        self.groups = [self._group, *self._less_one.values(), tuple(engine.heads)]
        self.controls = [to_remove(control) for control in self._control_heads]

    def result(
        self,
        damage: Callable[[Group], Estimate],
        control_damage: Callable[[Group], Estimate],
        singles: Mapping[Head, float],
        baseline: float,
    ) -> Joint:
        """Takes the damages of the `groups`, of the `controls` and of each head alone."""
        layers = self._engine.model.layers
        of_group, of_all = damage(self._group), damage(tuple(self._engine.heads))
        delta = float(of_group.delta)
        return Joint(
            heads=head_names(layers, self._heads),
            keep_only=self._keep_only,
            delta=delta,
            low=float(of_group.low),
            high=float(of_group.high),
            sum_of_singles=float(sum(singles.get(head, np.nan) for head in self._group)),
            controls=tuple(float(control_damage(control).delta) for control in self.controls),
            control_heads=tuple(head_names(layers, control) for control in self._control_heads),
            restored={
                head_names(layers, [head])[0]: delta - float(damage(rest).delta)
                for head, rest in self._less_one.items()
            },
            left=baseline + float(as_damage(self._engine.metrics[0].info, of_group.delta)),
            recovered=1 - delta / float(of_all.delta) if of_all.low > 0 else None,
        )

    def on_all_data(self, singles: Mapping[Head, float]) -> Joint:
        """Makes the ablations on all of the engine's data, scored on its first mask."""
        groups = [*self.groups, *self.controls]
        totals = self._engine.measure(groups, "Groups")[:, 0, 0]

        def damage(group: Group) -> Estimate:
            return estimate(self._engine.metrics[0].info, totals[groups.index(group)])

        return self.result(damage, damage, singles, float(totals[0].baseline))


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
