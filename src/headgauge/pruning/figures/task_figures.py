"""Computes a task's usual figures, such as accuracy or Spearman's correlation.

A few numbers are kept of each scored row of an output, and the figures follow from all of those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from headgauge.data.dataset import Dataset
from headgauge.data.sampling import take_ids
from headgauge.engine.scoring.metrics import METRICS
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.engine.scoring.scorer import Scorer
from headgauge.pruning.figures import scores
from headgauge.tasks import Targets

_MOST_NEIGHBOURS = 4096  # Examples among which the nearest is sought.
Figures = dict[str, float]


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Holds what is kept of each example, or of each of its scored positions, on the CPU."""

    ids: Int[Tensor, " row"]  # Of their examples.
    targets: Tensor  # Embeddings have none, and get zeros.
    values: Float[Tensor, "row value"]
    intact: Float[Tensor, "row value"]


@dataclass(frozen=True, eq=False)
class TaskFigures:
    """Knows what to keep of an output on `data`, and how figures follow from that."""

    data: Dataset
    keep: Callable[[Output, Scorer], Tensor]
    figures: Callable[[ScoredRows, Dataset], Figures]
    wanted: Sequence[int] | None = None  # The examples that count, if not all.

    @staticmethod
    def of(data: Dataset) -> "TaskFigures | None":
        """Returns None where the task has no figure, or the data lacks the labels for it."""
        task = data.spec.task
        if task.targets is Targets.NONE:
            if paired := [i for pair in _scored_pairs(data) for i in pair]:
                return TaskFigures(data, _whole, _similarity, paired)
            compared = take_ids(data.size, _MOST_NEIGHBOURS, seed=0)
            return TaskFigures(data, _whole, _neighbours, compared)
        first = data.get(0)
        if first.targets is None or task.targets not in _KEEP_AND_COMPUTE:
            return None
        if task.targets is Targets.SPAN and "input_ids" not in first.inputs:
            return None
        return TaskFigures(data, *_KEEP_AND_COMPUTE[task.targets])

    def rows(self, scorer: Scorer, intact: Output, output: Output) -> ScoredRows:
        """Returns the rows of one batch that its first mask scores."""
        owners = scorer.where[0].cpu()
        ids = torch.tensor(scorer.batch.ids)[owners]
        is_counted = scorer.in_mask[0].cpu()
        if self.wanted is not None:
            is_counted = is_counted & torch.isin(ids, torch.tensor(self.wanted))
        targets = torch.zeros_like(ids) if scorer.batch.targets is None else scorer.targets.cpu()
        old, new = (self.keep(side, scorer).cpu()[is_counted] for side in (intact, output))
        return ScoredRows(ids[is_counted], targets[is_counted], new, old)

    def before_and_after(self, parts: Sequence[ScoredRows]) -> tuple[Figures, Figures]:
        """Returns each model's figures, without those that are undefined or rest on a NaN."""
        order = torch.cat([part.ids for part in parts]).argsort(stable=True)
        ids, targets, new, old = (
            torch.cat([getattr(part, name) for part in parts])[order]
            for name in ("ids", "targets", "values", "intact")
        )

        def defined(values: Tensor) -> Figures:
            if not len(values) or values.isnan().any():
                return {}
            figures = self.figures(ScoredRows(ids, targets, values, old), self.data)
            return {name: value for name, value in figures.items() if math.isfinite(value)}

        return defined(old), defined(new)


def _share(holds: Tensor) -> float:
    return float(holds.double().mean())


def _whole(output: Output, scorer: Scorer) -> Tensor:
    return output.dense(ALL_ROWS)


def _best(output: Output, scorer: Scorer) -> Tensor:
    """Keeps the likeliest class, as a column."""
    best = [output.dense(rows).max(1) for rows in scorer.slices()]
    classes = [part.indices.float().where(part.values.isfinite(), torch.nan) for part in best]
    return torch.cat(classes)[:, None]


def _tokens(output: Output, scorer: Scorer) -> Tensor:
    """Keeps whether the likeliest token is right, the loss, and any lead over a distractor."""
    names = ["accuracy", "loss"]
    if scorer.batch.distractors is not None:
        names.append("logit_diff")
    return torch.stack([METRICS[name].values(output, output, scorer).cpu() for name in names], 1)


def _language(rows: ScoredRows, data: Dataset) -> Figures:
    right = rows.values[:, 0] == 1
    figures = {
        "perplexity": float(rows.values[:, 1].double().mean().exp()),
        "accuracy": _share(right),
    }
    if rows.values.shape[1] > 2:  # Only the token that tells the two apart is scored.
        return {"answer_preferred": _share(rows.values[:, 2] > 0)} | figures
    if data.answers:
        missed = len(rows.ids[~right].unique()) / len(rows.ids.unique())
        return {"exact_match": 1 - missed} | figures
    return figures


def _class_and_lead(output: Output, scorer: Scorer) -> Tensor:
    """Keeps the likeliest class and, where there are two, how far the second leads."""
    lead = [output.dense(ALL_ROWS).diff()] if output.rows.shape[1] == 2 else []
    return torch.cat([_best(output, scorer), *lead], dim=1)


def _classes(rows: ScoredRows, data: Dataset) -> Figures:
    figures = {"accuracy": _share(rows.values[:, 0] == rows.targets)}
    if rows.values.shape[1] > 1:
        figures["auc"] = scores.auc(rows.values[:, 1].numpy(), rows.targets.numpy() == 1)
    return figures


def _tags(rows: ScoredRows, data: Dataset) -> Figures:
    figures = _classes(rows, data)
    names = data.spec.class_names or ()
    if not scores.are_entity_tags(names):
        return figures
    sizes = rows.ids.unique_consecutive(return_counts=True)[1].tolist()
    predicted, true = (
        [[names[tag] for tag in sentence.tolist()] for sentence in tags.long().split(sizes)]
        for tags in (rows.values[:, 0], rows.targets)
    )
    return {"entity_f1": scores.entity_f1(predicted, true)} | figures


def _span_scores(output: Output, scorer: Scorer) -> Tensor:
    """Keeps whether the best valid span has the answer's tokens, and their F1."""
    logits = output.dense(ALL_ROWS).cpu()
    opening, starts = logits[..., 0].cummax(1)
    best, ends = (opening + logits[..., 1]).max(1)
    texts = scorer.batch.inputs["input_ids"][scorer.batch.scored].tolist()
    matches = []
    for row, (first, last) in enumerate(scorer.targets.tolist()):
        end = int(ends[row])
        predicted = texts[row][int(starts[row, end]) : end + 1]
        true = texts[row][first : last + 1]
        matches.append((predicted == true, scores.token_f1(predicted, true)))
    return torch.tensor(matches).reshape(-1, 2).where(best.isfinite()[:, None], torch.nan)


def _spans(rows: ScoredRows, data: Dataset) -> Figures:
    return {"exact_match": _share(rows.values[:, 0]), "token_f1": _share(rows.values[:, 1])}


def _numbers(rows: ScoredRows, data: Dataset) -> Figures:
    columns = zip(rows.values.numpy().T, rows.targets.numpy().T, strict=True)
    return {"spearman": scores.mean([scores.spearman(*column) for column in columns])}


def _yes_or_no(rows: ScoredRows, data: Dataset) -> Figures:
    if not ((rows.targets == 0) | (rows.targets == 1)).all():  # Graded, as similarities are.
        return _numbers(rows, data)
    logits = rows.values.numpy()
    yes = rows.targets.numpy() == 1
    figures = {}
    if logits.shape[1] == 1:
        queries = [data.groups[i] for i in rows.ids.tolist()]
        figures["mrr"] = scores.mean_reciprocal_rank(logits[:, 0], yes[:, 0], queries)
    figures["auc"] = scores.mean(
        [scores.auc(*label) for label in zip(logits.T, yes.T, strict=True)]
    )
    return figures | {"accuracy": float(((logits > 0) == yes).mean())}


def _scored_pairs(data: Dataset) -> list[list[int]]:
    pairs = (ids for ids in scores.grouped(data.groups) if len(ids) == 2)
    scored = [ids for ids in pairs if data.similarities[ids[0]] is not None]
    differ = len({data.similarities[first] for first, _ in scored}) > 1
    return scored if differ and len(scored) > 2 else []


def _similarity(rows: ScoredRows, data: Dataset) -> Figures:
    pairs = _scored_pairs(data)
    first, second = torch.searchsorted(rows.ids, torch.tensor(pairs)).T
    cosines = functional.cosine_similarity(rows.values[first], rows.values[second])
    labels = torch.tensor([data.similarities[i] for i, _ in pairs], dtype=torch.float64)
    return {"spearman": scores.spearman(cosines.numpy(), labels.numpy())}


def _neighbours(rows: ScoredRows, data: Dataset) -> Figures:
    """Copies of an input would always find each other, so each input counts once."""
    identities = [data.identities[i] for i in rows.ids.tolist()]
    once = [places[0] for places in scores.grouped(identities)]
    return {"neighbours_kept": scores.neighbours_kept(rows.intact[once], rows.values[once])}


_KEEP_AND_COMPUTE = {
    Targets.TOKENS: (_tokens, _language),
    Targets.CLASS: (_class_and_lead, _classes),
    Targets.TAGS: (_best, _tags),
    Targets.SPAN: (_span_scores, _spans),
    Targets.NUMBERS: (_whole, _numbers),
    Targets.YES_OR_NO: (_whole, _yes_or_no),
}
