"""Trains the student, and keeps the weights that do best on held-out data."""

import itertools
import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from headgauge.engine.engine import Engine
from headgauge.engine.scheduling.journal import digest
from headgauge.engine.scoring.choice import distance_metric
from headgauge.engine.scoring.metrics import SQUARED_CHANGE
from headgauge.engine.scoring.scorer import Metric
from headgauge.progress import progress_bar
from headgauge.pruning.distilling.lessons import Sources, lessons
from headgauge.pruning.distilling.student import Student
from headgauge.pruning.distilling.trainer import Trainer
from headgauge.pruning.draft import Draft, Training
from headgauge.pruning.repairing.judge import Judge
from headgauge.results.pruning import Distillation

_WARM_UP = 0.05  # Of the steps. After it, the rate falls to zero in a straight line.
_N_CHECKS = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class _Progress:
    """Says how far a training has come, and holds its best weights so far."""

    first_distance: float
    least_distance: float
    n_steps: int = 0
    best_step: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # Empty until training helps.


@dataclass(frozen=True, kw_only=True, eq=False)
class Course:
    """Holds all that is the same for every student of one run."""

    engine: Engine
    sources: Sources
    judge: Judge
    n_steps: int
    seed: int
    stored_dtype: torch.dtype  # Weights are judged as they will be rounded.

    @property
    def _metric(self) -> Metric:
        """Returns the distance by which weights are judged.

        For a classifier it is not the KL divergence. A repair leaves it unsure of everything, and
        KL prefers that to a trained model that makes fewer mistakes, but is sure of them.
        """
        task = self.engine.data.spec.task
        return SQUARED_CHANGE if task.takes_labels else distance_metric(task)

    def train(self, draft: Draft, student: Student) -> Draft:
        """Returns the draft with the student's best weights, or none if training is no help."""
        journal, key = self.engine.journal, f"training {digest(sorted(draft.gone.items()))}"
        trainer = Trainer(student)
        if saved := journal.load(key, [_Progress]):
            progress, trainers_state = saved
            if trainers_state:
                trainer.restore(trainers_state)
        else:
            distance = self.judge.distance_of(student.model, self._metric)
            progress = _Progress(first_distance=distance, least_distance=distance)

        checks = {math.ceil(self.n_steps * (n + 1) / _N_CHECKS) for n in range(_N_CHECKS)}
        steps = range(progress.n_steps, self.n_steps)
        all_lessons = lessons(self.engine, self.sources, self.n_steps, self.seed)
        with progress_bar("Distilling", len(steps)) as advance:
            remaining = itertools.islice(all_lessons, steps.start, None)
            for step, lesson in zip(steps, remaining, strict=False):
                trainer.learn(lesson, _share_of_peak_rate(step, self.n_steps))
                if step + 1 in checks:
                    progress = self._checked(replace(progress, n_steps=step + 1), student)
                    is_last = step + 1 == self.n_steps
                    journal.store(key, (progress, None if is_last else trainer.state()))
                advance(1)
        summary = Distillation(
            steps=self.n_steps,
            best_step=progress.best_step,
            metric=self._metric.info.name,
            distance_before=progress.first_distance,
            distance_after=progress.least_distance,
        )
        return replace(draft, training=Training(progress.best_weights, summary))

    def _checked(self, progress: _Progress, student: Student) -> _Progress:
        """Takes the student's weights as the best, if they are closer than any before."""
        weights = student.weights_in(self.stored_dtype)
        with student.holding(weights):
            distance = self.judge.distance_of(student.model, self._metric)
        if not distance < progress.least_distance:
            return progress
        return replace(
            progress, least_distance=distance, best_step=progress.n_steps, best_weights=weights
        )


def _share_of_peak_rate(step: int, n_steps: int) -> float:
    return min((step + 1) / (_WARM_UP * n_steps), 1 - step / n_steps)
