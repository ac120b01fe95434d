"""Held-out calibration data, on which drafts are set against the intact model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.running.passes import Passes
from headgauge.engine.scoring.metrics import Metric, Scorer, scored_task
from headgauge.engine.scoring.outputs import Output
from headgauge.models.attached.model import Point
from headgauge.pruning.draft import Draft
from headgauge.pruning.repairing.replay import Tapes
from headgauge.tasks import Targets


class Judge:
    def __init__(self, intact: Draft, data: Dataset, metrics: Sequence[Metric]) -> None:
        self.model, self.task, self.metrics = intact.model, scored_task(data), metrics[:1]
        self.passes, self.tapes = Passes.over(self.model, data), Tapes(self.model)
        self.intact: dict[tuple[int, ...], Output] = {}  # By batch.
        self.count = next(iter(data.n_scored.values()))
        self.intact_loss = self.loss(intact)

    def _total(
        self, draft: Draft, point: Point | None, score: Callable[[Scorer, Output, Output], Tensor]
    ) -> float:
        def scored(batch: Batch) -> float:
            scorer = Scorer(batch, self.metrics, self.model.device)
            if batch.ids not in self.intact:
                with self.model.evaluating():
                    self.intact[batch.ids] = self._output(scorer)
            with draft.running():
                tape = point and self.tapes.wound(batch.ids, batch, point)
                with tape.playing() if tape else nullcontext():
                    output = self._output(scorer) if draft.gone else self.intact[batch.ids]
                return float(score(scorer, output, self.intact[batch.ids]))

        return sum(self.passes.map(scored)) / self.count

    def _output(self, scorer: Scorer) -> Output:
        whole = self.model.run(scorer.batch.inputs)
        needed = any(metric.needs_whole_output for metric in self.metrics)
        return Output(scorer.select(whole), whole if needed else None)

    def loss(self, draft: Draft) -> float:
        """The metric, with its sign turned where more is better."""
        sign = -1 if self.metrics[0].info.higher_is_better else 1
        return sign * self._total(draft, None, lambda scorer, *both: scorer.sums(*both)[0, 0].sum())

    def restart(self) -> None:
        self.tapes = Tapes(self.model)

    def distance(self, draft: Draft, point: Point) -> float:
        """From the intact output, up to a constant.

        Since `restart`, points must not go back, and all before one must stay the same.
        """

        def gaps(_scorer: Scorer, now: Output, before: Output) -> Tensor:
            pairs = zip(now.rows.split(128), before.rows.split(128), strict=True)
            sums = [self._gaps(a.float(), b.float()).sum().nan_to_num(torch.inf) for a, b in pairs]
            return torch.stack(sums).cpu().double().sum()

        return self._total(draft, point, gaps)

    def _gaps(self, now: Tensor, before: Tensor) -> Tensor:
        if not self.task.labelled_metrics:
            return (now - before).where(now != before, 0).square()
        if self.task.targets is Targets.YES_OR_NO:
            return functional.softplus(now) - now * before.sigmoid()
        # Over classes, or for a span over positions. Zero for what the model rules out.
        chances = before.softmax(1)
        return -(chances * now.log_softmax(1)).where(chances > 0, 0)
