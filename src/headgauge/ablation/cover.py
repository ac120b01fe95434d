"""Measures whether heads cover for one another, by ablating them together and one at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from headgauge.ablation.estimate import Estimate, estimate
from headgauge.ablation.slopes import scored_counts
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.replacement import Group
from headgauge.heads import head_names
from headgauge.results.probes import Cover


def covers(
    engine: Engine, groups: Sequence[Group], mask: str, ids: Sequence[int], noise_floor: float
) -> list[Cover]:
    """Sets each group against its single heads. The same examples `ids` pair the two."""
    singles = [(head,) for group in groups for head in group]
    ablations = list(dict.fromkeys([*groups, *singles]))
    changes = engine.changes(ablations, "Backups", ids)[..., 0, engine.masks.index(mask)]
    changes_of = dict(zip(ablations, changes, strict=True))
    counts = torch.from_numpy(scored_counts(engine, mask, ids))

    def damage(changes_by_example: np.ndarray) -> Estimate:
        by_example = torch.from_numpy(changes_by_example)
        sums = reduce_examples(by_example, torch.zeros_like(by_example), counts)
        return estimate(engine.metrics[0].info, Totals(sums.numpy()))

    def cover(group: Group) -> Cover:
        alone = np.stack([changes_of[(head,)] for head in group])
        together = damage(changes_of[group])
        with np.errstate(invalid="ignore"):  # Without some head, outputs may not be finite.
            excess = damage(changes_of[group] - alone.sum(0))
        single_damages = damage(alone).delta
        return Cover(
            heads=head_names(engine.model.layers, group),
            delta=float(together.delta),
            low=float(together.low),
            high=float(together.high),
            singles=tuple(single_damages.tolist()),
            sum_of_singles=float(single_damages.sum()),
            excess_low=float(excess.low),
            excess_high=float(excess.high),
            noise_floor=noise_floor,
        )

    return [cover(group) for group in groups]
