"""Collects what the intact model predicts at each scored position."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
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
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.scorer import Scorer
from headgauge.tasks import Targets, Task

_empty = partial(np.empty, 0)


@dataclass(frozen=True, eq=False)
class Predictions:
    """Holds a row for each choice: a token, a class, one end of a span, or one yes or no.

    In a regression, `target` and `predicted` have a column for each output, and the fields after
    them are empty.
    """

    example: np.ndarray  # The id of the example in which the choice is made.
    target: np.ndarray
    predicted: np.ndarray
    loss: np.ndarray = field(default_factory=_empty)
    n_options: np.ndarray = field(default_factory=_empty)
    # The loss on the target of another row, drawn at random.
    shuffled_loss: np.ndarray = field(default_factory=_empty)
    # The target's logit less the distractor's. It is empty without distractors.
    logit_diff: np.ndarray = field(default_factory=_empty)

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.target

    @property
    def n_examples(self) -> int:
        return len(np.unique(self.example))

    @property
    def blind_loss(self) -> np.ndarray:
        """Returns each row's loss for a guess that finds all options equally likely."""
        return np.log(self.n_options)

    @property
    def blind_accuracy(self) -> float:
        """Returns how often a guess that finds all options equally likely is right."""
        return float(np.mean(1 / self.n_options))

    def sum_by_example(self, values: np.ndarray) -> np.ndarray:
        """Adds up the values of each example's rows, in the order of the examples' ids."""
        _, example_index = np.unique(self.example, return_inverse=True)
        return np.bincount(example_index, values)


def predict(engine: Engine, data: Dataset, ids: Sequence[int], task: Task) -> Predictions | None:
    """Runs the intact model on the examples `ids` of `data`.

    Returns None if nothing is scored, or the targets are not among the model's outputs.
    """
    plan = engine.checked.batching.split(data, data.plan(engine.budget, ids))
    parts: list[Predictions] = []
    with engine.model.evaluating():
        for parts_of_batch in Passes(data, plan).map(partial(_predict_batch, engine.runner, task)):
            parts += parts_of_batch
    if not parts:
        return None
    columns = {
        column.name: np.concatenate([getattr(part, column.name) for part in parts])
        for column in fields(Predictions)
    }
    predictions = Predictions(**columns)
    if not len(predictions.example) or np.isnan(predictions.loss).any():
        return None
    return predictions


def _predict_batch(runner: Runner, task: Task, batch: Batch) -> list[Predictions]:
    """Reads a few positions at a time, since the logits of all may not fit in memory."""
    if batch.targets is None or not batch.masks[MAIN].any():
        return []
    examples = torch.tensor(batch.ids)[batch.scored.nonzero()[:, 0]]
    targets = batch.targets[batch.scored]
    shuffled = targets[np.random.default_rng(0).permutation(len(targets))]
    in_main_mask = batch.masks[MAIN][batch.scored]
    run = runner.on(batch)
    parts = []
    for positions in run.scorer.slices():
        outputs = run.intact.dense(positions).cpu()[in_main_mask[positions]]
        rows = torch.arange(len(targets))[positions][in_main_mask[positions]]
        if task.targets is Targets.NUMBERS:
            labels = targets[rows].view_as(outputs)
            parts.append(Predictions(examples[rows].numpy(), labels.numpy(), outputs.numpy()))
            continue
        part = _choices(task, outputs, examples[rows], targets[rows], shuffled[rows])
        if task.predicts_tokens:
            part = _with_token_sets(part, Output(outputs), run.scorer, rows)
        parts.append(part)
    return parts


def _with_token_sets(
    part: Predictions, output: Output, scorer: Scorer, rows: Tensor
) -> Predictions:
    """Counts any of a row's answers as right, and adds their lead over any distractors."""
    answers = scorer.answers.cpu()[rows]
    logits = output.pick(answers)
    likeliest = answers.gather(1, logits.argmax(1, keepdim=True))[:, 0]
    loss = output.log_partition() - logits.logsumexp(1)
    part = replace(part, target=likeliest.numpy(), loss=loss.double().numpy())
    if scorer.batch.distractors is None:
        return part
    lead = logits.logsumexp(1) - output.pick(scorer.distractors.cpu()[rows]).logsumexp(1)
    return replace(part, logit_diff=lead.double().numpy())


def _choices(
    task: Task,
    outputs: Tensor,
    examples: Tensor,
    targets: Tensor,
    shuffled_targets: Tensor,
) -> Predictions:
    """Turns outputs into choices. A span makes two choices, and each yes-or-no label one."""
    logits = _logits_by_choice(outputs, task)
    if task.targets in (Targets.SPAN, Targets.YES_OR_NO):
        examples = examples.repeat_interleave(targets.shape[1])
        targets, shuffled_targets = targets.flatten(), shuffled_targets.flatten()
    if task.targets is Targets.YES_OR_NO:
        targets, shuffled_targets = (targets > 0.5).long(), (shuffled_targets > 0.5).long()
    losses = -logits.log_softmax(1)
    return Predictions(
        example=examples.numpy(),
        target=targets.numpy(),
        predicted=logits.argmax(1).numpy(),
        loss=_pick(losses, targets),
        n_options=logits.isfinite().sum(1).numpy(),
        shuffled_loss=_pick(losses, shuffled_targets),
    )


def _logits_by_choice(outputs: Tensor, task: Task) -> Float[Tensor, "choice option"]:
    if task.targets is Targets.SPAN:
        return outputs.mT.flatten(0, 1)
    if task.targets is Targets.YES_OR_NO:
        return torch.stack([torch.zeros_like(outputs), outputs], -1).flatten(0, 1)
    return outputs


def _pick(values: Tensor, columns: Tensor) -> np.ndarray:
    """Returns one value of each row, or NaN if it lacks the column, as a user's metric allows."""
    clamped = columns.long().clamp(0, values.shape[1] - 1)
    picked = values.gather(1, clamped[:, None])[:, 0].double()
    return picked.where(clamped == columns, torch.nan).numpy()
