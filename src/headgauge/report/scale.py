"""A colour scale that survives outliers. Its colours stay apart for colour-blind readers."""

from dataclasses import dataclass

import numpy as np

from headgauge.results.columns import HeadColumn

STEPS = 9
DIVERGING = (
    *("#053061", "#14508f", "#2166ac", "#3480b9", "#4f9bc7", "#7ab6d6", "#a2cde3", "#c7e0ed"),
    *("#e4eef4", "#f7f7f7", "#fdeedc", "#fedfb4", "#fdc47f", "#f5a551", "#e58a1f", "#cc6f0d"),
    *("#b35806", "#964807", "#6f3307"),
)


@dataclass(frozen=True)
class Scale:
    """Signed values are linear near zero and logarithmic beyond; others are linear in a range."""

    low: float
    high: float
    knee: float | None

    @staticmethod
    def of(column: HeadColumn) -> "Scale":
        values = np.concatenate(column.values)
        values = values[np.isfinite(values)]
        if column.is_damage or values.min() < 0:
            top = float(np.abs(values).max()) or 1.0
            return Scale(-top, top, max(float(np.median(np.abs(values))), top * 1e-4))
        many = len(values) > 50 and column.from_weights
        low, high = np.quantile(values, [0.02, 0.98] if many else [0, 1])
        return Scale(float(low), float(high), None)

    def _position(self, values: np.ndarray) -> np.ndarray:
        if self.knee is None:
            return np.clip((values - self.low) / ((self.high - self.low) or 1), 0, 1)
        return np.arcsinh(values / self.knee) / np.arcsinh(self.high / self.knee)

    def steps(self, values: np.ndarray) -> np.ndarray:
        """From -STEPS to STEPS; NaN stays NaN."""
        return np.round(self._position(values) * STEPS)

    def value_at(self, step: int) -> float:
        if self.knee is None:
            return self.low + (self.high - self.low) * step / STEPS
        return float(np.sinh(step / STEPS * np.arcsinh(self.high / self.knee)) * self.knee)

    @property
    def legend(self) -> list[int]:
        return [0, 3, 6, 9] if self.knee is None else [-9, -6, -3, 0, 3, 6, 9]


def colour(step: float) -> str:
    return DIVERGING[int(step) + STEPS]
