"""Renders the report as one HTML file that loads nothing from elsewhere."""

import re
from html import escape

from markupsafe import Markup

from headgauge.report import figures, passages
from headgauge.report.charts import CHARTS_OF_A_MEASURE, available
from headgauge.report.command import command_line, next_commands
from headgauge.report.findings import findings, first_sight, main_findings, notes
from headgauge.report.page_data import script_data
from headgauge.report.scale import DIVERGING, DIVERGING_ON_DARK
from headgauge.report.tables import tables
from headgauge.report.tables.table import GAP
from headgauge.report.terms import group_of
from headgauge.report.topics.comparison import checkpoint_names
from headgauge.report.words import REST_CLOSES, REST_OPENS, lists_kept_whole, number, task_named
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.results import Sections

_SHORTENED_LIST = re.compile(f" (and \\d+ more){REST_OPENS}([^{REST_CLOSES}]*){REST_CLOSES}")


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
    templates.policies["json.dumps_kwargs"] = {}  # By default, keys are sorted.
    templates.filters["openable"] = _with_openable_lists
    head_columns = columns(results)
    menu: dict[str, list[HeadColumn]] = {}
    for column in sorted(head_columns, key=lambda column: column.can_mislead):
        menu.setdefault(group_of(column), []).append(column)
    with lists_kept_whole():
        texts = {
            "findings": findings(results),
            "main_findings": main_findings(results),
            "first_sight": first_sight(results),
            "tables": tables(results),
        }
    # The page's scripts draw the map and the course of training.
    chart_names = [name for name in available(results) if name not in CHARTS_OF_A_MEASURE]
    return templates.get_template("report.html").render(
        **texts,
        results=results,
        run=results.run,
        notes=notes(results),
        charts={name: figures.svg(results, name) for name in chart_names},
        menu=menu,
        shades=list(zip(DIVERGING, DIVERGING_ON_DARK, strict=True)),
        gap=GAP,
        passages=passages,
        number=number,
        compared_models=checkpoint_names(results) if results.comparison else None,
        task_description=task_named(results.run.task).description,
        first_example=_first_example(results),
        command=command_line(results),
        next_commands=next_commands(results),
        data=script_data(results, head_columns),
    )


def _with_openable_lists(text: str) -> Markup:
    """Escapes `text`, and makes each "and 3 more" in it a button that shows those three."""
    button = r'<span class="rest"> <button type="button">\1</button><span hidden>, \2</span></span>'
    return Markup(_SHORTENED_LIST.sub(button, escape(text)))


def notebook(results: Sections) -> str:
    """Returns the page in a frame of its own, so that its styles and a notebook's stay apart."""
    page = escape(html(results))
    return f'<iframe srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'


def _first_example(results: Sections) -> list[str]:
    """Splits the first example into pieces, of which every second one is scored."""
    text = results.run.data.first_example if results.run.data else None
    return re.split("⟦([^⟦⟧]*)⟧", text) if text else []
