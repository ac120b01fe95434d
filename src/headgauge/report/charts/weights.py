"""Draws the charts on the weights: their measures, gauges, and the comparison of two models."""

from typing import TYPE_CHECKING

import numpy as np

from headgauge.heads import parse_head
from headgauge.report.charts.drawing import BLUE, GREY, ORANGE, as_label, layer_ticks
from headgauge.report.correlations import correlations_with_damage
from headgauge.report.scale import ColourScale
from headgauge.results.columns import work_column
from headgauge.results.layers import measured
from headgauge.results.results import Sections

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _label_layers_on_x_axis(axes: "Axes", results: Sections) -> None:
    names = [layer.name for layer in results.layers]
    positions, labels = layer_ticks(names)
    axes.set_xticks(positions, labels, rotation=90 if len(names[0]) > 2 else 0)


def draw_overlap(axes: "Axes", results: Sections) -> None:
    """Draws each layer's overlap between what its heads read, beside that of chance."""
    assert results.geometry
    layers = results.geometry.summary
    axes.plot([layer.max_overlap for layer in layers], "^:", color=ORANGE, label="largest pair")
    axes.plot([layer.mean_overlap for layer in layers], "o-", color=BLUE, label="mean")
    axes.plot(results.geometry.overlap_baseline, "--", color=GREY, label="chance")
    _label_layers_on_x_axis(axes, results)
    axes.set(ylim=(0, None), title="Overlap of what heads read")
    axes.legend()


def draw_gauge(axes: "Axes", results: Sections) -> None:
    """Draws how far value gauges move measures of the weights, against the gauges' strength."""
    assert results.gauge
    flips = [flip for flip in results.gauge.sweep if flip.kind == "value"]
    flips.sort(key=lambda flip: flip.strength)
    strengths = [flip.strength for flip in flips]
    direction_drifts = [flip.direction_drift for flip in flips]
    pairs_changed = [flip.pair_changed for flip in flips]
    circuit_drifts = [flip.circuit_drift for flip in flips]
    axes.plot(strengths, direction_drifts, "o-", color=ORANGE, label="W_O's direction")
    axes.plot(strengths, pairs_changed, "^:", color=ORANGE, label="most alike pair changed")
    axes.plot(strengths, circuit_drifts, "s-", color=BLUE, label="OV circuit")
    axes.set(xscale="log", ylim=(-0.04, 1.04), xlabel="Strength of the gauge", ylabel="Drift")
    axes.set_xticks(strengths, [f"{strength:.2g}" for strength in strengths])
    axes.minorticks_off()
    axes.set_title("Same function, other weights")
    axes.legend()


def draw_flip_example(axes: "Axes", results: Sections) -> None:
    """Draws the |cos| between one layer's heads before and after a gauge, for two measures."""
    assert results.gauge and results.gauge.example
    example = results.gauge.example
    axes.set_axis_off()
    _draw_before_and_after(axes, 0.51, "W_O", example.direction_before, example.direction_after)
    _draw_before_and_after(axes, 0, "OV circuit", example.signature_before, example.signature_after)
    axes.set_title(f"Heads of {as_label(example.layer)} against each other")


def _draw_before_and_after(
    frame: "Axes", bottom: float, title: str, before: np.ndarray, after: np.ndarray
) -> None:
    """Draws two matrices and their shared colour bar in a row, at the height `bottom`."""
    # The diagonal is always 1, and would take up the whole colour scale.
    before, after = (np.where(np.eye(len(matrix)), np.nan, matrix) for matrix in (before, after))
    largest = np.nan_to_num([before, after]).max() or 1
    for left, matrix, moment in ((0, before, "before"), (0.44, after, "after")):
        panel = frame.inset_axes((left, bottom, 0.42, 0.39))
        image = panel.imshow(matrix, cmap="cividis", vmin=0, vmax=largest, interpolation="none")
        panel.set(title=f"{title}, {moment}", xticks=[], yticks=[])
    frame.figure.colorbar(image, cax=frame.inset_axes((0.9, bottom, 0.03, 0.39)), label="|cos|")


def draw_link_to_damage(axes: "Axes", results: Sections) -> None:
    """Draws each head's damage against the measure of the weights that correlates most with it."""
    damage = work_column(results)
    assert damage
    strongest = correlations_with_damage(results)[0]
    damage_by_head = measured(damage.values)
    value_by_head = measured(strongest.column.values)
    heads = [head for head in value_by_head if head in damage_by_head]
    values = [value_by_head[head] for head in heads]
    damages = [damage_by_head[head] for head in heads]
    axes.scatter(values, damages, s=12, c=BLUE, alpha=0.7)

    # The axis of damage is spaced like the colours of the map.
    scale = ColourScale.of(damage)
    axes.set_yscale("symlog", linthresh=scale.knee or 1)
    bottom, top = axes.get_ylim()
    ticks = [entry.value for entry in scale.legend if bottom <= entry.value <= top]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    title = f"The closest measure: ρ = {strongest.rho:+.2f}"
    axes.set(xlabel=strongest.column.title, ylabel=damage.title, title=title)


def draw_comparison(axes: "Axes", results: Sections) -> None:
    """Draws how far each head's two circuits are from those of its match, by layer."""
    assert results.comparison
    matches = results.comparison.matches
    x = np.array([parse_head(results.layers, match.a).layer for match in matches])
    ov_distances = [match.ov_distance for match in matches]
    qk_distances = [match.qk_distance for match in matches]
    axes.scatter(x - 0.12, ov_distances, s=12, c=BLUE, label="OV circuit")
    axes.scatter(x + 0.12, qk_distances, s=14, c=ORANGE, marker="^", label="QK circuit")
    _label_layers_on_x_axis(axes, results)
    has_moved = np.nanmax([0, *ov_distances, *qk_distances]) > results.comparison.tolerance
    limits = (0, None) if has_moved else (-0.03, 1)  # Rounding error must not fill the chart.
    axes.set(ylim=limits, ylabel="Relative distance", title="How far each head moved")
    axes.legend()
