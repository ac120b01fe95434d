"""Models that are scored against labels: classes, tags, spans and numbers."""

from collections.abc import Iterator

import numpy as np

from headgauge.ablation.sanity import guessing
from headgauge.ablation.sanity.predictions import Predictions
from headgauge.batch import InputSpec
from headgauge.errors import some
from headgauge.report.words import number
from headgauge.results.sanity import Doubt, Sanity
from headgauge.spelling import option
from headgauge.tasks import Targets, Task

_UNTRAINED = "a task head that was not trained or not loaded"
_UNITS = {Targets.CLASS: "examples", Targets.TAGS: "tokens", Targets.YES_OR_NO: "labels"}


def judge_classes(found: Predictions, spec: InputSpec, task: Task) -> Sanity:
    uniform = np.log(found.n_options)
    by_frequency = guessing.frequency_losses(found.target, found.n_options)
    names = dict(
        enumerate(("no", "yes") if task.targets is Targets.YES_OR_NO else spec.class_names or ())
    )
    opening = (
        f"it is right on {found.right.sum():,} of {len(found.right):,} {_UNITS[task.targets]}"
        f" ({found.right.mean():.0%})"
    )
    causes = (
        f"Likely causes: labels numbered in another order than the model's classes (see "
        f"{option('labels')}), a wrong or missing column (see {option('columns')}), another "
        f"tokenizer or preprocessing, or {_UNTRAINED}."
    )
    doubts = []
    if guessing.gain(found.loss, by_frequency)[0] <= 0:
        commonest = int(np.bincount(found.target).argmax())
        if _at_chance(found):
            finding = (
                f"The intact model is no better than chance: {opening}, and its loss is "
                f"{number(found.loss.mean())}. A blind guess gets "
                f"{np.mean(1 / found.n_options):.0%} and {number(uniform.mean())}."
            )
            doubts.append(Doubt(kind="chance", finding=finding, advice=causes))
        elif _at_commonest(found, found.target == commonest):
            finding = (
                f"The intact model is no better than always giving the commonest label: {opening}, "
                f"and {names.get(commonest, commonest)!r} is right on "
                f"{np.mean(found.target == commonest):.0%}."
            )
            doubts.append(Doubt(kind="constant", finding=finding, advice=causes))
    taken = [f"{names.get(a, a)!r} for {names.get(b, b)!r}" for a, b in _mistaken(found)]
    if len(taken) > 1:
        finding = f"The labels may be swapped: the intact model mostly takes {some(taken, 4)}."
        advice = "Check that the data numbers its classes as the model does."
        doubts.append(Doubt(kind="swapped", finding=finding, advice=advice))
    return Sanity(
        n_examples=len(np.unique(found.example)),
        metric="loss",
        value=float(found.loss.mean()),
        chance=float(uniform.mean()),
        constant=float(by_frequency.mean()),
        accuracy=float(found.right.mean()),
        doubts=tuple(doubts),
    )


def _at_chance(found: Predictions) -> bool:
    uniform, rate = np.log(found.n_options), float(np.mean(1 / found.n_options))
    counts = int(found.right.sum()), len(found.right)
    # Among many classes, a model may miss on a few examples and still rank the right one high.
    if guessing.beats_rate(*counts, rate) or found.loss.mean() < 0.8 * uniform.mean():
        return False
    by_loss = guessing.little_better_than_loss(found.loss, uniform)
    return by_loss or guessing.no_better_than_rate(*counts, rate)


def _at_commonest(found: Predictions, is_commonest: np.ndarray) -> bool:
    """Only where it misses most other labels, or is clearly worse: a sample may be lopsided."""
    n_others = int((~is_commonest).sum())
    won, lost = int(found.right[~is_commonest].sum()), int((~found.right[is_commonest]).sum())
    if not n_others or guessing.beats_rate(won, won + lost, 0.5):
        return False
    misses_others = guessing.beats_rate(n_others - won, n_others, 0.5)
    return misses_others or guessing.beats_rate(lost, won + lost, 0.5)


def _mistaken(found: Predictions) -> Iterator[tuple[int, int]]:
    """Labels that the model nearly always takes for one other class, each for its own."""
    usual: dict[int, list[tuple[int, bool]]] = {}
    for label in np.unique(found.target).tolist():
        said = np.bincount(found.said[found.target == label])
        steady = said.max() >= max(3, 0.75 * said.sum())
        usual.setdefault(int(said.argmax()), []).append((label, steady))
    for answer, [(label, steady), *others] in usual.items():
        if steady and not others and answer != label:
            yield label, answer


def judge_spans(found: Predictions) -> Sanity:
    loss, uniform = float(found.loss.mean()), np.log(found.n_options)
    exact = found.summed(~found.right) == 0
    doubts = []
    blind = not guessing.beats_rate(
        int(found.right.sum()), len(found.right), float(np.mean(1 / found.n_options))
    )
    if blind and guessing.no_better_than_loss(found.loss, uniform):
        finding = (
            f"The intact model is no better than chance: it finds {exact.sum():,} of "
            f"{len(exact):,} answers, and its loss is {number(loss)}, where a blind guess of the "
            f"start and end has {number(uniform.mean())}."
        )
        advice = (
            f"Likely causes: question and context exchanged (see {option('columns')}), answer "
            f"positions counted in another text or by another tokenizer, or {_UNTRAINED}."
        )
        doubts.append(Doubt(kind="chance", finding=finding, advice=advice))
    return Sanity(
        n_examples=len(exact),
        metric="loss",
        value=loss,
        chance=float(uniform.mean()),
        accuracy=float(exact.mean()),
        doubts=tuple(doubts),
    )


def judge_numbers(found: Predictions) -> Sanity:
    said, target = found.said.astype(float), found.target.astype(float)
    errors, spread = (((target - guess) ** 2).mean(1) for guess in (said, target.mean(0)))
    # The mean of a few labels fits them better than it would fit new ones.
    on_new = spread * (len(spread) + 1) / max(len(spread) - 1, 1)
    worse = errors.mean() >= spread.mean() and guessing.gain(errors, on_new)[1] < on_new.mean() / 2
    doubts = []
    if np.ptp(target, axis=0).any() and (worse or guessing.little_better_than_loss(errors, spread)):
        finding = (
            "The intact model is no better than predicting the mean: its squared error is "
            f"{number(errors.mean())}, and that of the labels' mean is {number(spread.mean())}."
        )
        advice = (
            f"Likely causes: labels on another scale than the model's (they run from "
            f"{target.min():.3g} to {target.max():.3g}, and its outputs from {said.min():.3g} to "
            f"{said.max():.3g}), a wrong or missing column (see {option('columns')}), or "
            f"{_UNTRAINED}."
        )
        doubts.append(Doubt(kind="constant", finding=finding, advice=advice))
    return Sanity(
        n_examples=len(errors),
        metric="squared_error",
        value=float(errors.mean()),
        constant=float(spread.mean()),
        doubts=tuple(doubts),
    )
