"""The summary in a terminal: at most 80 columns, and plain text in a pipe."""

from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from headgauge.heads import Head
from headgauge.progress import printable
from headgauge.report.command import next_commands
from headgauge.report.findings import findings, notes, summary
from headgauge.report.scale import Scale, colour
from headgauge.report.tables import Table, tables
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.results import Sections
from headgauge.spelling import flag

WIDTH = 80


def console() -> Console:
    width = min(Console().width, WIDTH)
    return Console(width=width, markup=False, emoji=False, highlight=False)


def show(results: Sections, *, verbose: bool = False, report: Path | None = None) -> None:
    """The findings first, and at the end what to do next. Lines to paste are never wrapped."""
    out, run = console(), results.run
    step = f", step {run.step:,}" if run.step is not None and not results.series else ""
    data = f", on {run.data.description}" if run.data else ""
    out.print(printable(f"\nFindings: {run.command} of {run.model}{step}{data}\n"), style="bold")
    bullets = Grid.grid(padding=(0, 1))
    bullets.add_column(style="bold")
    bullets.add_column()
    bullets.add_column(overflow="fold")
    topics = (findings if verbose else summary)(results) | {"Notes": notes(results)}
    for topic, sentences in topics.items():
        for place, sentence in enumerate(sentences):
            style = "red" if topic == "Beware" else None
            bullets.add_row("" if place else topic, "-", Text(printable(sentence)), style=style)
    out.print(bullets)
    if verbose:
        measured = columns(results)
        if measured and measured[0].is_damage:
            _heat_map(out, results, measured[0])
        for table in tables(results).values():
            show_table(out, table)
    lines, made = [""], results.pruning or results.regauging
    lines += [f"Model: {made.saved_to}"] if made and made.saved_to else []
    lines += [f"Report: {report}"] if report else []
    lines += [] if verbose else [f"{flag('verbose')} prints the tables too."]
    if commands := next_commands(results):
        lines += ["", "Next:", *(f"  {line}" for line in commands.values())]
    if results.pruning and results.pruning.load_lines:
        lines += ["", "To load the model:", "", *results.pruning.load_lines]
    print(printable("\n".join(lines)))


def show_table(out: Console, table: Table) -> None:
    out.print(printable(f"\n{table.title}"), style="bold")
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, name in enumerate(table.header):
        numeric = any(row[at].lstrip("+-")[:1].isdigit() for row in table.rows)
        grid.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    out.print(grid)


def _heat_map(out: Console, results: Sections, column: HeadColumn) -> None:
    """Each cell is a digit for the size of the damage, so that it reads without colour too."""
    scale, layers = Scale.of(column), results.layers
    margin = max(len(layer.name) for layer in layers) + 1
    n_heads = max(layer.n_heads for layer in layers)
    width = 3 if margin + 3 * n_heads <= out.width else 2
    at_once = (out.width - margin) // width

    def cell(step: float, noisy: bool = False) -> Text:
        if np.isnan(step):
            return Text(" " * width)
        text = "." if not step else f"{int(step)}"
        ink = "white" if abs(step) > 5 else "black"
        return Text(text.rjust(width), f"{'dim ' * noisy}{ink} on {colour(step)}")

    out.print(printable(f"\n{column.title} by layer and head"), style="bold")
    for first in range(0, n_heads, at_once):
        numbers = range(first, min(first + at_once, n_heads))
        every = 1 if width == 3 or n_heads <= 10 else 4
        labels = (f"{h:>{width}}" if h % every == 0 else " " * width for h in numbers)
        out.print(" " * margin + "".join(labels))
        for i, layer in enumerate(layers):
            steps = scale.steps(column.values[i])
            if np.isfinite(steps).any():
                cells = (
                    cell(steps[h], column.within_noise(Head(i, h)))
                    for h in numbers
                    if h < len(steps)
                )
                out.print(Text.assemble(printable(layer.name).ljust(margin), *cells))
    legend = [Text.assemble(cell(s), f" = {scale.value_at(s):.2g}  ") for s in (-3, 1, 3, 6, 9)]
    out.print(Text.assemble(*legend, column.unit))
