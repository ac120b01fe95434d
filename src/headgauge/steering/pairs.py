"""Turns rows of a prompt and a counterfactual into examples that score the same answer on both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import functional

from headgauge.batch import MAIN, Example
from headgauge.data.dataset import Dataset
from headgauge.engine.running.generating import likeliest_replies
from headgauge.engine.scheduling.journal import Journal
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.model import Attached

# Later tokens of a reply follow from its start more than from the prompt.
_OWN_REPLY_LENGTH = 24
_FEWEST_ROWS = 4  # Two choose, and two give an interval.


@dataclass(frozen=True, kw_only=True, eq=False)
class Pairs:
    """Holds the prompts, and after them the counterfactuals, as the examples of one data set.

    Steering shifts the model on one side of each row, the *start*, towards what it does on the
    other, the *goal*.
    """

    data: Dataset
    against: bool  # Whether the prompts are the start.
    texts: Sequence[Int[Tensor, " seq"]]  # Each example's tokens without its answer.
    n_own_replies: int  # Of rows in which the model's reply to the prompt stands for the answer.

    @property
    def n_rows(self) -> int:
        return self.data.size // 2

    @property
    def prompts(self) -> Dataset:
        return self.data.subset(range(self.n_rows))

    def starts(self, rows: Sequence[int]) -> list[int]:
        return [row if self.against else self.n_rows + row for row in rows]

    def goals(self, rows: Sequence[int]) -> list[int]:
        return [self.n_rows + row if self.against else row for row in rows]


def check_pairs(rows: Dataset) -> None:
    """Checks what needs no pass of the model."""
    examples = [rows.get(i) for i in range(rows.size)]
    if all(example.counterfactual is None for example in examples):
        raise HeadgaugeError(
            f"There is no counterfactual in {rows.source}. Pass a table with a column prompt, "
            "which brings the behaviour out, and a column counterfactual, which does not."
        )
    for example in examples:
        if example.counterfactual is None:
            raise HeadgaugeError(f"The counterfactual in {example.where} is empty; fill it in.")
        length = len(example.counterfactual["input_ids"])
        if rows.spec.max_length and length > rows.spec.max_length:
            raise HeadgaugeError(
                f"The counterfactual in {example.where} has {length} tokens, and the model takes "
                f"at most {rows.spec.max_length}."
            )
    if all(torch.equal(*_sides(example)) for example in examples):
        raise HeadgaugeError(
            "Each counterfactual is the same as its prompt, so there is no behaviour to steer."
        )
    if (n_different := len(set(rows.identities))) < _FEWEST_ROWS:
        raise HeadgaugeError(
            f"Steering needs at least {_FEWEST_ROWS} different prompts, of which half judge the "
            f"result, and {rows.source} has {n_different}."
        )


def make_pairs(model: Attached, rows: Dataset, journal: Journal, *, against: bool) -> Pairs:
    """Lets the model reply where a row has no answer, and puts each answer after both texts."""
    examples = [rows.get(i) for i in range(rows.size)]
    unanswered = [i for i, example in enumerate(examples) if example.targets is None]
    prompts = [examples[i].inputs["input_ids"] for i in unanswered]
    replies = journal.stored(
        "own replies", lambda: likeliest_replies(model, prompts, _OWN_REPLY_LENGTH)
    )
    for i, reply in zip(unanswered, replies, strict=True):
        if max_length := model.spec.max_length:
            reply = reply[: max_length - max(map(len, _sides(examples[i]))) + 1]
        examples[i] = _with_reply(examples[i], reply)
    # A distractor has said which token of the answer is scored, and has no further part.
    examples = [replace(e, distractors=None, other_distractors=None) for e in examples]
    both_sides = [*examples, *map(_on_counterfactual, examples)]
    return Pairs(
        data=replace(rows, get=both_sides.__getitem__, size=len(both_sides), answers=True),
        against=against,
        texts=[_without_answer(example) for example in both_sides],
        n_own_replies=len(unanswered),
    )


def _sides(example: Example) -> tuple[Tensor, Tensor]:
    assert example.counterfactual
    return example.inputs["input_ids"], example.counterfactual["input_ids"]


def _with_reply(example: Example, reply: Int[Tensor, " seq"]) -> Example:
    prompt, counterfactual = (torch.cat([ids, reply]) for ids in _sides(example))
    return replace(
        example,
        inputs={"input_ids": prompt[:-1]},
        counterfactual={"input_ids": counterfactual[:-1]},
        targets=prompt[1:],
        masks={MAIN: torch.arange(len(prompt) - 1) >= len(prompt) - 1 - len(reply)},
    )


def _on_counterfactual(example: Example) -> Example:
    """Returns the example that reads the counterfactual, and scores the same last positions."""
    prompt, counterfactual = _sides(example)
    assert example.targets is not None

    def realigned(by_position: Tensor) -> Tensor:
        return functional.pad(by_position, (len(counterfactual) - len(prompt), 0))

    return replace(
        example,
        inputs={"input_ids": counterfactual},
        counterfactual=None,
        targets=realigned(example.targets),
        masks={MAIN: realigned(example.masks[MAIN])},
    )


def _without_answer(example: Example) -> Int[Tensor, " seq"]:
    first_scored = int(example.masks[MAIN].int().argmax())
    return example.inputs["input_ids"][: first_scored + 1]
