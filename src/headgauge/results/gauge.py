"""Results of changing the weights without changing the function."""

from dataclasses import dataclass

import numpy as np

from headgauge.results.codec import Record


@dataclass(frozen=True, kw_only=True, eq=False)
class MeasureShift(Record):
    """What a gauge did to one direction per head, and to the decisions drawn from it."""

    drift: float  # 1 - |cos| between before and after.
    pair_changed: float  # Share of cases with another most alike pair.
    top_overlap: float  # Share kept of the quarter of heads most like the others.


@dataclass(frozen=True, kw_only=True, eq=False)
class Flip(Record):
    """One kind of gauge at one scale. The last two fractions are for the direction of `W_O`."""

    kind: str
    scale: float
    strength: float
    output_error: float
    direction_drift: float
    circuit_drift: float
    pair_changed: float
    top_overlap: float
    by_measure: dict[str, MeasureShift]


@dataclass(frozen=True, kw_only=True, eq=False)
class FlipExample(Record):
    """One layer's |cos| matrices around one value gauge of strength about 1."""

    layer: str
    strength: float
    direction_before: np.ndarray
    direction_after: np.ndarray
    signature_before: np.ndarray
    signature_after: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class GaugeSweep(Record):
    sweep: tuple[Flip, ...]
    draws: int
    layers: tuple[str, ...]
    precision: str  # Of the forward passes behind `output_error`.
    example: FlipExample | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Regauging(Record):
    """A model rewritten to other weights with the same function."""

    kinds: tuple[str, ...]
    layers: tuple[str, ...]
    strength: tuple[float, ...]  # For each of `layers`; NaN for a kind that has none.
    condition: float  # The largest condition number among the matrices applied.
    output_error: float  # Relative, of the model as it is stored.
    dtype: str
    ties: tuple[str, ...] = ()  # Heads whose canonical form is not unique.
    saved_to: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Movement(Record):
    """How far one kind of gauge moves a measure."""

    invariant: bool
    value_change: float  # The largest relative distance between values before and after.
    rank_correlation: float  # Spearman's, between the values before and after; the mean.
    top_changed: float  # Share of cases in which another entry is the largest.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Invariance(Record):
    """What `check_invariance` returns. `skipped` gives the kinds that the model does not have."""

    measure: str
    kinds: dict[str, Movement]
    skipped: dict[str, str]
    tolerance: float

    @property
    def invariant(self) -> bool:
        return all(movement.invariant for movement in self.kinds.values())

    def __getitem__(self, kind: str) -> Movement:
        return self.kinds[kind]

    def __repr__(self) -> str:
        lines = [
            f"{kind}: {'survives' if m.invariant else 'MOVES'}; values change by "
            f"{m.value_change:.2g}, rank correlation {m.rank_correlation:.2f}"
            for kind, m in self.kinds.items()
        ]
        skipped = [f"{kind}: not tried. {why}" for kind, why in self.skipped.items()]
        return "\n  ".join([self.measure, *lines, *skipped])
