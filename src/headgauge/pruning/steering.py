"""Scores sizes on the half of the evaluation data that steers `--max-drop`.

The other half gives the final figures. It is never seen here, so choosing cannot flatter it.
"""

import math
from dataclasses import dataclass, replace

from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.model import Attached
from headgauge.pruning.figures.estimates import Estimates, Interval, estimates, main_drop
from headgauge.pruning.figures.task_figures import ScoredRows, TaskFigures
from headgauge.results.pruning import Steering
from headgauge.spelling import option

# The chance that a size is accepted although its true drop is just beyond the budget.
_RISK = 0.1


def halve(evaluation: Dataset, seed: int) -> tuple[list[int], Dataset]:
    """Returns the examples that steer, and the data that is left to judge."""
    judging, steering = evaluation.split(evaluation.size // 2, seed)
    source = f"the half of {evaluation.source} that steered nothing"
    return steering, replace(evaluation.subset(judging), source=source)


@dataclass(frozen=True, eq=False)
class Helm:
    """Holds the rows that steer, with the intact model's figures on them."""

    steering: Steering
    _figures: TaskFigures
    _passes: Passes
    _intact_rows: ScoredRows
    _intact: Estimates

    @staticmethod
    def of(engine: Engine, evaluation: Dataset, ids: list[int], max_drop: float) -> "Helm":
        """Refuses data that has no figure, or too few rows to tell a drop of `max_drop`."""
        data = replace(evaluation.subset(ids or [0]), source=f"half of {evaluation.source}")
        figures = TaskFigures.of(data)
        passes = Passes(data, engine.checked.batching.split(data, data.plan(engine.budget)))
        rows = figures and figures.rows_of(engine.model, passes)
        intact = estimates(figures, rows, rows) if figures and rows else {}
        if not (figures and rows and intact):
            raise HeadgaugeError(
                f"{option('max_drop')} needs a figure such as accuracy, and the model has none on "
                f"{data.source}; use {option('speedup')} or {option('max_increase')}."
            )
        main = next(iter(intact.values()))
        n_needed = main.n_needed(max_drop, _RISK)
        n_present = main.n_counted if ids else 0
        if n_present < n_needed:
            n_rows = len({object() if key is None else key for key in evaluation.groups})
            n_rows_needed = math.ceil(n_needed * (n_rows / n_present if n_present else 2))
            raise HeadgaugeError(
                f"{evaluation.source} has {n_rows:,} examples, which are too few to tell a drop of "
                f"{max_drop:g}: half of them steer and half judge, which takes at least "
                f"{n_rows_needed:,}. Give more as {option('eval_data')}, allow a larger drop, or "
                f"use {option('speedup')}."
            )
        steering = Steering(
            description=data.info.description,
            examples=tuple(ids),
            figure_name=main.name,
            intact_figure=main.value,
        )
        return Helm(steering, figures, passes, rows, intact)

    def score(self, model: Attached) -> tuple[float, Interval]:
        """Returns a model's main figure and its drop, whose `high` must be within the budget."""
        rows = self._figures.rows_of(model, self._passes)
        figures = estimates(self._figures, rows, self._intact_rows)
        drop = main_drop(self._intact, figures, _RISK)
        if drop is None:
            return math.nan, Interval(math.nan, math.nan, math.nan)
        return figures[self.steering.figure_name].value, drop
