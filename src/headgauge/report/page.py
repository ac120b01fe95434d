"""The report: one HTML file that loads nothing."""

import html as markup
import re
from typing import Any

import numpy as np

from headgauge.heads import Head
from headgauge.report import figures, passages
from headgauge.report.charts import available
from headgauge.report.command import command_line, follow_up, next_commands
from headgauge.report.findings import findings, main_findings, notes
from headgauge.report.scale import DIVERGING, Scale
from headgauge.report.tables import tables
from headgauge.report.terms import meaning
from headgauge.report.topics.weights import checkpoint_names
from headgauge.report.words import TASKS, decimals, number
from headgauge.results.codec import encode
from headgauge.results.columns import HeadColumn, columns, roles_by_head
from headgauge.results.results import Sections

_OVER_STEPS = (
    "pattern.induction",
    "pattern.previous_token",
    "delta",
    "probe.dup.delta",
    "likeness",
)


def html(results: Sections) -> str:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("headgauge.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    measured = columns(results)
    charts = {
        name: figures.svg(results, name)
        for name in available(results)
        if name not in ("map", "series")
    }
    courses = [c for key in _OVER_STEPS for c in measured if results.series and c.key == key]
    return templates.get_template("report.html").render(
        results=results,
        run=results.run,
        findings=findings(results),
        main_findings=main_findings(results),
        notes=notes(results),
        courses={column.title: figures.svg(results, "series", column.key) for column in courses},
        passages=passages,
        number=number,
        names=results.comparison and checkpoint_names(results),
        next_commands=next_commands(results),
        task=TASKS.get(results.run.task, results.run.task),
        first_example=_first_example(results),
        tables=tables(results),
        charts=charts,
        columns=measured,
        command=command_line(results),
        data=_for_script(results, measured),
    )


def notebook(results: Sections) -> str:
    """In a frame of its own, so that its styles and the notebook's stay apart."""
    page = markup.escape(html(results))
    return f'<iframe srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'


def _first_example(results: Sections) -> list[str]:
    """Its pieces, of which every second one is scored."""
    text = results.run.data and results.run.data.first_example
    return re.split("⟦([^⟦⟧]*)⟧", text) if text else []


def _written(column: HeadColumn) -> list[list[list[str]]]:
    """For each head, its value and the ends of its interval, rounded as the findings round them."""

    def cell(i: int, h: int) -> list[str]:
        ends = [own[i][h] for own in (column.low, column.high) if own and np.isfinite(own[i][h])]
        places = decimals(*ends) if len(ends) == 2 else None
        return [number(value, places) for value in (column.values[i][h], *ends)]

    return [[cell(i, h) for h in range(len(row))] for i, row in enumerate(column.values)]


def _for_script(results: Sections, measured: list[HeadColumn]) -> dict[str, Any]:
    def described(column: HeadColumn) -> dict[str, Any]:
        scale = Scale.of(column)
        return {
            "title": column.title,
            "unit": column.unit,
            "movedBy": column.moved_by,
            "meaning": meaning(column.key),
            "values": encode(column.values),
            "written": _written(column),
            "exact": encode(column.n_exact),
            "steps": encode([scale.steps(row) for row in column.values]),
            "noisy": [
                [h for h in range(len(row)) if column.within_noise(Head(i, h))]
                for i, row in enumerate(column.values)
            ],
            "legend": [(step, scale.value_at(step)) for step in scale.legend],
            "logarithmic": scale.knee is not None,
        }

    return {
        "layers": [
            {"name": x.name, "removed": x.removed, "size": x.n_heads} for x in results.layers
        ],
        "columns": [described(column) for column in measured],
        "colours": DIVERGING,
        "roles": roles_by_head(results.roles.items() if results.roles else ()),
        "partly": roles_by_head(
            (role, own.partly) for role, own in (results.role_grades or {}).items()
        ),
        "nearest": results.redundancy.nearest if results.redundancy else {},
        "explained": [*(results.explanations or ())],
        "commands": {name: follow_up(results, name, "HEAD") for name in ("explain", "trace")},
        "edges": [
            [
                e.source,
                e.target,
                e.input,
                e.best,
                e.delta is not None,
                number(e.best, decimals(e.low, e.high)),
            ]
            for e in (results.circuit.edges if results.circuit else ())
            if np.isfinite(e.best)
        ],
        "pruned": results.pruning.removed if results.pruning else (),
        "matches": {m.a: m.b for m in results.comparison.matches} if results.comparison else {},
        "examples": encode(results.ablation.n) if results.ablation else None,
        "patterns": {
            example.layer: encode(example)
            | {"weights": np.nan_to_num(example.weights * 100).round().astype(int).tolist()}
            for example in results.pattern_examples or ()
        },
    }
