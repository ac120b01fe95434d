"""Held-out calibration data, on which drafts are set against the intact model."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from headgauge.data.dataset import Dataset
from headgauge.engine.collect import position_budget
from headgauge.engine.metrics import Metric, Scorer
from headgauge.engine.outputs import Output
from headgauge.pruning.draft import Draft
from headgauge.pruning.replay import Tapes


class Judge:
    def __init__(self, intact: Draft, data: Dataset, metrics: Sequence[Metric]) -> None:
        self.model, self.over_classes = intact.model, data.spec.task not in ("embed", "regress")
        plan = data.plan(position_budget(self.model))
        self.scorers = [Scorer(data.batch(ids), metrics[:1], self.model.device) for ids in plan]
        self.count = sum(float(scorer.counts[0].sum()) for scorer in self.scorers)
        self.tapes = Tapes(self.model)
        self.intact_loss = self.loss(intact)

    def _outputs(self, draft: Draft, position: int | None) -> Iterator[tuple[Scorer, Tensor]]:
        with draft.running():
            for scorer in self.scorers:
                batch = scorer.batch
                tape = None if position is None else self.tapes.wound(batch.ids, batch, position)
                with tape.playing() if tape else nullcontext():
                    rows = scorer.select(self.model.run(batch.inputs))
                yield scorer, rows

    def loss(self, draft: Draft) -> float:
        sums = [
            scorer.sums(Output(rows))[0, 0].sum() for scorer, rows in self._outputs(draft, None)
        ]
        return float(sum(sums)) / self.count

    def restart(self) -> None:
        self.tapes = Tapes(self.model)

    def distance(self, draft: Draft, position: int) -> float:
        """From the intact output, up to a constant.

        Since `restart`, positions must not go back, and the layers before one must stay the same.
        """
        total = 0.0
        for scorer, rows in self._outputs(draft, position):
            assert scorer.intact is not None
            for now, before in zip(rows.split(128), scorer.intact.rows.split(128), strict=True):
                now, before = now.float(), before.float()
                if self.over_classes:
                    chances = before.softmax(1)  # Zero for a class that the model rules out.
                    gaps = -(chances * now.log_softmax(1)).where(chances > 0, 0)
                else:
                    gaps = (now - before).square()
                total += float(gaps.sum().nan_to_num(torch.inf))
        return total / self.count
