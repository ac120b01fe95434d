"""Measures whether heads cover for one another, by ablating them together and one at a time."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from headgauge.ablation.estimate import Estimate, estimate
from headgauge.ablation.slopes import scored_counts
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.replacement import Group
from headgauge.heads import head_names
from headgauge.results.probes import Cover


def with_singles(groups: Sequence[Group]) -> list[Group]:
    """Returns `groups`, and each of their heads alone."""
    return [*groups, *((head,) for group in groups for head in group)]


class GroupChanges:
    """Ablates groups of heads on the same few examples `ids`, so that any two can be compared."""

    def __init__(
        self, engine: Engine, groups: Iterable[Group], mask: str, ids: Sequence[int]
    ) -> None:
        distinct = list(dict.fromkeys(tuple(sorted(group)) for group in groups))
        changes = engine.changes(distinct, "Groups", ids, sampled=True)
        self._engine = engine
        self._by_group = dict(zip(distinct, changes[..., 0, engine.masks.index(mask)], strict=True))
        self._counts = torch.from_numpy(scored_counts(engine, mask, ids))

    def damage(self, group: Group) -> Estimate:
        return self._damage(self._changes(group))

    def cover(self, group: Group, noise_floor: float) -> Cover:
        """Sets `group` against its single heads, which must have been ablated too."""
        alone = np.stack([self._changes((head,)) for head in group])
        together = self.damage(group)
        with np.errstate(invalid="ignore"):  # Without some head, outputs may not be finite.
            excess = self._damage(self._changes(group) - alone.sum(0))
        single_damages = self._damage(alone).delta
        return Cover(
            heads=head_names(self._engine.model.layers, group),
            delta=float(together.delta),
            low=float(together.low),
            high=float(together.high),
            singles=tuple(single_damages.tolist()),
            sum_of_singles=float(single_damages.sum()),
            excess_low=float(excess.low),
            excess_high=float(excess.high),
            noise_floor=noise_floor,
        )

    def _changes(self, group: Group) -> np.ndarray:
        return self._by_group[tuple(sorted(group))]

    def _damage(self, changes_by_example: np.ndarray) -> Estimate:
        by_example = torch.from_numpy(changes_by_example)
        sums = reduce_examples(by_example, torch.zeros_like(by_example), self._counts)
        return estimate(self._engine.metrics[0].info, Totals(sums.numpy()))
