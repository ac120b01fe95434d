"""What the intact model predicts at each scored position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import MAIN, Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.tasks import Targets, Task


@dataclass(frozen=True, eq=False)
class Predictions:
    """A row for each choice: a token, a class, one end of a span, or one yes or no.

    In a regression, `said` and `target` have a column for each output, and the rest is empty.
    """

    example: np.ndarray
    target: np.ndarray
    said: np.ndarray
    loss: np.ndarray
    n_options: np.ndarray
    shuffled_loss: np.ndarray  # With the target of another row, drawn at random.
    lead: np.ndarray  # Of the target's logit over the distractor's. Empty without distractors.

    @property
    def right(self) -> np.ndarray:
        return self.said == self.target

    def summed(self, values: np.ndarray) -> np.ndarray:
        """For each example, in the order of their ids."""
        return np.bincount(np.unique(self.example, return_inverse=True)[1], values)


def predict(engine: Engine, data: Dataset, ids: Sequence[int], task: Task) -> Predictions | None:
    """None where nothing is scored, or the targets are not among the model's outputs."""
    plan = engine.checked.batching.split(data, data.plan(engine.budget, ids))
    work = partial(_predict, engine.runner, task)
    with engine.model.evaluating():
        parts = [part for each in Passes(data, plan).map(work) for part in each]
    if not parts:
        return None
    found = Predictions(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    return found if len(found.example) and not np.isnan(found.loss).any() else None


def _predict(runner: Runner, task: Task, batch: Batch) -> list[list[np.ndarray]]:
    """The columns of `Predictions`, for a few rows at a time."""
    if batch.targets is None or not batch.masks[MAIN].any():
        return []
    examples = torch.tensor(batch.ids)[batch.scored.nonzero()[:, 0]]
    targets, main = batch.targets[batch.scored], batch.masks[MAIN][batch.scored]
    others = targets[np.random.default_rng(0).permutation(len(targets))]
    rivals = None if batch.distractors is None else batch.distractors[batch.scored]
    parts, nothing = [], torch.empty(0)
    run = runner.on(batch)
    for rows in run.scorer.slices():
        output, kept = run.intact.dense(rows).cpu(), main[rows]
        output, example, target = output[kept], examples[rows][kept], targets[rows][kept]
        if task.targets is Targets.NUMBERS:
            parts.append([example, target.view_as(output), output, *[nothing] * 4])
            continue
        logits, other = _choices(output, task), others[rows][kept]
        if task.targets in (Targets.SPAN, Targets.YES_OR_NO):
            example = example.repeat_interleave(target.shape[1])
            target, other = (t.flatten() for t in (target, other))
        if task.targets is Targets.YES_OR_NO:
            target, other = ((t > 0.5).long() for t in (target, other))
        losses = -logits.log_softmax(1)
        loss = _pick(losses, target)
        lead = nothing if rivals is None else _pick(losses, rivals[rows][kept]) - loss
        said, n_options = logits.argmax(1), logits.isfinite().sum(1)
        parts.append([example, target, said, loss, n_options, _pick(losses, other), lead])
    return [[column.numpy() for column in part] for part in parts]


def _choices(output: Tensor, task: Task) -> Float[Tensor, "choice option"]:
    if task.targets is Targets.SPAN:
        return output.mT.flatten(0, 1)
    if task.targets is Targets.YES_OR_NO:
        return torch.stack([torch.zeros_like(output), output], -1).flatten(0, 1)
    return output


def _pick(values: Tensor, columns: Tensor) -> Tensor:
    """NaN for a column that the output lacks, as a user's own metric may allow."""
    inside = columns.long().clamp(0, values.shape[1] - 1)
    return values.gather(1, inside[:, None])[:, 0].double().where(inside == columns, torch.nan)
