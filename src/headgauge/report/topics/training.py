"""Writes the findings on what changed in the course of training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headgauge.report.topics.jobs import ROLE_WORDS
from headgauge.report.words import Detail, capitalised, listed, metric_name, number, task_named
from headgauge.results.results import Sections
from headgauge.results.series import Event, Series

_N_EVENTS_IN_SUMMARY = 6


class _Formation(NamedTuple):
    """Says which role formed, and when. Heads that agree in all of it share a sentence."""

    role: str
    whole_from: int | None  # The step from which on the head has the whole role, if it gets that.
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
        sought = "a candidate for an induction head"
        if results.patterns:
            sought = "an induction, previous-token or duplicate-token head"
        yield f"At step {series.steps[-1]:,}, no head was found to be {sought}."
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
        whole_from = _whole_from(series, event)
        formation = _Formation(event.role, whole_from, event.after_step, event.by_step)
        heads_by_formation.setdefault(formation, []).append(event.head)

    explained_roles = set()
    for formation, names in heads_by_formation.items():
        sentence = _formation_sentence(formation, names)
        if formation.role not in explained_roles:
            explained_roles.add(formation.role)
            words = ROLE_WORDS[formation.role]
            sentence += f" {capitalised(words.title(1))} {words.habit(1)}."
        yield sentence


def _whole_from(series: Series, event: Event) -> int | None:
    """Returns the first step from which on the head has the whole role at every step."""
    first = None
    for step, roles in zip(series.steps[::-1], series.roles[::-1], strict=True):
        if event.head not in roles.get(event.role, ()):
            break
        first = step
    return first


def _formation_sentence(formation: _Formation, names: list[str]) -> str:
    """Dates half of the rise of the heads' scores, and calls them whole only from when they are."""
    heads, is_one = listed(names), len(names) == 1
    title = ROLE_WORDS[formation.role].title(len(names))
    after, by, whole_from = formation.after_step, formation.by_step, formation.whole_from
    if whole_from is not None and whole_from <= by:
        if after is None or whole_from <= after:
            return f"{heads} {'is' if is_one else 'are'} already {title} at step {whole_from:,}."
        verb = "becomes" if is_one else "become"
        return f"{heads} {verb} {title} between steps {after:,} and {by:,}."
    when = f"by step {by:,}" if after is None else f"between steps {after:,} and {by:,}"
    rise = (
        f"{'reaches half of its' if is_one else 'reach half of their'} highest score above chance"
    )
    if whole_from is None:
        title = ROLE_WORDS[formation.role].title(len(names), partly=True)
        return f"{heads} {'ends' if is_one else 'end'} as {title}, and {rise} {when}."
    return (
        f"{heads} {'is' if is_one else 'are'} {title} from step {whole_from:,}, and {rise} {when}."
    )


def _course(subject: str, values: np.ndarray, steps: tuple[int, ...]) -> str:
    """Says where a metric starts and ends, and between which two steps it changes most."""
    if len(steps) == 1:
        return f"{subject} is {number(values[0])} at step {steps[0]:,}."
    if (values == values[0]).all():
        return f"{subject} is {number(values[0])} at every step."
    text = (
        f"{subject} goes from {number(values[0])} at step {steps[0]:,} to {number(values[-1])} at "
        f"step {steps[-1]:,}"
    )
    if len(steps) > 2:
        largest = int(np.nan_to_num(abs(np.diff(values))).argmax())
        text += f", and changes most between steps {steps[largest]:,} and {steps[largest + 1]:,}"
    return f"{text}."
