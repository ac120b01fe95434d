"""Maps values to colours, so that outliers do not wash out the rest.

The colours stay apart for colour-blind readers.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headgauge.results.columns import HeadColumn

N_SHADES = 9  # On each side of zero: shade -9 is the darkest blue, and 9 the darkest orange.
DIVERGING = (
    *("#053061", "#14508f", "#2166ac", "#3480b9", "#4f9bc7", "#7ab6d6", "#a2cde3", "#c7e0ed"),
    *("#e4eef4", "#f7f7f7", "#fdeedc", "#fedfb4", "#fdc47f", "#f5a551", "#e58a1f", "#cc6f0d"),
    *("#b35806", "#964807", "#6f3307"),
)
# The same for a dark page, on which zero is dark too and large values are bright.
DIVERGING_ON_DARK = (
    *("#c7e6ff", "#9dd0f7", "#74b8ea", "#529fd6", "#3d85b9", "#346d98", "#2f5877", "#2c4558"),
    *("#2a353e", "#292b2e", "#3b332a", "#56422a", "#775429", "#9a6726", "#bf7b22", "#e0921f"),
    *("#f5ad45", "#fdc878", "#ffe3b0"),
)
_FLAT = 1e-6  # Values that differ by no more than this share of their size differ by rounding.


class LegendEntry(NamedTuple):
    """Holds a shade, and the roundest value that has it."""

    shade: int
    value: float

    @property
    def label(self) -> str:
        return f"{self.value:z.10g}"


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
        is_signed = column.is_damage or values.min() < 0
        largest = float(np.abs(values).max())
        if largest <= column.noise_floor:  # Rounding error must not fill the scale.
            return ColourScale(-1, 1, 1) if is_signed else ColourScale(0, 1, None)
        if is_signed:
            knee = max(float(np.median(np.abs(values))), largest * 1e-4, column.noise_floor)
            return ColourScale(-largest, largest, knee)
        # The outliers of a pattern score are the heads with a role, so only weights are clipped.
        clips_outliers = len(values) > 50 and column.from_weights
        low, high = np.quantile(values, [0.02, 0.98] if clips_outliers else [0, 1])
        if column.noise_floor:  # Such a measure is a distance, so its lightest shade means zero.
            low = 0
        return ColourScale(float(low), float(max(high, low * (1 + 100 * _FLAT))), None)

    def shades(self, values: np.ndarray) -> np.ndarray:
        """Returns the shade of each value, as a whole number. NaN stays NaN."""
        return np.clip(self._unclipped_shades(values), self.lowest_shade, N_SHADES)

    def _unclipped_shades(self, values: np.ndarray) -> np.ndarray:
        if self.knee is None:
            shares = (values - self.low) / ((self.high - self.low) or 1)
        else:
            shares = np.arcsinh(values / self.knee) / np.arcsinh(self.high / self.knee)
        return np.round(shares * N_SHADES)

    @property
    def lowest_shade(self) -> int:
        return 0 if self.knee is None else -N_SHADES

    def value_at(self, shade: int) -> float:
        """Returns the value in the middle of a shade."""
        if self.knee is None:
            return self.low + (self.high - self.low) * shade / N_SHADES
        return float(np.sinh(shade / N_SHADES * np.arcsinh(self.high / self.knee)) * self.knee)

    def entry(self, shade: int) -> LegendEntry:
        """Labels a shade. No two shades get the same label, since a label lies in its shade."""
        middle = self.value_at(shade)
        first_place = -math.floor(math.log10(abs(middle) or 1)) - 2
        for places in range(first_place, first_place + 12):
            rounded = round(middle, places)
            if self._unclipped_shades(np.array(rounded)) == shade:
                return LegendEntry(shade, rounded)
        return LegendEntry(shade, middle)

    @property
    def legend(self) -> list[LegendEntry]:
        """Lists the shades that a legend labels, the lowest first."""
        if self.high == self.low:
            return [self.entry(0)]
        return [self.entry(shade) for shade in range(self.lowest_shade, N_SHADES + 1, 3)]


def colour(shade: float) -> str:
    return DIVERGING[int(shade) + N_SHADES]
