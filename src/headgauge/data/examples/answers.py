"""Spells the answers to a prompt in tokens, and finds the tokens by which they are scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headgauge.data.examples.templates import shared_length
from headgauge.data.tables.rows import Skipped
from headgauge.data.tokens import encode

_ANCHORS = ("", "\n", "§", "q", "0")  # Texts that seldom merge with what follows them.


@dataclass(frozen=True)
class ScoredTokens:
    """Holds the tokens that every spelling starts with, and those that may come next."""

    shared: list[int]
    right: list[int]
    wrong: list[int]
    remark: str = ""  # It completes "The row was".

    @staticmethod
    def of(answers: Sequence[list[int]], distractors: Sequence[list[int]]) -> "ScoredTokens":
        """Follows the answers and distractors to where they part, or a lone answer to its end."""
        if not all([*answers, *distractors]):
            raise Skipped("because the tokenizer has no token for an answer")
        n_shared = shared_length(*answers, *distractors)
        shared = answers[0][:n_shared]
        if not distractors and shared in answers:  # Any others only go on from the shortest.
            return ScoredTokens(shared[:-1], shared[-1:], [])
        right, wrong = (
            list(dict.fromkeys(ids[n_shared] for ids in side if len(ids) > n_shared))
            for side in (answers, distractors)
        )
        on_both_sides = set(right) & set(wrong)
        right, wrong = ([i for i in side if i not in on_both_sides] for side in (right, wrong))
        if distractors and (shared in (*answers, *distractors) or not right or not wrong):
            raise Skipped(
                "because no token tells the answer from the distractor: one starts with the other"
            )
        remark = ""
        if on_both_sides:
            remark = "scored without the tokens that start both an answer and a distractor"
        elif not distractors and max(map(len, answers)) > n_shared + 1:
            remark = "scored only as far as the first token in which the answers differ"
        return ScoredTokens(shared, right, wrong, remark)


def continuation(tokenizer: Any, prompt: str, answer: str) -> list[int]:
    """Returns the answer's tokens as they come straight after the prompt."""
    prompt_ids = encode(tokenizer, prompt)
    whole_ids = encode(tokenizer, prompt + answer)
    if whole_ids[: len(prompt_ids)] == prompt_ids and whole_ids != prompt_ids:
        return whole_ids[len(prompt_ids) :]
    if answer[:1].isspace() or prompt[-1:].isspace():
        return encode(tokenizer, answer)
    # One token spans the join. The answer alone might be spelled as the start of a word.
    for anchor in _ANCHORS:
        ids = encode(tokenizer, anchor + answer)[len(encode(tokenizer, anchor)) :]
        if ids and tokenizer.decode(prompt_ids + ids) == tokenizer.decode(whole_ids):
            return ids
    raise Skipped("because the tokenizer cannot spell the answer as the rest of a word")
