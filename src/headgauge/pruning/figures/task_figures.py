"""A task's own figures, from the few numbers that are kept of each scored row of an output."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from headgauge.data.dataset import Dataset, evenly
from headgauge.engine.scoring.metrics import METRICS, Scorer, scored_task
from headgauge.engine.scoring.outputs import Output
from headgauge.pruning.figures import scores
from headgauge.tasks import Targets

_MOST_NEIGHBOURS = 4096  # Examples among which the nearest is sought.
Figures = dict[str, float]


@dataclass(frozen=True, eq=False)
class Rows:
    """Scored rows, on the CPU: one for each example, or for each of its scored positions."""

    ids: Int[Tensor, " row"]  # Of their examples.
    targets: Tensor  # For embeddings, a hash of the input.
    values: Float[Tensor, "row value"]
    intact: Float[Tensor, "row value"]


@dataclass(frozen=True, eq=False)
class Reading:
    """What to keep of an output on `data`, and how figures follow from that."""

    data: Dataset
    keep: Callable[[Output, Scorer], Tensor]
    figures: Callable[[Rows, Dataset], Figures]
    wanted: Sequence[int] | None = None  # The examples that count, if not all.

    @staticmethod
    def of(data: Dataset) -> "Reading | None":
        """None where the task has no figure, or the data lacks the labels for it."""
        task = scored_task(data)
        if task.targets is Targets.NONE:
            if paired := [i for pair in _scored_pairs(data) for i in pair]:
                return Reading(data, _whole, _similarity, paired)
            return Reading(data, _whole, _neighbours, evenly(data.size, _MOST_NEIGHBOURS))
        first = data.get(0)
        if first.targets is None or task.targets is Targets.UNKNOWN:
            return None
        if task.targets is Targets.SPAN and "input_ids" not in first.inputs:
            return None
        return Reading(data, *_READINGS.get(task.name, (_tokens, _language)))

    def rows(self, scorer: Scorer, intact: Output, output: Output) -> Rows:
        """Those of one batch that its first mask scores."""
        owners = scorer.where[0].cpu()
        ids, counts = torch.tensor(scorer.batch.ids)[owners], scorer.weights[0].cpu()
        if self.wanted is not None:
            counts = counts & torch.isin(ids, torch.tensor(self.wanted))
        targets = scorer.targets.cpu()
        if self.data.spec.task.targets is Targets.NONE:
            targets = torch.tensor([_input_hash(scorer, i) for i in owners.tolist()])
        old, new = (self.keep(side, scorer).cpu()[counts] for side in (intact, output))
        return Rows(ids[counts], targets[counts], new, old)

    def before_and_after(self, parts: Sequence[Rows]) -> tuple[Figures, Figures]:
        """A figure that is not defined is left out, as are all of a model that gave NaN."""
        order = torch.cat([part.ids for part in parts]).argsort(stable=True)
        ids, targets, new, old = (
            torch.cat([getattr(part, name) for part in parts])[order]
            for name in ("ids", "targets", "values", "intact")
        )

        def defined(values: Tensor) -> Figures:
            if not len(values) or values.isnan().any():
                return {}
            found = self.figures(Rows(ids, targets, values, old), self.data)
            return {name: value for name, value in found.items() if math.isfinite(value)}

        return defined(old), defined(new)


def _input_hash(scorer: Scorer, row: int) -> int:
    tensors = scorer.batch.row(row).inputs.values()
    content = b"".join(tensor.double().numpy().tobytes() for tensor in tensors)
    return int.from_bytes(hashlib.sha256(content).digest()[:7])


def _share(holds: Tensor) -> float:
    return float(holds.double().mean())


def _whole(output: Output, scorer: Scorer) -> Tensor:
    return output.dense(slice(None))


def _best(output: Output, scorer: Scorer) -> Tensor:
    """The likeliest class, as a column."""
    best = [output.dense(rows).max(1) for rows in scorer.slices()]
    return torch.cat([b.indices.float().where(b.values.isfinite(), torch.nan) for b in best])[
        :, None
    ]


def _tokens(output: Output, scorer: Scorer) -> Tensor:
    """The likeliest token, the loss, and where there is a distractor the lead over it."""
    names = ["loss", *["logit_diff"] * (scorer.batch.distractors is not None)]
    columns = [METRICS[name].values(output, output, scorer)[:, None] for name in names]
    return torch.cat([_best(output, scorer), *columns], dim=1)


def _language(rows: Rows, data: Dataset) -> Figures:
    right = rows.values[:, 0] == rows.targets
    found = {
        "perplexity": float(rows.values[:, 1].double().mean().exp()),
        "accuracy": _share(right),
    }
    if rows.values.shape[1] > 2:  # Only the token that tells the two apart is scored.
        return {"answer_preferred": _share(rows.values[:, 2] > 0)} | found
    if data.answers:
        missed = len(rows.ids[~right].unique()) / len(rows.ids.unique())
        return {"exact_match": 1 - missed} | found
    return found


def _class_and_lead(output: Output, scorer: Scorer) -> Tensor:
    """With two classes, also how far the second leads."""
    lead = [output.dense(slice(None)).diff()] if output.rows.shape[1] == 2 else []
    return torch.cat([_best(output, scorer), *lead], dim=1)


def _classes(rows: Rows, data: Dataset) -> Figures:
    found = {"accuracy": _share(rows.values[:, 0] == rows.targets)}
    if rows.values.shape[1] > 1:
        found["auc"] = scores.auc(rows.values[:, 1].numpy(), rows.targets.numpy() == 1)
    return found


def _tags(rows: Rows, data: Dataset) -> Figures:
    found, names = _classes(rows, data), data.spec.class_names or ()
    if not scores.are_entity_tags(names):
        return found
    sizes = rows.ids.unique_consecutive(return_counts=True)[1].tolist()
    predicted, true = (
        [[names[tag] for tag in sentence.tolist()] for sentence in tags.long().split(sizes)]
        for tags in (rows.values[:, 0], rows.targets)
    )
    return {"entity_f1": scores.entity_f1(predicted, true)} | found


def _span_scores(output: Output, scorer: Scorer) -> Tensor:
    """Whether the best span that ends after it starts has the answer's tokens, and their F1."""
    logits = output.dense(slice(None)).cpu()
    opening, starts = logits[..., 0].cummax(1)
    best, ends = (opening + logits[..., 1]).max(1)
    texts, found = scorer.batch.inputs["input_ids"][scorer.scored].tolist(), []
    for row, (first, last) in enumerate(scorer.targets.tolist()):
        end = int(ends[row])
        given, true = texts[row][int(starts[row, end]) : end + 1], texts[row][first : last + 1]
        found.append((given == true, scores.token_f1(given, true)))
    return torch.tensor(found).reshape(-1, 2).where(best.isfinite()[:, None], torch.nan)


def _spans(rows: Rows, data: Dataset) -> Figures:
    return {"exact_match": _share(rows.values[:, 0]), "token_f1": _share(rows.values[:, 1])}


def _numbers(rows: Rows, data: Dataset) -> Figures:
    columns = zip(rows.values.numpy().T, rows.targets.numpy().T, strict=True)
    return {"spearman": scores.mean([scores.spearman(*column) for column in columns])}


def _yes_or_no(rows: Rows, data: Dataset) -> Figures:
    if not ((rows.targets == 0) | (rows.targets == 1)).all():  # Graded, as similarities are.
        return _numbers(rows, data)
    logits, yes, found = rows.values.numpy(), rows.targets.numpy() == 1, {}
    if logits.shape[1] == 1:
        queries = [data.groups[i] for i in rows.ids.tolist()]
        found["mrr"] = scores.mean_reciprocal_rank(logits[:, 0], yes[:, 0], queries)
    found["auc"] = scores.mean([scores.auc(*label) for label in zip(logits.T, yes.T, strict=True)])
    return found | {"accuracy": float(((logits > 0) == yes).mean())}


def _scored_pairs(data: Dataset) -> list[list[int]]:
    pairs = (ids for ids in scores.grouped(data.groups) if len(ids) == 2)
    scored = [ids for ids in pairs if data.similarities[ids[0]] is not None]
    differ = len({data.similarities[first] for first, _ in scored}) > 1
    return scored if differ and len(scored) > 2 else []


def _similarity(rows: Rows, data: Dataset) -> Figures:
    pairs = _scored_pairs(data)
    first, second = torch.searchsorted(rows.ids, torch.tensor(pairs)).T
    cosines = functional.cosine_similarity(rows.values[first], rows.values[second])
    given = torch.tensor([data.similarities[i] for i, _ in pairs], dtype=torch.float64)
    return {"spearman": scores.spearman(cosines.numpy(), given.numpy())}


def _neighbours(rows: Rows, data: Dataset) -> Figures:
    """Copies of an input would always find each other, so each input counts once."""
    once = [places[0] for places in scores.grouped(rows.targets.tolist())]
    return {"neighbours_kept": scores.neighbours_kept(rows.intact[once], rows.values[once])}


_READINGS = {
    "classify": (_class_and_lead, _classes),
    "tag": (_best, _tags),
    "span": (_span_scores, _spans),
    "regress": (_whole, _numbers),
    "binary": (_whole, _yes_or_no),
}
