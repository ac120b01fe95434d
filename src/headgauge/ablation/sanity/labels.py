"""Judges models that are scored against labels: classes, tags, spans and numbers."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from headgauge.ablation.sanity import guessing
from headgauge.ablation.sanity.predictions import Predictions
from headgauge.batch import InputSpec
from headgauge.errors import short_list
from headgauge.report.words import number
from headgauge.results.sanity import Doubt, Sanity
from headgauge.spelling import option
from headgauge.tasks import Targets, Task

_UNTRAINED = "a task head that was not trained or not loaded"
_UNITS = {Targets.CLASS: "examples", Targets.TAGS: "tokens", Targets.YES_OR_NO: "labels"}


def judge_classes(predictions: Predictions, spec: InputSpec, task: Task) -> Sanity:
    """Compares a classifier with a blind guess and the commonest label, and looks for swaps."""
    class_names = ("no", "yes") if task.targets is Targets.YES_OR_NO else spec.class_names
    names = dict(enumerate(class_names or ()))
    frequency_losses = guessing.frequency_losses(predictions.target, predictions.n_options)
    least_gain, _ = guessing.gain_interval(frequency_losses - predictions.loss)
    doubts = []
    if least_gain <= 0:
        doubts.append(_guessing_doubt(predictions, names, _UNITS[task.targets]))
    doubts.append(_swapping_doubt(predictions, names))
    return Sanity(
        n_examples=predictions.n_examples,
        metric="loss",
        value=float(predictions.loss.mean()),
        chance=float(predictions.blind_loss.mean()),
        constant=float(frequency_losses.mean()),
        accuracy=float(predictions.right.mean()),
        doubts=tuple(doubt for doubt in doubts if doubt),
    )


def _guessing_doubt(predictions: Predictions, names: Mapping[int, str], unit: str) -> Doubt | None:
    right = predictions.right
    accuracy = f"it is right on {right.sum():,} of {len(right):,} {unit} ({right.mean():.0%})"
    advice = (
        f"Likely causes: labels numbered in another order than the model's classes (see "
        f"{option('labels')}), a wrong or missing column (see {option('columns')}), another "
        f"tokenizer or preprocessing, or {_UNTRAINED}."
    )
    if _no_better_than_chance(predictions):
        finding = (
            f"The intact model is no better than chance: {accuracy}, and its loss is "
            f"{number(predictions.loss.mean())}. A blind guess gets "
            f"{predictions.blind_accuracy:.0%} and {number(predictions.blind_loss.mean())}."
        )
        return Doubt(kind="chance", finding=finding, advice=advice)
    commonest = int(np.bincount(predictions.target).argmax())
    is_commonest = predictions.target == commonest
    if _no_better_than_commonest(right, is_commonest):
        finding = (
            f"The intact model is no better than always giving the commonest label: {accuracy}, "
            f"and {names.get(commonest, commonest)!r} is right on {is_commonest.mean():.0%}."
        )
        return Doubt(kind="constant", finding=finding, advice=advice)
    return None


def _no_better_than_chance(predictions: Predictions) -> bool:
    n_right, n_trials = int(predictions.right.sum()), len(predictions.right)
    if guessing.beats_rate(n_right, n_trials, predictions.blind_accuracy):
        return False
    # Among many classes, a model may miss on a few examples and still rank the right one high.
    if predictions.loss.mean() < 0.8 * predictions.blind_loss.mean():
        return False
    if guessing.little_better_than_loss(predictions.loss, predictions.blind_loss):
        return True
    return guessing.no_better_than_rate(n_right, n_trials, predictions.blind_accuracy)


def _no_better_than_commonest(right: np.ndarray, is_commonest: np.ndarray) -> bool:
    """Tells whether the model misses most other labels, or clearly loses to the commonest.

    Failing to beat the commonest label is not enough, since a sample may be lopsided.
    """
    n_others = int((~is_commonest).sum())
    n_won = int(right[~is_commonest].sum())
    n_lost = int((~right[is_commonest]).sum())
    if not n_others or guessing.beats_rate(n_won, n_won + n_lost, 0.5):
        return False
    misses_others = guessing.beats_rate(n_others - n_won, n_others, 0.5)
    return misses_others or guessing.beats_rate(n_lost, n_won + n_lost, 0.5)


def _swapping_doubt(predictions: Predictions, names: Mapping[int, str]) -> Doubt | None:
    mistakes = [
        f"{names.get(label, label)!r} for {names.get(answer, answer)!r}"
        for label, answer in _steady_mistakes(predictions).items()
    ]
    if len(mistakes) < 2:
        return None
    finding = f"The labels may be swapped: the intact model mostly takes {short_list(mistakes, 4)}."
    advice = "Check that the data numbers its classes as the model does."
    return Doubt(kind="swapped", finding=finding, advice=advice)


def _steady_mistakes(predictions: Predictions) -> dict[int, int]:
    """Maps each label that the model nearly always takes for one other class to that class.

    A class that is the usual answer to several labels is left out, since no swap explains it.
    """
    answer_counts = {
        label: np.bincount(predictions.predicted[predictions.target == label])
        for label in np.unique(predictions.target).tolist()
    }
    n_labels_answered = Counter(int(counts.argmax()) for counts in answer_counts.values())
    mistakes = {}
    for label, counts in answer_counts.items():
        usual_answer = int(counts.argmax())
        is_steady = counts.max() >= max(3, 0.75 * counts.sum())
        if is_steady and usual_answer != label and n_labels_answered[usual_answer] == 1:
            mistakes[label] = usual_answer
    return mistakes


def judge_spans(predictions: Predictions) -> Sanity:
    """Compares the starts and ends of answers with a blind guess among the positions."""
    loss = float(predictions.loss.mean())
    blind_loss = float(predictions.blind_loss.mean())
    right = predictions.right
    both_ends_right = predictions.sum_by_example(~right) == 0
    beats_chance = guessing.beats_rate(int(right.sum()), len(right), predictions.blind_accuracy)
    doubts = []
    if not beats_chance and guessing.no_better_than_loss(predictions.loss, predictions.blind_loss):
        finding = (
            f"The intact model is no better than chance: it finds {both_ends_right.sum():,} of "
            f"{predictions.n_examples:,} answers, and its loss is {number(loss)}, where a blind "
            f"guess of the start and end has {number(blind_loss)}."
        )
        advice = (
            f"Likely causes: question and context exchanged (see {option('columns')}), answer "
            f"positions counted in another text or by another tokenizer, or {_UNTRAINED}."
        )
        doubts.append(Doubt(kind="chance", finding=finding, advice=advice))
    return Sanity(
        n_examples=predictions.n_examples,
        metric="loss",
        value=loss,
        chance=blind_loss,
        accuracy=float(both_ends_right.mean()),
        doubts=tuple(doubts),
    )


def judge_numbers(predictions: Predictions) -> Sanity:
    """Compares the squared errors of a regression with those of predicting the labels' mean."""
    outputs = predictions.predicted.astype(float)
    labels = predictions.target.astype(float)
    errors = ((labels - outputs) ** 2).mean(1)
    errors_of_mean = ((labels - labels.mean(0)) ** 2).mean(1)
    labels_vary = np.ptp(labels, axis=0).any()
    doubts = []
    if labels_vary and _no_better_than_mean(errors, errors_of_mean):
        finding = (
            "The intact model is no better than predicting the mean: its squared error is "
            f"{number(errors.mean())}, and that of the labels' mean is "
            f"{number(errors_of_mean.mean())}."
        )
        advice = (
            f"Likely causes: labels on another scale than the model's (they run from "
            f"{labels.min():.3g} to {labels.max():.3g}, and its outputs from {outputs.min():.3g} "
            f"to {outputs.max():.3g}), a wrong or missing column (see {option('columns')}), or "
            f"{_UNTRAINED}."
        )
        doubts.append(Doubt(kind="constant", finding=finding, advice=advice))
    return Sanity(
        n_examples=len(errors),
        metric="squared_error",
        value=float(errors.mean()),
        constant=float(errors_of_mean.mean()),
        doubts=tuple(doubts),
    )


def _no_better_than_mean(errors: np.ndarray, errors_of_mean: np.ndarray) -> bool:
    if guessing.little_better_than_loss(errors, errors_of_mean):
        return True
    # The mean of a few labels fits them better than it would fit new ones.
    errors_on_new_labels = errors_of_mean * (len(errors) + 1) / max(len(errors) - 1, 1)
    _, most_gain = guessing.gain_interval(errors_on_new_labels - errors)
    is_worse = errors.mean() >= errors_of_mean.mean()
    return bool(is_worse and most_gain < errors_on_new_labels.mean() / 2)
