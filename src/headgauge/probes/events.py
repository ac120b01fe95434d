"""Finds when, in the course of training, each head took on its role."""

from collections.abc import Sequence

import numpy as np

from headgauge.heads import parse_heads
from headgauge.results.layers import value_of
from headgauge.results.results import Sections
from headgauge.results.series import Event


def events(steps: Sequence[int], audits: Sequence[Sections]) -> tuple[Event, ...]:
    """Dates each role that a head holds at the last step, in whole or in part, earliest first."""
    last = audits[-1]
    if not last.roles:
        return ()
    roles = [role for role, _ in last.roles.items() if role != "sink"]
    dated = [_dated(steps, audits, role, head) for role in roles for head in _holders(last, role)]
    return tuple(sorted(dated, key=lambda event: event.by_step))


def _dated(steps: Sequence[int], audits: Sequence[Sections], role: str, head: str) -> Event:
    """Returns the steps between which a head took on a role.

    That is after the last step at which it showed nothing of the role, and by the first at which
    its score has made half of its rise above chance. The loss falls with that rise, and often long
    before the score passes the mark for a whole role.
    """
    lacking = [i for i, audit in enumerate(audits) if head not in _holders(audit, role)]
    last_lacking = lacking[-1] if lacking else -1
    first_holding = last_lacking + 1
    rises = np.array([_rise_above_chance(audit, role, head) for audit in audits[first_holding:]])
    halfway = first_holding + int(np.argmax(rises >= rises.max() / 2))
    after_step = None if halfway == 0 else steps[max(last_lacking, 0)]
    return Event(head=head, role=role, after_step=after_step, by_step=steps[halfway])


def _holders(audit: Sections, role: str) -> tuple[str, ...]:
    """Returns the heads that have a role, and then those that have partly formed it."""
    wholly = audit.roles[role] if audit.roles else ()
    grade = (audit.role_grades or {}).get(role)
    return wholly + grade.partly if grade else wholly


def _rise_above_chance(audit: Sections, role: str, head: str) -> float:
    if not audit.patterns or not audit.role_grades or role not in audit.patterns:
        return 1.0  # A role that ablation alone found has no score, so it counts as fully formed.
    score = value_of(audit.patterns[role], parse_heads(audit.layers, head)[0])
    return score - audit.role_grades[role].chance
