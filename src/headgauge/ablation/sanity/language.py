"""Judges language models: on running text, on prompts with answers, and against distractors."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from headgauge.ablation.sanity import guessing
from headgauge.ablation.sanity.predictions import Predictions
from headgauge.report.words import number
from headgauge.results.sanity import Doubt, Sanity
from headgauge.spelling import option

_LONGEST_EXACT_ANSWER = 8  # In tokens. No model repeats a longer answer word for word.
_SPACING_NATS = 2  # An answer's loss must fall by so much before its spacing is blamed.


def judge_text(predictions: Predictions) -> Sanity:
    """Compares the loss with that of a blind guess, and of a guess from token frequencies."""
    loss = float(predictions.loss.mean())
    blind_loss = float(predictions.blind_loss.mean())
    frequency_losses = guessing.frequency_losses(predictions.target, predictions.n_options)
    advice = (
        f"Likely causes: another tokenizer than the model's own (see {option('tokenizer')}), "
        f"weights that were not trained or not loaded (see {option('ckpt')}), or data unlike any "
        "that it was trained on."
    )
    doubts = []
    if guessing.no_better_than_loss(predictions.loss, predictions.blind_loss):
        finding = (
            f"The intact model is no better than chance: its loss is {number(loss)}, and that of "
            f"a blind guess among {predictions.n_options.max():,} tokens is {number(blind_loss)}."
        )
        doubts.append(Doubt(kind="chance", finding=finding, advice=advice))
    elif _ignores_context(predictions) and guessing.no_better_than_loss(
        predictions.loss, frequency_losses
    ):
        finding = (
            "The intact model is no better than guessing from how often each token occurs in the "
            f"data: its loss is {number(loss)}, and that guess's is "
            f"{number(frequency_losses.mean())}."
        )
        doubts.append(Doubt(kind="constant", finding=finding, advice=advice))
    return Sanity(
        n_examples=predictions.n_examples,
        metric="loss",
        value=loss,
        chance=blind_loss,
        constant=float(frequency_losses.mean()),
        accuracy=float(predictions.right.mean()),
        doubts=tuple(doubts),
    )


def clearly_reads_text(predictions: Predictions) -> bool:
    """Tells whether the model does so well that no further text could raise a doubt."""
    loss = predictions.loss.mean()
    return bool(loss < 0.6 * min(predictions.blind_loss.mean(), predictions.shuffled_loss.mean()))


def _ignores_context(predictions: Predictions) -> bool:
    """Tells whether the model does about as well on the targets of other positions.

    On repetitive text, frequencies beat a good model too, but that model tells positions apart.
    """
    n_tokens = len(predictions.target)
    commonest_share = np.bincount(predictions.target).max() / n_tokens
    n_right = int(predictions.right.sum())
    if commonest_share == 1 or guessing.beats_rate(n_right, n_tokens, commonest_share):
        return False
    return bool(predictions.loss.mean() > 0.8 * predictions.shuffled_loss.mean())


def judge_answers(predictions: Predictions, tokenizer: Any) -> Sanity:
    """Counts the right answers. In those, each token is the model's first choice."""
    as_text = judge_text(predictions)
    row_masks = [predictions.example == i for i in np.unique(predictions.example)]
    if np.median([in_row.sum() for in_row in row_masks]) > _LONGEST_EXACT_ANSWER:
        return as_text
    wrong_tokens = [predictions.predicted[in_row & ~predictions.right] for in_row in row_masks]
    first_mistakes = Counter(int(tokens[0]) for tokens in wrong_tokens if len(tokens))
    answers = Counter(tuple(predictions.target[in_row]) for in_row in row_masks)
    n_rows = len(row_masks)
    n_right = n_rows - first_mistakes.total()
    n_commonest = max(answers.values())
    seldom = n_right < n_rows / 4 and guessing.probability_of_at_most(n_right, n_rows, 0.7) < 0.05
    guessable = 1 < n_commonest < n_rows and guessing.no_better_than_rate(
        n_right, n_rows, min(n_commonest / n_rows, 0.5)
    )
    doubts = tuple(doubt for doubt in as_text.doubts if doubt.kind == "chance")
    if seldom or guessable:
        [(token, n_times)] = first_mistakes.most_common(1)
        finding = (
            f"The intact model is right on {n_right} of {n_rows} rows, and on {n_times} it says "
            f"{tokenizer.decode([token])!r} instead."
        )
        if guessable:
            finding += f" The commonest answer alone is right on {n_commonest}."
        advice = (
            "Since it fails these rows, the damages do not show how the task is done. "
            "Likely causes: prompts that allow other continuations, answers worded otherwise than "
            "the model would, or a model that does not know them. Put a solved example before "
            "each prompt, or add a distractor column to score the answer against a wrong one."
        )
        doubts = (Doubt(kind="answers", finding=finding, advice=advice),)
    return replace(as_text, accuracy=n_right / n_rows, n_right=n_right, doubts=doubts)


def judge_distractors(predictions: Predictions) -> Sanity:
    """Checks that the model prefers the answers to their distractors."""
    logit_diffs = predictions.logit_diff
    n_choices = len(logit_diffs)
    n_wins = int((logit_diffs > 0).sum())
    low, high = guessing.gain_interval(logit_diffs)
    doubts = []
    if low <= 0 and (high < 0 or guessing.no_better_than_rate(n_wins, n_choices, 0.5)):
        finding = (
            "The intact model is no better than chance: it prefers the answer to the distractor "
            f"on {n_wins} of {n_choices}, and the mean logit difference is "
            f"{number(logit_diffs.mean())}."
        )
        advice = (
            f"Likely causes: answer and distractor exchanged (see {option('columns')}), or a task "
            "that this model cannot do."
        )
        doubts.append(Doubt(kind="chance", finding=finding, advice=advice))
    return Sanity(
        n_examples=predictions.n_examples,
        metric="logit_diff",
        value=float(logit_diffs.mean()),
        chance=0.0,
        accuracy=n_wins / n_choices,
        doubts=tuple(doubts),
    )


def advising_chats(doubt: Doubt) -> Doubt:
    """Adds the advice for a chat model that fails on prompts which bypass its template."""
    advice = (
        "This model has a chat template, which plain prompts do not go through. To use it, give "
        'each prompt as a list of messages, such as [{"role": "user", "content": "..."}].'
    )
    return replace(doubt, advice=f"{doubt.advice} {advice}")


def spacing_doubt(
    as_read: Predictions, respaced: Predictions, *, read_with_space: bool
) -> Doubt | None:
    """Raises a doubt if the same answers score far better with the other spacing before them."""
    losses = as_read.sum_by_example(as_read.loss)
    respaced_losses = respaced.sum_by_example(respaced.loss)
    gains = losses - respaced_losses
    # To a model that knows neither spelling, the one with fewer tokens costs less.
    knows_respaced = respaced.loss.mean() < 0.75 * respaced.blind_loss.mean()
    if not (knows_respaced and gains.mean() > _SPACING_NATS and np.mean(gains > 0) >= 0.75):
        return None
    if read_with_space:
        needed, with_space, without_space = "no space", losses, respaced_losses
        advice = f"If they continue the prompt's last word, pass {option('space', False)}."
    else:
        needed, with_space, without_space = "a space", respaced_losses, losses
        advice = f"If they start a new word, leave out {option('space', False)}."
    finding = (
        f"The answers likely need {needed} before them: on the first {len(losses)} rows, an "
        f"answer's loss is {number(with_space.mean())} with one and "
        f"{number(without_space.mean())} without."
    )
    return Doubt(kind="spacing", finding=finding, advice=advice)
