"""Charts as figures, for the page and for papers."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headgauge.errors import HeadgaugeError, check_choice
from headgauge.files import replacing
from headgauge.report.charts import GREY, as_text, available
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.results import Sections
from headgauge.spelling import option

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}
_OF_A_MEASURE = ("series", "map")


@contextmanager
def _styled(name: str) -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}):
        yield


def figure(
    results: Sections, name: str | None = None, measure: str | None = None, axes: Any = None
) -> "Figure":
    from matplotlib.figure import Figure

    charts = available(results)
    if not charts:
        raise HeadgaugeError("These results have nothing to plot.")
    name = name or next((own for own in charts if not measure or own in _OF_A_MEASURE), "map")
    check_choice("figure", name, charts)
    if measure and name not in _OF_A_MEASURE:
        raise HeadgaugeError(f"Only a map or a series takes a {option('measure')}.")
    with _styled(name):
        axes = axes or Figure(figsize=(4.8, 3.7), layout="constrained").subplots()
        charts[name](axes, results, *([_column(results, measure)] if name in _OF_A_MEASURE else []))
        model = results.run.model
        axes.set_title(axes.get_title(), pad=15)
        place: Any = {"xycoords": "axes fraction", "xytext": (0, 4), "textcoords": "offset points"}
        shown = as_text("…" * (len(model) > 60) + model[-60:])
        axes.annotate(shown, (0.5, 1), ha="center", color=GREY, fontsize=8, **place)
    return axes.figure


def _column(results: Sections, measure: str | None) -> HeadColumn:
    """A pattern score may be named without its prefix."""
    every = {column.key: column for column in columns(results)}
    key = f"pattern.{measure}" if f"pattern.{measure}" in every else measure or next(iter(every))
    check_choice("measure", key, every)
    return every[key]


def svg(results: Sections, name: str, measure: str | None = None) -> str:
    text = io.StringIO()
    with _styled(name + (measure or "")), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph"
        )  # The browser draws the text, with its own fonts.
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure(results, name, measure).savefig(text, format="svg", metadata=nothing)
    return "<svg" + text.getvalue().partition("<svg")[2]


def save_figures(results: Sections, folder: Path, extension: str) -> list[Path]:
    check_choice("figure format", extension, ("png", "svg", "pdf"))
    paths = {name: folder / f"{name}.{extension}" for name in available(results)}
    for name, path in paths.items():
        with _styled(name), replacing(path) as draft:
            figure(results, name).savefig(draft, dpi=300)
    return list(paths.values())
