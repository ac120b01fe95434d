"""Holds the colours, labels and heat maps that several charts share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headgauge.progress import printable
from headgauge.report.scale import DIVERGING, N_SHADES, ColourScale

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#6b6b6b"
_MOST_LAYER_LABELS = 19


def as_label(text: str) -> str:
    """Returns a user's text on one line, and so that Matplotlib does not read it as a formula."""
    return printable(text).replace("\n", " ").replace("$", r"\$")


def layer_ticks(names: Sequence[str]) -> tuple[range, list[str]]:
    """Returns the positions and labels of ticks for layers, thinned out if there are many."""
    positions = range(0, len(names), 1 + len(names) // _MOST_LAYER_LABELS)
    return positions, [as_label(names[position]) for position in positions]


def draw_heat_map(axes: Any, grid: np.ndarray, scale: ColourScale, label: str) -> None:
    """Draws `grid` in the shades of `scale`, with a colour bar. A cell that is NaN is grey."""
    from matplotlib.colors import ListedColormap

    lowest_shade = scale.lowest_shade
    colours = ListedColormap(DIVERGING[lowest_shade + N_SHADES :]).with_extremes(bad="#cccccc")
    image = axes.imshow(
        scale.shades(grid),
        cmap=colours,
        aspect="auto",
        interpolation="none",
        vmin=lowest_shade - 0.5,
        vmax=N_SHADES + 0.5,
    )
    spacing = "linear" if scale.knee is None else f"logarithmic beyond ±{scale.knee:.1g}"
    colour_bar = axes.figure.colorbar(image, ax=axes, label=as_label(f"{label}; {spacing}"))
    legend = scale.legend
    colour_bar.set_ticks(
        [entry.shade for entry in legend], labels=[entry.label for entry in legend]
    )
