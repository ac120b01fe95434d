"""Finds out how much must go for a wanted speed-up.

Time is not proportional to parameters, so units are really cut out for a moment and the model is
timed, in turns with the intact one. Times are given as shares of the intact model's.
"""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from headgauge.errors import HeadgaugeError
from headgauge.models.attached.model import Attached
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.shipping.surgery import cutting
from headgauge.pruning.units import Removal, joined, n_units
from headgauge.spelling import option

_N_TRIALS = 5


def unit_savings(
    model: Attached, stopwatch: Stopwatch, most: Mapping[str, Removal], speedup: float
) -> dict[str, float]:
    """Returns the share of the time that one unit of each kind takes.

    `most` holds all that may go of each kind. A speed-up that even all of it misses is refused.
    """
    least_time, *times = _times_without(model, stopwatch, [joined(*most.values()), *most.values()])
    if least_time * speedup > 1:
        raise HeadgaugeError(
            f"{option('speedup', speedup)} cannot be reached: with all that can go removed, "
            f"{stopwatch} runs {1 / least_time:.2f} times as fast. The rest of "
            "the time is outside the heads and neurons, so ask for less than that."
        )
    # Noise in the timing must not make a kind seem to save nothing.
    return {
        kind: max(1 - time, 0.01) / n_units(removal)
        for (kind, removal), time in zip(most.items(), times, strict=True)
    }


def n_steps_for_speedup(
    model: Attached,
    stopwatch: Stopwatch,
    steps: Sequence[Removal],
    savings: Mapping[str, float],
    speedup: float,
) -> int:
    """Returns how many of the first `steps` make the model `speedup` times as fast.

    `savings` predict the time that any number of steps saves. Each trial times the number that is
    predicted to suffice, and so learns by what factor the prediction is off near the goal.
    """
    wanted_saving = 1 - 1 / speedup
    step_savings = [sum(savings[p.kind] * len(u) for p, u in step.items()) for step in steps]
    predicted = np.cumsum(step_savings)

    def n_steps_needed(correction: float) -> int:
        return min(int(np.searchsorted(correction * predicted, wanted_saving)) + 1, len(steps))

    corrections: list[float] = []  # From each trial, the measured saving over the predicted one.
    n_steps = n_steps_needed(1.0)
    for _ in range(_N_TRIALS):
        (time,) = _times_without(model, stopwatch, [joined(*steps[:n_steps])])
        corrections.append(max(1 - time, 1e-3) / predicted[n_steps - 1])
        # The first trials may be far from the goal, and any one timing may be disturbed.
        recent = corrections[-3:] if len(corrections) >= 3 else corrections[-1:]
        n_steps = n_steps_needed(statistics.median(recent))
    return n_steps


def _times_without(
    model: Attached, stopwatch: Stopwatch, removals: Sequence[Removal]
) -> list[float]:
    """Returns the time of the model with each removal cut out, as a share of the intact time."""
    seconds = stopwatch.seconds([partial(cutting, Draft(model, gone)) for gone in ({}, *removals)])
    return np.median(seconds[:, 1:] / seconds[:, :1], axis=0).tolist()
