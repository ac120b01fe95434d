"""Scores drafts on held-out calibration data, which no fit has seen."""

from collections.abc import Callable, Sequence

from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.running.held_runs import HeldRuns
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.choice import distance_metric
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.engine.scoring.scorer import Metric
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.pruning.draft import Draft

_SumsAndCounts = tuple[Float[Tensor, "metric mask example"], Float[Tensor, "mask example"]]


class Judge:
    """Gives a draft's loss, and its distance from the intact model, on the examples `ids`."""

    def __init__(self, engine: Engine, ids: Sequence[int]) -> None:
        self._engine = engine
        self._passes = engine.passes_over(ids)
        self._runs = HeldRuns(engine.runner, [distance_metric(engine.data.spec.task)])
        self._intact: dict[tuple[int, ...], Output] = {}  # For each batch.
        self.intact_loss = self.loss(Draft(engine.model))

    def loss(self, draft: Draft) -> float:
        """Returns the engine's first metric, with its sign turned where more is better."""

        def score(batch: Batch) -> _SumsAndCounts:
            run = self._engine.runner.on(batch)
            return run.sums(draft.variant), run.scorer.counts

        mean = self._mean(score)
        return -mean if self._engine.metrics[0].info.higher_is_better else mean

    def distance(self, draft: Draft, point: Point | None = None) -> float:
        """Returns how far the draft's output is from the intact model's.

        It is quick for drafts that differ from the last one only at `point` or later.
        """

        def score(batch: Batch) -> _SumsAndCounts:
            with self._runs.on(batch) as run:
                intact = self._intact_output(batch)
                output = run.output(draft.variant, resume_at=point)
                return run.scorer.sums(output, intact), run.scorer.counts

        return self._mean(score)

    def distance_of(self, other: Attached, metric: Metric) -> float:
        """Returns how far another model's output is from the intact model's, by `metric`."""
        runner = Runner(other, [metric])

        def score(batch: Batch) -> _SumsAndCounts:
            run = runner.on(batch)
            return run.scorer.sums(run.intact, self._intact_output(batch)), run.scorer.counts

        with other.evaluating():
            return self._mean(score)

    def _intact_output(self, batch: Batch) -> Output:
        if batch.ids not in self._intact:  # Logits, so that they are made only once.
            self._intact[batch.ids] = Output(self._engine.runner.on(batch).intact.dense(ALL_ROWS))
        return self._intact[batch.ids]

    def _mean(self, score: Callable[[Batch], _SumsAndCounts]) -> float:
        total = count = 0.0
        with self._engine.model.evaluating():
            for sums, counts in self._passes.map(score):
                total += float(sums[0, 0].sum())
                count += float(counts[0].sum())
        return total / max(count, 1)
