"""Puts charts into Matplotlib figures, and saves those for the page and for papers."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from headgauge.errors import HeadgaugeError, check_choice
from headgauge.report.charts import CHARTS_OF_A_MEASURE, available
from headgauge.report.charts.drawing import BLUE, GREY, ORANGE, as_label
from headgauge.report.saving import FIGURE_MARK
from headgauge.report.words import last_characters
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.results import Sections
from headgauge.spelling import option

if TYPE_CHECKING:
    from matplotlib.axes import Axes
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
_PAGE_COLOURS = {
    "#ffffff": "var(--paper)",
    "#000000": "var(--ink)",
    GREY: "var(--muted)",
    BLUE: "var(--blue)",
    ORANGE: "var(--orange)",
}


@contextmanager
def _styled(salt: str) -> Iterator[None]:
    """Applies the report's style. The `salt` keeps the ids of two SVGs on one page apart."""
    import matplotlib

    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": salt}):
        yield


def figure(
    results: Sections, name: str | None = None, measure: str | None = None, axes: Any = None
) -> "Figure":
    """Draws the chart `name` on `axes`, or on a new figure, and returns that figure."""
    from matplotlib.figure import Figure

    charts = available(results)
    if not charts:
        raise HeadgaugeError("These results have nothing to plot.")
    if not name:
        suitable = [chart for chart in charts if not measure or chart in CHARTS_OF_A_MEASURE]
        name = suitable[0] if suitable else "map"
    check_choice("figure", name, charts)
    if measure and name not in CHARTS_OF_A_MEASURE:
        raise HeadgaugeError(
            f"The figure {name!r} takes no {option('measure')}; only a map or a series does. Leave "
            "out the measure, or the figure's name."
        )
    with _styled(name):
        axes = axes or Figure(figsize=(4.8, 3.7), layout="constrained").subplots()
        if name in CHARTS_OF_A_MEASURE:
            charts[name](axes, results, _column(results, measure))
        else:
            charts[name](axes, results)
        _name_model_under_title(axes, results.run.model)
    return axes.figure


def _name_model_under_title(axes: "Axes", model: str) -> None:
    axes.set_title(axes.get_title(), pad=15)
    axes.annotate(
        as_label(last_characters(model, 60)),
        xy=(0.5, 1),
        xycoords="axes fraction",
        xytext=(0, 4),
        textcoords="offset points",
        ha="center",
        color=GREY,
        fontsize=8,
    )


def _column(results: Sections, measure: str | None) -> HeadColumn:
    """Returns the column of `measure`, or the main one. A pattern score needs no prefix."""
    head_columns = columns(results)
    if not measure:
        return head_columns[0]
    column_by_key = {column.key: column for column in head_columns}
    key = f"pattern.{measure}" if f"pattern.{measure}" in column_by_key else measure
    check_choice("measure", key, column_by_key)
    return column_by_key[key]


def svg(results: Sections, name: str, measure: str | None = None) -> str:
    """Returns a chart as an `<svg>` element, which can stand inside a page."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with _styled(name + (measure or "")), warnings.catch_warnings():
        # A glyph that Matplotlib's font lacks does no harm, since the browser draws the text.
        warnings.filterwarnings("ignore", "Glyph")
        figure(results, name, measure).savefig(text, format="svg", metadata=no_metadata)
    element = "<svg" + text.getvalue().partition("<svg")[2]
    return re.sub(r"<[^<>]*>", _in_the_pages_colours, element)


def _in_the_pages_colours(tag: re.Match[str]) -> str:
    """Names a tag's colours by the variables of the page, so that they follow its theme."""
    return re.sub("#[0-9a-f]{6}\\b", lambda colour: _PAGE_COLOURS.get(colour[0], colour[0]), tag[0])


def figure_files(results: Sections, extension: str) -> dict[str, bytes]:
    """Returns the content of a file for every chart of the results, by the file's name."""
    check_choice("figure format", extension, ("png", "svg", "pdf"))
    contents = {}
    for name in available(results):
        file = io.BytesIO()
        with _styled(name):
            chart = figure(results, name)
            chart.savefig(file, format=extension, dpi=300, metadata={"Creator": FIGURE_MARK})
        contents[f"{name}.{extension}"] = file.getvalue()
    return contents
