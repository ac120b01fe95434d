"""Holds results about which head does which job."""

from dataclasses import dataclass, field

import numpy as np

from headgauge.results.ablation import BeyondMean, GroupEffect, Joint, MetricInfo
from headgauge.results.codec import FrozenResult
from headgauge.results.layers import PerLayer

PATTERN_TITLES = {
    "induction": "Induction",
    "previous_token": "Previous token",
    "duplicate_token": "Duplicate token",
    "sink": "Sink",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Probe(FrozenResult):
    """Holds each head's damage on a probe, which is data with only chosen positions scored.

    `selectivity` is the damage here minus the largest damage on other probes and on plain data.
    """

    description: str
    metric: MetricInfo
    mode: str
    baseline: float
    delta: PerLayer
    low: PerLayer
    high: PerLayer
    selectivity: PerLayer
    n_scored: int
    n_examples: int
    ranking: tuple[str, ...] = field(metadata={"key": "top"})
    n_exact: PerLayer | None = None
    beyond_mean: BeyondMean | None = None  # Where heads were zeroed: of the first few at least.

    def top(self, k: int | None = None) -> list[str]:
        """Returns the names of the `k` most damaging heads."""
        return list(self.ranking[:k])


@dataclass(frozen=True, kw_only=True, eq=False)
class Roles(FrozenResult):
    """Lists the heads that have each role, strongest first.

    A role shows in a head's attention pattern. Where patterns cannot be read, ablation alone gives
    the `induction_candidates`.
    """

    induction: tuple[str, ...] = ()
    previous_token: tuple[str, ...] = ()
    duplicate_token: tuple[str, ...] = ()
    sink: tuple[str, ...] = ()
    induction_candidates: tuple[str, ...] = ()

    def __getitem__(self, role: str) -> tuple[str, ...]:
        return dict(self.items())[role]

    def items(self) -> list[tuple[str, tuple[str, ...]]]:
        """Returns each role with the names of its heads."""
        return list(vars(self).items())


@dataclass(frozen=True, kw_only=True, eq=False)
class RoleGrade(FrozenResult):
    """Holds the 95% interval of each head's score for one role, and the score of chance."""

    chance: float  # The score of a head that attends evenly.
    low: PerLayer
    high: PerLayer
    partly: tuple[str, ...]  # The heads clearly above chance but short of the role, best first.


@dataclass(frozen=True, kw_only=True, eq=False)
class Cover(GroupEffect):
    """Holds the damage of removing a group of heads, beside that of each head alone.

    Attributes:
        singles: The damage of each of `heads` alone, on the same examples.
        excess_low, excess_high: The 95% interval of how far `delta` exceeds the `sum_of_singles`.
        noise_floor: Smaller damages may be rounding error.
    """

    sum_of_singles: float
    excess_low: float
    excess_high: float
    singles: tuple[float, ...] = ()
    noise_floor: float = 0.0

    @property
    def backs_up(self) -> bool:
        """Says whether the group's damage is clearly above both zero and the `sum_of_singles`.

        It must also pass each of the `singles`, since a head whose removal helps lowers their sum.
        Only a mode that keeps the heads' constant output lets this speak of their work.
        """
        is_clear = self.excess_low > self.noise_floor and self.low > self.noise_floor
        return is_clear and all(self.delta > single for single in self.singles)


@dataclass(frozen=True, kw_only=True, eq=False)
class Backup(Cover):
    """Holds the damage of removing a group of heads that attend alike."""

    attention: float  # The likeness of the two heads whose attention is least alike.
    output: float  # The cosine between the outputs of two heads, averaged over all pairs.


@dataclass(frozen=True, kw_only=True, eq=False)
class Redundancy(FrozenResult):
    """Says how alike each head's attention is to that of the `nearest` other head, up to 1."""

    likeness: PerLayer
    nearest: dict[str, str]
    groups: tuple[Backup, ...]
    n_examples: int  # The number of examples on which the groups were removed.
    mode: str | None = None  # How they were removed. In older results, as in `ablation`.


@dataclass(frozen=True, kw_only=True, eq=False)
class RoleEvidence(FrozenResult):
    """Holds the damage on `probe` when the heads of one role are removed together."""

    probe: str
    joint: Joint
    mode: str | None = None  # How they were removed. In older results, as in the probe.
    cover: Cover | None = None  # The same group, set against its heads one at a time.


@dataclass(frozen=True, kw_only=True, eq=False)
class PatternExample(FrozenResult):
    """Holds one layer's attention on one input, as `[head][row][column]`, to two decimals."""

    layer: str
    caption: str
    weights: np.ndarray
    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
