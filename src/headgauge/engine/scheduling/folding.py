"""Goes through the steps of some work in one process, and takes it up again after a kill."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from headgauge.engine.scheduling.journal import Journal
from headgauge.progress import progress_bar

State = TypeVar("State")
Step = TypeVar("Step")
_SECONDS_BETWEEN_SAVES = 2


def folded(
    fold: Callable[[State, Step], State],
    steps: Sequence[Step],
    state: State,
    *,
    label: str,
    journal: Journal,
    key: str,
    classes: Sequence[type] = (),
) -> State:
    """Returns the state after `fold(state, step)` for each step, and shows progress as `label`.

    The state is kept in the journal now and then, under the label and a `key` that names all else
    that it depends on. It may hold tensors, plain values and objects of `classes`.
    """
    key = f"{label} {key}"
    n_done, state = journal.load(key, classes) or (0, state)
    saved_at = time.monotonic()
    with progress_bar(label, len(steps) - n_done) as advance:
        for step in steps[n_done:]:
            state = fold(state, step)
            n_done += 1
            if n_done == len(steps) or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                journal.store(key, (n_done, state))
                saved_at = time.monotonic()
            advance(1)
    return state
