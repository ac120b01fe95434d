"""Holds the results of gauges, which change a model's weights and keep its function."""

from dataclasses import dataclass

import numpy as np

from headgauge.results.codec import FrozenResult


@dataclass(frozen=True, kw_only=True, eq=False)
class MeasureShift(FrozenResult):
    """Says what a gauge did to one direction of each head, and to choices that rest on it."""

    drift: float  # 1 - |cos| between a head's direction before and after.
    pair_changed: float  # The share of cases in which another pair of heads is the most alike.
    top_overlap: float  # Of the quarter of heads most like the others, the share that stays in it.


@dataclass(frozen=True, kw_only=True, eq=False)
class Flip(FrozenResult):
    """Says what one kind of gauge, at one scale, does to the output and to measures of weights.

    `direction_drift`, `pair_changed` and `top_overlap` are the `MeasureShift` of the strongest
    direction of `W_O`. `circuit_drift` is the drift of the direction that `W_V W_O` reads most.
    """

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
class FlipExample(FrozenResult):
    """Holds the |cos| between a layer's heads, before and after a value gauge of strength about 1.

    A `direction` is the strongest one of `W_O`, and a `signature` that of `W_V W_O`.
    """

    layer: str
    strength: float
    direction_before: np.ndarray
    direction_after: np.ndarray
    signature_before: np.ndarray
    signature_after: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class GaugeSweep(FrozenResult):
    """Holds the flip experiment, which applies random gauges and sees which measures move."""

    sweep: tuple[Flip, ...]
    draws: int
    layers: tuple[str, ...]
    precision: str  # The dtype of the forward passes behind `output_error`.
    example: FlipExample | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Regauging(FrozenResult):
    """Describes how a model was rewritten to other weights with the same function."""

    kinds: tuple[str, ...]
    layers: tuple[str, ...]
    strength: tuple[float, ...]  # For each of `layers`; NaN for a kind that has none.
    condition: float  # The largest condition number among the matrices applied.
    output_error: float  # The relative change of the output, in the dtype of the stored model.
    dtype: str
    ties: tuple[str, ...] = ()  # Heads whose canonical form is not unique.
    saved_to: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Movement(FrozenResult):
    """Says how far one kind of gauge moves a measure."""

    invariant: bool
    value_change: float  # The largest relative distance between values before and after.
    rank_correlation: float  # The mean of Spearman's correlation between values before and after.
    top_changed: float  # The share of cases in which another entry is the largest.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Invariance(FrozenResult):
    """Holds the result of `check_invariance`. `skipped` has the gauges that the model lacks."""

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
        lines = [self.measure]
        for kind, movement in self.kinds.items():
            verdict = "survives" if movement.invariant else "MOVES"
            lines.append(
                f"{kind}: {verdict}; values change by {movement.value_change:.2g}, "
                f"rank correlation {movement.rank_correlation:.2f}"
            )
        lines += [f"{kind}: not tried. {reason}" for kind, reason in self.skipped.items()]
        return "\n  ".join(lines)
