"""Writes the findings on what changed in the course of training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headgauge.report.topics.jobs import ROLE_WORDS
from headgauge.report.words import Detail, capitalised, listed, metric_name, number, task_named
from headgauge.results.results import Sections
from headgauge.results.series import Series

_N_EVENTS_IN_SUMMARY = 6


class _Formation(NamedTuple):
    """Says which role formed, and when. Heads that agree in all of it share a sentence."""

    role: str
    is_partial: bool
    after_step: int | None
    by_step: int


def sentences(results: Sections) -> Iterator[str]:
    """Says when each role formed, and how the intact model's metrics moved."""
    series = results.series
    if not series:
        return
    for rank, sentence in enumerate(_role_formations(series)):
        yield sentence if rank < _N_EVENTS_IN_SUMMARY else Detail(sentence)
    if results.roles and not series.events:
        yield (
            f"At step {series.steps[-1]:,}, no head was found to be an induction, previous-token "
            "or duplicate-token head."
        )
    if results.ablation:
        name = metric_name(results.ablation.metric.name, task_named(results.run.task))
        yield _course(f"The {name}", series.baseline, series.steps)
    if "dup" in series.probe_baselines:
        yield _course("The loss on repeated tokens", series.probe_baselines["dup"], series.steps)
    for reason in series.skipped.values():
        yield f"A checkpoint was skipped: {reason}"


def _role_formations(series: Series) -> Iterator[str]:
    """Says when heads took on each role, induction first, and explains a role at its first use."""
    role_order = list(ROLE_WORDS)
    heads_by_formation: dict[_Formation, list[str]] = {}
    for event in sorted(series.events, key=lambda event: role_order.index(event.role)):
        is_partial = event.head not in series.roles[-1].get(event.role, ())
        formation = _Formation(event.role, is_partial, event.after_step, event.by_step)
        heads_by_formation.setdefault(formation, []).append(event.head)

    explained_roles = set()
    for formation, names in heads_by_formation.items():
        sentence = _formation_sentence(formation, names)
        if formation.role not in explained_roles:
            explained_roles.add(formation.role)
            words = ROLE_WORDS[formation.role]
            sentence += f" {capitalised(words.title(1))} {words.habit(1)}."
        yield sentence


def _formation_sentence(formation: _Formation, names: list[str]) -> str:
    title = ROLE_WORDS[formation.role].title(len(names), partly=formation.is_partial)
    if formation.after_step is None:
        verb = "is" if len(names) == 1 else "are"
        return f"{listed(names)} {verb} already {title} at step {formation.by_step:,}."
    verb = "becomes" if len(names) == 1 else "become"
    return (
        f"{listed(names)} {verb} {title} between steps {formation.after_step:,} and "
        f"{formation.by_step:,}."
    )


def _course(subject: str, values: np.ndarray, steps: tuple[int, ...]) -> str:
    """Says where a metric starts and ends, and between which two steps it changes most."""
    if len(steps) == 1:
        return f"{subject} is {number(values[0])} at step {steps[0]:,}."
    text = (
        f"{subject} goes from {number(values[0])} at step {steps[0]:,} to {number(values[-1])} at "
        f"step {steps[-1]:,}"
    )
    if len(steps) > 2:
        largest = int(np.nan_to_num(abs(np.diff(values))).argmax())
        text += f", and changes most between steps {steps[largest]:,} and {steps[largest + 1]:,}"
    return f"{text}."
