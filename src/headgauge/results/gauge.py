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
