"""Says before the work about how long it will take, from the time of one forward pass."""

import numpy as np

from headgauge.progress import duration
from headgauge.pruning.calibrating.splits import Calibration
from headgauge.pruning.choosing.searches import MOST_SIZES
from headgauge.pruning.distilling.lessons import positions_in_a_step
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.frontier import N_TRAINED
from headgauge.pruning.workshop import Workshop

# What each stage costs for a position, in forward passes of the intact model.
_SURVEY, _REPAIR, _JUDGING_A_READER, _TRAINING, _EVALUATION = 5.0, 4.0, 1.5, 3.5, 2.0
_COMPARING_DEPTHS = 1.5  # In repairs.
_USUAL_SPEEDUP = 3  # Of the sizes that are trained under a budget for the drop.


def time_ahead(workshop: Workshop, calibration: Calibration) -> str:
    """Returns a sentence on the time that is left. It may be off by a half, either way."""
    engine, goal = workshop.engine, workshop.goal
    lengths = np.array(engine.data.lengths)
    stopwatch = Stopwatch.like(engine.data, None)
    seconds = float(np.median(stopwatch.seconds_of(engine.model)))
    per_position = seconds / (stopwatch.batch * np.median(lengths))

    n_fitted, n_held_out = lengths[workshop.fitting_ids].sum(), lengths[workshop.held_out_ids].sum()
    evaluation = _EVALUATION * sum(calibration.evaluation.lengths)
    once = _SURVEY * n_fitted + evaluation
    repair = (
        _REPAIR * n_fitted + _JUDGING_A_READER * len(workshop.constraints.refitted) * n_held_out
    )
    if workshop.constraints.blocks:
        repair *= 1 + _COMPARING_DEPTHS
    student_time = 1 / (goal.speedup or (_USUAL_SPEEDUP if goal.max_drop else 1))
    training = (goal.distill or 0) * positions_in_a_step(engine) * (1 + _TRAINING * student_time)
    if not goal.max_drop:
        return f"This will take about {duration(per_position * (once + repair + training))}."
    size = repair + evaluation / 2
    usual = once + (MOST_SIZES - 2) * size + N_TRAINED * training
    most = usual + 2 * (size + training)
    return (
        f"Several sizes will be tried. That usually takes about {duration(per_position * usual)}, "
        f"and seldom more than {duration(per_position * most)}."
    )
