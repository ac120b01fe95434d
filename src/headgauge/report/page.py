"""Renders the report as one HTML file that loads nothing from elsewhere."""

import re
from collections.abc import Sequence
from html import escape

from headgauge.report import figures, passages
from headgauge.report.charts import CHARTS_OF_A_MEASURE, available
from headgauge.report.command import command_line, next_commands
from headgauge.report.findings import findings, main_findings, notes
from headgauge.report.page_data import script_data
from headgauge.report.tables import tables
from headgauge.report.topics.comparison import checkpoint_names
from headgauge.report.words import number, task_named
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.results import Sections

_MEASURES_OVER_STEPS = (
    "pattern.induction",
    "pattern.previous_token",
    "delta",
    "probe.dup.delta",
    "likeness",
)


def html(results: Sections) -> str:
    """Returns the text of `report.html`."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("headgauge.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    head_columns = columns(results)
    # The page's script draws the map, and the charts over steps have a section of their own.
    chart_names = [name for name in available(results) if name not in CHARTS_OF_A_MEASURE]
    return templates.get_template("report.html").render(
        results=results,
        run=results.run,
        findings=findings(results),
        main_findings=main_findings(results),
        notes=notes(results),
        tables=tables(results),
        charts={name: figures.svg(results, name) for name in chart_names},
        charts_over_steps=_charts_over_steps(results, head_columns),
        columns=head_columns,
        passages=passages,
        number=number,
        compared_models=checkpoint_names(results) if results.comparison else None,
        task_description=task_named(results.run.task).description,
        first_example=_first_example(results),
        command=command_line(results),
        next_commands=next_commands(results),
        data=script_data(results, head_columns),
    )


def notebook(results: Sections) -> str:
    """Returns the page in a frame of its own, so that its styles and a notebook's stay apart."""
    page = escape(html(results))
    return f'<iframe srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'


def _charts_over_steps(results: Sections, head_columns: Sequence[HeadColumn]) -> dict[str, str]:
    """Returns the SVG of each measure that the page follows through training, by its title."""
    if not results.series:
        return {}
    titles = {column.key: column.title for column in head_columns}
    return {
        titles[key]: figures.svg(results, "series", key)
        for key in _MEASURES_OVER_STEPS
        if key in titles
    }


def _first_example(results: Sections) -> list[str]:
    """Splits the first example into pieces, of which every second one is scored."""
    text = results.run.data.first_example if results.run.data else None
    return re.split("⟦([^⟦⟧]*)⟧", text) if text else []
