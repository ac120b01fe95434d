"""Holds results over the checkpoints of a training run."""

from dataclasses import dataclass, field

import numpy as np

from headgauge.results.codec import STORE_NONE, FrozenResult
from headgauge.results.layers import PerLayer


@dataclass(frozen=True, kw_only=True, eq=False)
class Event(FrozenResult):
    """Says that a head took on a role between `after_step` and `by_step`.

    `after_step` is None if the head had the role at the first checkpoint.
    """

    head: str
    role: str
    after_step: int | None = field(metadata=STORE_NONE)
    by_step: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Series(FrozenResult):
    """Holds the results at each checkpoint, in the order of their training steps.

    `measures` has the columns of `heads.csv`, each as `[step][layer][head]`.
    """

    steps: tuple[int, ...]
    checkpoints: tuple[str, ...]
    measures: dict[str, tuple[PerLayer, ...]]
    baseline: np.ndarray
    probe_baselines: dict[str, np.ndarray]
    roles: tuple[dict[str, tuple[str, ...]], ...]  # The heads of each role, at each step.
    events: tuple[Event, ...]
    last: dict[str, str]  # The `model` and the options that open the last checkpoint.
    skipped: dict[str, str]  # The checkpoints that were left out, with the reason.
