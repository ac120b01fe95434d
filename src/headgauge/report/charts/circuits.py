"""Draws the charts of one task's circuit."""

from typing import TYPE_CHECKING

import numpy as np

from headgauge.heads import head_name
from headgauge.report.charts.drawing import BLUE, GREY, as_label, draw_heat_map
from headgauge.report.scale import ColourScale
from headgauge.report.topics.traced_heads import largest_patches
from headgauge.results.results import Sections

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_N_HEADS_BY_POSITION = 16
_MOST_TOKEN_LABELS = 32


def draw_faithfulness(axes: "Axes", results: Sections) -> None:
    """Draws the share of the task that is recovered, against the number of edges kept."""
    assert results.circuit
    points = results.circuit.faithfulness
    n_edges = [point.n_edges for point in points]
    lows = [point.low for point in points]
    highs = [point.high for point in points]
    axes.fill_between(
        n_edges, lows, highs, color=BLUE, alpha=0.15, linewidth=0, label="95% interval"
    )
    axes.plot(n_edges, [point.recovered for point in points], "o-", color=BLUE)
    for level in (0, 1):
        axes.axhline(level, color=GREY, linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="Edges kept", ylabel="Share of the gap recovered")
    ticks = n_edges[:1]
    for size in n_edges:
        if size >= 2 * ticks[-1]:  # Closer labels would touch.
            ticks.append(size)
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
    axes.minorticks_off()
    axes.set_title("Faithfulness")
    axes.legend(loc="lower right")


def draw_positions(axes: "Axes", results: Sections) -> None:
    """Draws the damage of patching each of the leading heads at each position."""
    circuit = results.circuit
    assert circuit and circuit.by_position
    heads = sorted(patch.head for patch in largest_patches(circuit, _N_HEADS_BY_POSITION))
    rows = [circuit.by_position[head.layer][head.number] for head in heads]
    n_positions = max(len(row) for row in rows)
    grid = np.full((len(heads), n_positions), np.nan)
    for index, row in enumerate(rows):
        grid[index, : len(row)] = row
    largest = float(np.nanmax(abs(grid)))
    scale = ColourScale(-largest, largest, knee=largest / 10)
    draw_heat_map(axes, grid, scale, circuit.metric.unit or "Damage")
    head_labels = [as_label(head_name(results.layers, head)) for head in heads]
    axes.set_yticks(range(len(heads)), head_labels)
    if circuit.rows_align and len(circuit.tokens) == n_positions <= _MOST_TOKEN_LABELS:
        token_labels = [as_label(token.strip()[:10]) for token in circuit.tokens]
        axes.set_xticks(range(n_positions), token_labels, rotation=90)
        axes.set_xlabel("Position, by its token in one prompt")
    else:
        axes.set_xlabel("Position")
    axes.set_title("Damage of patching a head at one position")
