"""Trains the student with AdamW, and keeps the weights that do best on held-out data."""

import itertools
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.engine.scheduling.journal import digest
from headgauge.engine.scoring.choice import distance_metric
from headgauge.engine.scoring.metrics import SQUARED_CHANGE
from headgauge.engine.scoring.scorer import Metric
from headgauge.progress import progress_bar
from headgauge.pruning.distilling.lessons import Sources, lessons, positions_in_a_step
from headgauge.pruning.distilling.student import Student
from headgauge.pruning.draft import Draft, Training
from headgauge.pruning.repairing.judge import Judge
from headgauge.results.pruning import Distillation

# The peak learning rate, as a share of a tensor's typical entry. A step of Adam changes all entries
# by about that, and a wider model bears less: beyond this width, the rate falls with its square.
_RATE, _WIDTH = 0.0125, 384
# A step with fewer outputs than this is noisier, and the rate falls with the root of their number.
_OUTPUTS_IN_A_STEP = 32
_WARM_UP = 0.05  # Of the steps. After it, the rate falls to zero in a straight line.
_N_CHECKS = 10
_MEMORY_OF_SCALES = 0.98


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

    @property
    def _peak_rate(self) -> float:
        data = self.engine.data
        width = max(site.out.n_out for site in self.engine.model.sites if site.out)
        n_outputs = (
            positions_in_a_step(self.engine) * sum(data.n_scored.values()) / sum(data.lengths)
        )
        return _RATE * min(_WIDTH / width, 1) ** 2 * min(n_outputs / _OUTPUTS_IN_A_STEP, 1) ** 0.5

    def train(self, draft: Draft, student: Student) -> Draft:
        """Returns the draft with the student's best weights, or none if training is no help."""
        journal, key = self.engine.journal, f"training {digest(sorted(draft.gone.items()))}"
        trainer = _Trainer(student, self._peak_rate)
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


class _Trainer:
    """Holds the optimiser, and the recent size of each error, by which the two are balanced."""

    def __init__(self, student: Student, peak_rate: float) -> None:
        self._student = student
        self._parameters = list(student.parameters.values())
        groups = [
            {"params": [parameter], "peak": peak_rate * size}
            for parameter, size in zip(self._parameters, _sizes(self._parameters), strict=True)
        ]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        self._scales: Tensor | None = None

    def learn(self, lesson: Passes, share_of_rate: float) -> None:
        """Takes one step. A lesson whose gradient is not finite teaches nothing."""
        self._optimiser.zero_grad()
        all_errors = []
        for errors, gradients in lesson.map(lambda b: self._student.gradients(b, self._scales)):
            all_errors.append(torch.stack(errors))
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                gradient = gradient.contiguous()
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        if not torch.nn.utils.clip_grad_norm_(self._parameters, 1.0).isfinite():
            return
        latest = torch.stack(all_errors).mean(0)
        self._scales = (
            latest if self._scales is None else latest.lerp(self._scales, _MEMORY_OF_SCALES)
        )
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak"] * share_of_rate
        self._optimiser.step()

    def state(self) -> dict[str, Any]:
        return {
            "weights": self._student.weights_in(self._student.model.dtype),
            "optimiser": self._optimiser.state_dict(),
            "scales": self._scales,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._student.load(state["weights"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._scales = state["scales"]


def _sizes(parameters: list[torch.nn.Parameter]) -> list[float]:
    """Returns each tensor's root mean square, but at least that of the median matrix."""
    sizes = [float(parameter.detach().square().mean().sqrt()) for parameter in parameters]
    of_matrices = [size for size, p in zip(sizes, parameters, strict=True) if p.ndim > 1]
    least = statistics.median_high(of_matrices or sizes)
    return [max(size, least) for size in sizes]
