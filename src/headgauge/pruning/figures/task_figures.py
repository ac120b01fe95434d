"""Computes a task's usual figures, such as accuracy or Spearman's correlation.

A few numbers are kept of each scored row of an output, and the figures follow from all of those.
Without labels, the figure is the agreement with the intact model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.data.sampling import take, take_ids
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.metrics import METRICS
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.engine.scoring.scorer import Scorer
from headgauge.models.attached.model import Attached
from headgauge.pruning.figures import scores
from headgauge.tasks import Targets

_MOST_NEIGHBOURS = 4096  # Examples among which the nearest is sought.
Figures = dict[str, float]


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Holds what is kept of each example, or of each of its scored positions, on the CPU."""

    ids: Int[Tensor, " row"]  # Of their examples.
    targets: Tensor  # Zeros, where there are none.
    values: Float[Tensor, "row value"]

    @staticmethod
    def joined(parts: Sequence["ScoredRows"]) -> "ScoredRows":
        """Returns the rows of some batches, in the order of their examples."""
        whole = ScoredRows(*map(torch.cat, zip(*map(_fields, parts), strict=True)))
        return whole[whole.ids.argsort(stable=True)]

    def __getitem__(self, rows: Tensor) -> "ScoredRows":
        return ScoredRows(*(tensor[rows] for tensor in _fields(self)))


def _fields(rows: ScoredRows) -> tuple[Tensor, Tensor, Tensor]:
    return rows.ids, rows.targets, rows.values


def _as_they_are(rows: ScoredRows, intact: ScoredRows, data: Dataset) -> ScoredRows:
    return rows


@dataclass(frozen=True, eq=False)
class TaskFigures:
    """Knows what to keep of an output on `data`, and how figures follow from that."""

    data: Dataset
    keep: Callable[[Output, Scorer], Tensor]
    compute: Callable[[ScoredRows, Dataset], Figures]  # It must work on any set of whole groups.
    # It turns all rows of a model into those for `compute`, given the intact model's.
    relate: Callable[[ScoredRows, ScoredRows, Dataset], ScoredRows] = _as_they_are
    wanted: Sequence[int] | None = None  # The examples that count, if not all.

    @staticmethod
    def of(data: Dataset) -> "TaskFigures | None":
        """Returns None where the task has no figure."""
        targets = data.spec.task.targets
        if targets is Targets.NONE:
            paired = [i for pair in _scored_pairs(data) for i in pair]
            wanted = sorted({*paired, *take_ids(data.size, _MOST_NEIGHBOURS, seed=0)})
            return TaskFigures(data, _whole, _embeddings, _cosines_and_neighbours, wanted)
        first = data.get(0)
        if targets is Targets.UNKNOWN or (
            targets is Targets.SPAN and "input_ids" not in first.inputs
        ):
            return None
        if first.targets is not None:
            return TaskFigures(data, *_WITH_LABELS[targets])
        return TaskFigures(data, *_WITHOUT_LABELS[targets], _with_intact_as_targets)

    def rows(self, scorer: Scorer, output: Output) -> ScoredRows:
        """Returns the rows of one batch that its first mask scores."""
        owners = scorer.where[0].cpu()
        ids = torch.tensor(scorer.batch.ids)[owners]
        is_counted = scorer.in_mask[0].cpu()
        if self.wanted is not None:
            is_counted = is_counted & torch.isin(ids, torch.tensor(self.wanted))
        targets = torch.zeros_like(ids) if scorer.batch.targets is None else scorer.targets.cpu()
        return ScoredRows(ids, targets, self.keep(output, scorer).cpu())[is_counted]

    def rows_of(self, model: Attached, passes: Passes) -> ScoredRows:
        """Returns all rows of a model, from plain forward passes."""
        runner = Runner(model)

        def of_batch(batch: Batch) -> ScoredRows:
            run = runner.on(batch)
            return self.rows(run.scorer, run.intact)

        with model.evaluating():
            return ScoredRows.joined(list(passes.map(of_batch)))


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


def _best_span(output: Output, scorer: Scorer) -> Tensor:
    """Keeps the start and the end of the best span that does not end before it starts."""
    logits = output.dense(ALL_ROWS).cpu()
    opening, starts = logits[..., 0].cummax(1)
    best, ends = (opening + logits[..., 1]).max(1, keepdim=True)
    return torch.cat([starts.gather(1, ends), ends], 1).float().where(best.isfinite(), torch.nan)


def _span_scores(output: Output, scorer: Scorer) -> Tensor:
    """Keeps whether the best span has the answer's tokens, and their F1."""
    spans = _best_span(output, scorer)
    texts = scorer.batch.inputs["input_ids"][scorer.batch.scored].tolist()
    matches = []
    for row, (first, last) in enumerate(scorer.targets.tolist()):
        start, end = spans[row].nan_to_num().long().tolist()
        predicted = texts[row][start : end + 1]
        true = texts[row][first : last + 1]
        matches.append((predicted == true, scores.token_f1(predicted, true)))
    return torch.tensor(matches).reshape(-1, 2).where(spans.isfinite(), torch.nan)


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


def _cosines_and_neighbours(rows: ScoredRows, intact: ScoredRows, data: Dataset) -> ScoredRows:
    """Gives each row its pair's cosine and score, and whether its nearest neighbour has stayed.

    What does not apply to a row is NaN. Copies of an input would always find each other, so each
    input counts once.
    """
    values = torch.full((len(rows.ids), 2), torch.nan, dtype=torch.float64)
    similarities = torch.full_like(values[:, 0], torch.nan)
    if pairs := _scored_pairs(data):
        first, second = torch.searchsorted(rows.ids, torch.tensor(pairs)).T
        cosines = functional.cosine_similarity(rows.values[first], rows.values[second])
        values[first, 0] = cosines.double()
        similarities[first] = similarities.new_tensor([data.similarities[i] for i, _ in pairs])
    identities = [data.identities[i] for i in rows.ids.tolist()]
    distinct = (places[0] for places in scores.grouped(identities))
    once = list(take(distinct, _MOST_NEIGHBOURS, seed=0))
    if len(once) > 2:
        before, after = (scores.nearest_neighbours(side.values[once]) for side in (intact, rows))
        values[once, 1] = (before == after).double()
    return ScoredRows(rows.ids, similarities, values)


def _embeddings(rows: ScoredRows, data: Dataset) -> Figures:
    pairs = rows[rows.targets.isfinite()]
    return {
        "spearman": scores.spearman(pairs.values[:, 0].numpy(), pairs.targets.numpy()),
        "neighbours_kept": float(rows.values[:, 1].nanmean()),
    }


def _with_intact_as_targets(rows: ScoredRows, intact: ScoredRows, data: Dataset) -> ScoredRows:
    return ScoredRows(rows.ids, intact.values, rows.values)


def _agreement(rows: ScoredRows, data: Dataset) -> Figures:
    return {"agreement": _share((rows.values == rows.targets).all(1))}


def _rank_agreement(rows: ScoredRows, data: Dataset) -> Figures:
    return {"rank_agreement": _numbers(rows, data)["spearman"]}


def _agreement_of_logits(rows: ScoredRows, data: Dataset) -> Figures:
    """One logit is mostly used to rank, and several to say yes or no to each label."""
    same_answers = {"agreement": _share(((rows.values > 0) == (rows.targets > 0)).all(1))}
    return _rank_agreement(rows, data) | same_answers if rows.values.shape[1] == 1 else same_answers


# What is kept of an output, and what computes the figures, for each kind of target.
_WITH_LABELS = {
    Targets.TOKENS: (_tokens, _language),
    Targets.CLASS: (_class_and_lead, _classes),
    Targets.TAGS: (_best, _tags),
    Targets.SPAN: (_span_scores, _spans),
    Targets.NUMBERS: (_whole, _numbers),
    Targets.YES_OR_NO: (_whole, _yes_or_no),
}
_WITHOUT_LABELS = {
    Targets.TOKENS: (_best, _agreement),
    Targets.CLASS: (_best, _agreement),
    Targets.TAGS: (_best, _agreement),
    Targets.SPAN: (_best_span, _agreement),
    Targets.NUMBERS: (_whole, _rank_agreement),
    Targets.YES_OR_NO: (_whole, _agreement_of_logits),
}
