"""Where a head matters most, and where it hurts, by the exact damage to each prediction."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headgauge.ablation.sweep import check_reached, summarise
from headgauge.batch import Batch
from headgauge.circuits.passages import Closeup, damages
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import N_SUMS, Totals, reduce_examples
from headgauge.heads import Head, head_name
from headgauge.progress import progress_bar
from headgauge.results.ablation import Ablation
from headgauge.results.circuits import Explanation, Passage

_WORST_SHARE = 0.01
Found = tuple[float, int, int]  # A damage, its example, and its place among that one's predictions.


@dataclass
class _Tally:
    """What is kept of one head's damages as they stream by."""

    n_kept: int
    n_worst: int
    highest: list[Found] = field(default_factory=list)
    lowest: list[Found] = field(default_factory=list)
    worst: list[float] = field(default_factory=list)
    harm: float = 0.0

    def add(self, found: Sequence[Found]) -> None:
        harmed = [one for one in found if one[0] > 0]
        self.highest = heapq.nlargest(self.n_kept, [*self.highest, *harmed])
        self.lowest = heapq.nsmallest(self.n_kept, [*self.lowest, *(f for f in found if f[0] < 0)])
        self.worst = sorted([*self.worst, *(one[0] for one in harmed)])[-self.n_worst :]
        self.harm += sum(one[0] for one in harmed)


def explain_heads(
    engine: Engine, heads: Sequence[Head], n_kept: int, *, whole: bool
) -> tuple[dict[str, Explanation], Ablation]:
    """With the heads' mean damage. With `whole`, every example's pattern is kept too."""
    check_reached(engine, heads)
    n_scored = engine.data.n_scored[engine.masks[0]]
    tallies = [_Tally(n_kept, math.ceil(_WORST_SHARE * n_scored)) for _ in heads]
    totals = np.zeros((len(heads), len(engine.metrics), N_SUMS))

    def scan(batch: Batch) -> list[tuple[list[Found], Tensor]]:
        run = engine.runner.on(batch)
        scorer, ablating, intact, each = (
            run.scorer,
            engine.replacement.on(run),
            run.sums(),
            [],
        )
        rows = scorer.where[0].cpu()
        places = (torch.arange(len(rows)) - torch.searchsorted(rows, rows)).tolist()
        examples = [batch.ids[row] for row in rows.tolist()]
        for head in heads:
            output = run.output(ablating((head,)))
            found = zip(damages(run, output).tolist(), examples, places, strict=True)
            sums = reduce_examples(scorer.sums(output, run.intact), intact, scorer.counts)
            each.append(([*found], sums[:, 0].cpu()))
        advance(len(batch))
        return each

    with engine.model.evaluating():
        with progress_bar("Explaining", engine.data.size) as advance:
            for each in engine.passes.map(scan):
                for tally, total, (found, sums) in zip(tallies, totals, each, strict=True):
                    tally.add(found)
                    total += sums.numpy()
        explanations = {
            head_name(engine.model.layers, head): _explanation(engine, head, tally, n_scored, whole)
            for head, tally in zip(heads, tallies, strict=True)
        }
    return explanations, summarise(engine, heads, Totals(totals))


def _explanation(
    engine: Engine, head: Head, tally: _Tally, n_scored: int, whole: bool
) -> Explanation:
    kept, prompts = [*tally.highest, *tally.lowest], []
    passages: dict[Found, Passage] = {}
    for example in range(engine.data.size) if whole else {example for _, example, _ in kept}:
        own = [one for one in kept if one[1] == example]
        closeup = Closeup(engine, head, example, [place for *_, place in own])
        passages |= {one: closeup.passage(one[2], one[0]) for one in own}
        prompts += [closeup.whole()] * whole
    return Explanation(
        examples=tuple(passages[one] for one in tally.highest),
        hurts=tuple(passages[one] for one in tally.lowest),
        concentration=sum(tally.worst) / tally.harm if tally.harm else math.nan,
        n_scored=n_scored,
        prompts=tuple(prompts),
    )
