"""Measures how much time each thing that may go takes, as a share of the intact model's.

Time is not proportional to parameters, so more and more is really cut out for a moment, and each
stage is timed in turns with the intact model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headgauge.pruning.blocks import WholeBlock, most_blocks
from headgauge.pruning.choosing.baselines import arbitrary_steps
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.figures.speedometer import Speedometer
from headgauge.pruning.units import Removal, joined, n_units

# Noise in the timing must not make a stage seem to save nothing.
_LEAST_SAVED_BY_UNITS, _LEAST_SAVED_BY_BLOCKS = 0.01, 0.001


@dataclass(frozen=True, kw_only=True, eq=False)
class Savings:
    """Holds shares of the intact model's time. The first two go by the kind of point."""

    of_unit: Mapping[str, float]
    of_layer: Mapping[str, float]  # What is saved besides, when the last unit of a layer goes.
    of_block: float  # What a block takes once all that may go of its units is gone.
    everything: Removal


def measure_savings(
    speedometer: Speedometer, offers: Mapping[str, Offer], blocks: Sequence[WholeBlock]
) -> Savings:
    """Narrows the layers of each kind, then empties them, and last takes out the blocks.

    The small savings are thus differences of short times, which are less noisy than long ones.
    """
    narrowing: dict[str, Removal] = {}
    emptying: dict[str, Removal] = {}
    for kind, offer in offers.items():
        narrowing[kind] = emptying[kind] = {}
        for units, steps in zip(offer.units, arbitrary_steps(offer), strict=True):
            if len(steps) > 1 and n_units(joined(*steps)) == units.count:
                emptying[kind] = joined(emptying[kind], steps.pop())
            narrowing[kind] = joined(narrowing[kind], *steps)
    taken_blocks = most_blocks(blocks)
    stages = [*narrowing.values(), *emptying.values(), joined(*(b.removal for b in taken_blocks))]
    removals = [joined(*stages[: n + 1]) for n in range(len(stages))]
    saved = iter((-np.diff([1, *speedometer.times_in_torch(removals)])).tolist())

    of_unit = {
        kind: max(next(saved), _LEAST_SAVED_BY_UNITS) / max(n_units(removal), 1)
        for kind, removal in narrowing.items()
    }
    of_layer = {
        kind: max(next(saved) - of_unit[kind] * n_units(removal), 0) / max(len(removal), 1)
        for kind, removal in emptying.items()
    }
    return Savings(
        of_unit=of_unit,
        of_layer=of_layer,
        of_block=max(next(saved), _LEAST_SAVED_BY_BLOCKS) / max(len(taken_blocks), 1),
        everything=removals[-1],
    )
