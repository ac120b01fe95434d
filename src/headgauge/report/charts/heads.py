"""Draws measures of the heads: as a map, over the steps of training, and by probe."""

from typing import TYPE_CHECKING

import numpy as np

from headgauge.heads import head_name, parse_heads
from headgauge.report.charts.drawing import GREY, as_label, draw_heat_map, layer_ticks
from headgauge.report.scale import ColourScale
from headgauge.report.words import metric_name, task_named
from headgauge.results.columns import HeadColumn
from headgauge.results.layers import measured, ranked, value_of
from headgauge.results.results import Sections

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_N_HEADS_OVER_STEPS = 6
_MOST_HEADS_BY_PROBE = 24


def draw_map(axes: "Axes", results: Sections, column: HeadColumn) -> None:
    """Draws one measure by layer and head, with a dot on each value that is within noise."""
    n_heads = max(len(row) for row in column.values)
    grid = np.full((len(column.values), n_heads), np.nan)
    for layer, row in enumerate(column.values):
        grid[layer, : len(row)] = row
    draw_heat_map(axes, grid, ColourScale.of(column), column.unit or "score")
    axes.set_yticks(*layer_ticks([layer.name for layer in results.layers]))
    axes.set_xticks(range(0, n_heads, 1 + n_heads // 17))
    x_label = "Head"
    noisy_heads = [head for head in measured(column.values) if column.within_noise(head)]
    if noisy_heads:
        layers, numbers = zip(*noisy_heads, strict=True)
        dot_area = min(12, 250 / max(grid.shape))
        axes.scatter(numbers, layers, s=dot_area, c="k", marker=".", linewidths=0)
        x_label += " (a dot marks a value within noise)"
    axes.set(xlabel=x_label, ylabel="Layer", title=as_label(column.title))


def draw_series(axes: "Axes", results: Sections, column: HeadColumn) -> None:
    """Draws one measure over the steps of training, for the heads that end highest."""
    assert results.series
    series = results.series
    for head in ranked(column.values)[:_N_HEADS_OVER_STEPS]:
        values = [value_of(at_step, head) for at_step in series.measures[column.key]]
        axes.plot(series.steps, values, ".-", label=as_label(head_name(results.layers, head)))
    if column.chance:
        axes.axhline(column.chance, color=GREY, linestyle=":", linewidth=1, label="chance")
    axes.set(xlabel="Step", ylabel=column.unit, title=as_label(column.title))
    name, intact_values = intact_metric(results, column)
    if np.isfinite(intact_values).any():
        right_axes = axes.twinx()
        right_axes.plot(series.steps, intact_values, "--", color="k", linewidth=1)
        right_axes.set_ylabel(as_label(f"{name} (dashed)"))
        right_axes.spines.right.set_visible(True)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, columnspacing=1)


def intact_metric(results: Sections, column: HeadColumn) -> tuple[str, np.ndarray]:
    """Returns the name and the course of the intact model's metric on the data of `column`."""
    assert results.series
    series = results.series
    if column.key.startswith(("pattern.", "probe.dup.")) and "dup" in series.probe_baselines:
        return "loss on repeats", series.probe_baselines["dup"]
    if not results.ablation:
        return "", series.baseline
    return metric_name(results.ablation.metric.name, task_named(results.run.task)), series.baseline


def draw_probes(axes: "Axes", results: Sections) -> None:
    """Draws the damage on each probe, for the heads that lead a probe or have a role."""
    probes = {name: probe for name, probe in (results.probes or {}).items() if probe.ranking}
    names = [name for probe in probes.values() for name in probe.top(3)]
    if results.roles:
        for role, role_heads in results.roles.items():
            if role != "sink":
                names += role_heads[:5]
    heads = sorted(parse_heads(results.layers, names)[:_MOST_HEADS_BY_PROBE])
    grid = np.array([[value_of(probe.delta, head) for head in heads] for probe in probes.values()])
    largest = float(np.nanmax(np.abs(grid))) or 1.0
    draw_heat_map(axes, grid, ColourScale(-largest, largest, knee=largest / 30), "Damage")
    labels = [as_label(head_name(results.layers, head)) for head in heads]
    axes.set_xticks(range(len(heads)), labels, rotation=90)
    axes.set_yticks(range(len(probes)), [as_label(name[:16]) for name in probes])
    axes.set_title("Damage on each probe")
