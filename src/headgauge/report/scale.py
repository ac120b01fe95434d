"""Maps values to colours, so that outliers do not wash out the rest.

The colours stay apart for colour-blind readers.
"""

from dataclasses import dataclass

import numpy as np

from headgauge.results.columns import HeadColumn

N_SHADES = 9  # On each side of zero: shade -9 is the darkest blue, and 9 the darkest orange.
DIVERGING = (
    *("#053061", "#14508f", "#2166ac", "#3480b9", "#4f9bc7", "#7ab6d6", "#a2cde3", "#c7e0ed"),
    *("#e4eef4", "#f7f7f7", "#fdeedc", "#fedfb4", "#fdc47f", "#f5a551", "#e58a1f", "#cc6f0d"),
    *("#b35806", "#964807", "#6f3307"),
)


@dataclass(frozen=True)
class ColourScale:
    """Maps values between `low` and `high` to shades.

    With a `knee`, the scale is symmetric about zero: linear up to the knee, and logarithmic beyond.
    Without one, it is linear and uses only the shades from 0 up.
    """

    low: float
    high: float
    knee: float | None

    @staticmethod
    def of(column: HeadColumn) -> "ColourScale":
        """Returns the scale that suits a column: symmetric if its values can have either sign."""
        values = np.concatenate(column.values)
        values = values[np.isfinite(values)]
        if column.is_damage or values.min() < 0:
            largest = float(np.abs(values).max()) or 1.0
            knee = max(float(np.median(np.abs(values))), largest * 1e-4)
            return ColourScale(-largest, largest, knee)
        # The outliers of a pattern score are the heads with a role, so only weights are clipped.
        clips_outliers = len(values) > 50 and column.from_weights
        low, high = np.quantile(values, [0.02, 0.98] if clips_outliers else [0, 1])
        return ColourScale(float(low), float(high), None)

    def shades(self, values: np.ndarray) -> np.ndarray:
        """Returns the shade of each value, as a whole number. NaN stays NaN."""
        if self.knee is None:
            shares = np.clip((values - self.low) / ((self.high - self.low) or 1), 0, 1)
        else:
            shares = np.arcsinh(values / self.knee) / np.arcsinh(self.high / self.knee)
        return np.round(shares * N_SHADES)

    def value_at(self, shade: int) -> float:
        """Returns the value in the middle of a shade."""
        if self.knee is None:
            return self.low + (self.high - self.low) * shade / N_SHADES
        return float(np.sinh(shade / N_SHADES * np.arcsinh(self.high / self.knee)) * self.knee)

    @property
    def legend_shades(self) -> list[int]:
        """Lists the shades that a legend labels, the lowest first."""
        return [0, 3, 6, 9] if self.knee is None else [-9, -6, -3, 0, 3, 6, 9]


def colour(shade: float) -> str:
    return DIVERGING[int(shade) + N_SHADES]
