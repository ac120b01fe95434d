"""Finds the predictions that a head helps and hurts most, by its exact damage to each."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headgauge.ablation.sweep import check_reached, summarise
from headgauge.batch import Batch
from headgauge.circuits.passages import Closeup, damages
from headgauge.engine.engine import Engine
from headgauge.engine.scheduling.folding import folded
from headgauge.engine.scoring.totals import N_SUMS, Totals, reduce_examples
from headgauge.heads import Head, head_name
from headgauge.results.ablation import Ablation, with_beyond_mean
from headgauge.results.circuits import Explanation, Passage
from headgauge.results.codec import decode, encode

_WORST_SHARE = 0.01  # Of the predictions. `Explanation.concentration` is the harm that lies there.
_LEAST_WORK = 1e-4  # Of the largest damage by zeroing. A constant head's mean differs by rounding.


class _Prediction(NamedTuple):
    """Names one scored prediction. Predictions sort by their damage."""

    damage: float
    example: int
    place: int  # Among the example's scored predictions.


class _BatchDamage(NamedTuple):
    """Holds what ablating one head does to one batch."""

    predictions: list[_Prediction]
    sums: Tensor  # Those of `reduce_examples`, for each metric.


@dataclass(kw_only=True)
class _DamageTally:
    """Keeps the extremes and the sums of one head's damages, so memory does not grow with them."""

    n_passages: int
    n_worst: int
    sums: Tensor
    most_harmed: list[_Prediction] = field(default_factory=list)  # By ablating the head.
    most_improved: list[_Prediction] = field(default_factory=list)
    worst_harms: list[float] = field(default_factory=list)
    total_harm: float = 0.0

    def add(self, batch: _BatchDamage) -> None:
        harmed = [prediction for prediction in batch.predictions if prediction.damage > 0]
        improved = [prediction for prediction in batch.predictions if prediction.damage < 0]
        self.most_harmed = heapq.nlargest(self.n_passages, self.most_harmed + harmed)
        self.most_improved = heapq.nsmallest(self.n_passages, self.most_improved + improved)
        harms = [prediction.damage for prediction in harmed]
        self.worst_harms = sorted(self.worst_harms + harms)[-self.n_worst :]
        self.total_harm += sum(harms)
        self.sums = self.sums + batch.sums

    @property
    def concentration(self) -> float:
        return sum(self.worst_harms) / self.total_harm if self.total_harm else math.nan


def explain_heads(
    engine: Engine, heads: Sequence[Head], n_passages: int, *, whole: bool
) -> tuple[dict[str, Explanation], Ablation]:
    """Returns each head's explanation by its name, and the heads' mean damages.

    With `whole`, an explanation also holds the head's whole attention pattern on every example.
    """
    tallies = _tallies(engine, heads, n_passages)
    with engine.model.evaluating():
        explanations = {
            head_name(engine.model.layers, head): _explanation(engine, head, tally, whole=whole)
            for head, tally in zip(heads, tallies, strict=True)
        }
    return explanations, _mean_damages(engine, heads, tallies)


def with_work(
    mean_engine: Engine,
    heads: Sequence[Head],
    n_passages: int,
    explanations: dict[str, Explanation],
    zeroed: Ablation,
) -> tuple[dict[str, Explanation], Ablation]:
    """Adds the passages and damages by the heads' means to what `explain_heads` gave by zeroing."""
    tallies = _tallies(mean_engine, heads, n_passages)
    explanations = dict(explanations)
    for head, tally in zip(heads, tallies, strict=True):
        name = head_name(mean_engine.model.layers, head)
        by_zeroing = explanations[name]
        least = _LEAST_WORK * max((passage.delta for passage in by_zeroing.examples), default=0)
        tally.most_harmed = [harmed for harmed in tally.most_harmed if harmed.damage > least]
        tally.most_improved = []
        with mean_engine.model.evaluating():
            passages = _explanation(mean_engine, head, tally, whole=False).examples
        explanations[name] = replace(by_zeroing, beyond_mean=passages)
    return explanations, with_beyond_mean(zeroed, _mean_damages(mean_engine, heads, tallies))


def _tallies(engine: Engine, heads: Sequence[Head], n_passages: int) -> list[_DamageTally]:
    """Ablates each head on all the data."""
    check_reached(engine, heads)
    n_worst = math.ceil(_WORST_SHARE * _n_scored(engine))
    no_sums = torch.zeros(len(engine.metrics), N_SUMS, dtype=torch.float64)
    tallies = [_DamageTally(n_passages=n_passages, n_worst=n_worst, sums=no_sums) for _ in heads]

    def with_batch(tallies: list[_DamageTally], ids: Sequence[int]) -> list[_DamageTally]:
        for by_head in engine.passes.parts(partial(_ablate_each, engine, heads), ids):
            for tally, batch_damage in zip(tallies, by_head, strict=True):
                tally.add(batch_damage)
        return tallies

    with engine.model.evaluating():
        return folded(
            with_batch,
            engine.passes.plan,
            tallies,
            label="Explaining",
            journal=engine.journal,
            key=engine.key(()),
            classes=[_DamageTally, _Prediction],
        )


def _mean_damages(
    engine: Engine, heads: Sequence[Head], tallies: Sequence[_DamageTally]
) -> Ablation:
    return summarise(engine, heads, Totals(torch.stack([one.sums for one in tallies]).numpy()))


def _n_scored(engine: Engine) -> int:
    return engine.data.n_scored[engine.masks[0]]


def _ablate_each(engine: Engine, heads: Sequence[Head], batch: Batch) -> list[_BatchDamage]:
    """Ablates one head at a time, and returns what each does to the batch."""
    run = engine.runner.on(batch)
    ablating = engine.replacement.on(run)
    intact_sums = run.sums()
    rows = run.scorer.where[0].cpu()  # The row of each scored prediction, in ascending order.
    examples = [batch.ids[row] for row in rows.tolist()]
    first_of_row = torch.searchsorted(rows, rows)
    places = (torch.arange(len(rows)) - first_of_row).tolist()
    by_head = []
    for head in heads:
        output = run.output(ablating((head,)))
        predictions = list(map(_Prediction, damages(run, output).tolist(), examples, places))
        sums = reduce_examples(run.score(output), intact_sums, run.scorer.counts)
        by_head.append(_BatchDamage(predictions, sums[:, 0].cpu()))
    return by_head


def _explanation(engine: Engine, head: Head, tally: _DamageTally, *, whole: bool) -> Explanation:
    """Returns one head's explanation from the journal, or else makes it and adds it there."""
    key = f"explanation {head} {engine.key(())}"
    if key in engine.journal.entries:
        return decode(Explanation, engine.journal.entries[key])
    explanation = _from_closeups(engine, head, tally, whole=whole)
    engine.journal.add(key, encode(explanation))
    return explanation


def _from_closeups(engine: Engine, head: Head, tally: _DamageTally, *, whole: bool) -> Explanation:
    """Runs again each example that holds an extreme prediction, to see what the head does there."""
    extremes = tally.most_harmed + tally.most_improved
    examples = range(engine.data.size) if whole else {extreme.example for extreme in extremes}
    passages: dict[_Prediction, Passage] = {}
    patterns = []
    for example in examples:
        closeup = Closeup(engine, head, example)
        for extreme in extremes:
            if extreme.example == example:
                passages[extreme] = closeup.passage(extreme.place, extreme.damage)
        if whole:
            patterns.append(closeup.whole_pattern())
    return Explanation(
        examples=tuple(passages[prediction] for prediction in tally.most_harmed),
        hurts=tuple(passages[prediction] for prediction in tally.most_improved),
        concentration=tally.concentration,
        n_scored=_n_scored(engine),
        prompts=tuple(patterns),
    )
