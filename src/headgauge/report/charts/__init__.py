"""How each chart is drawn on its axes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from headgauge.heads import Head, head_name, parse_heads
from headgauge.progress import printable
from headgauge.report.scale import DIVERGING, STEPS, Scale
from headgauge.report.tables import correlations
from headgauge.report.topics.circuits import largest_patches
from headgauge.report.topics.pruning import curve_name, kept
from headgauge.report.words import metric_name
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.layers import measured, ranked
from headgauge.results.results import Sections

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#6b6b6b"
_N_LINES = 6


def as_text(users: str) -> str:
    """Users' words, kept from being read as a formula."""
    return printable(users).replace("\n", " ").replace("$", r"\$")


def _layer_ticks(set_ticks: Callable[..., Any], results: Sections, **style: Any) -> None:
    ticks = range(0, len(results.layers), 1 + len(results.layers) // 19)
    set_ticks(ticks, [as_text(results.layers[i].name) for i in ticks], **style)


def _steps_image(axes: Any, grid: np.ndarray, scale: Scale, label: str) -> None:
    from matplotlib.colors import ListedColormap

    lowest = scale.legend[0]
    colours = ListedColormap(DIVERGING[lowest + STEPS :]).with_extremes(bad="#cccccc")
    limits = {"vmin": lowest - 0.5, "vmax": STEPS + 0.5}
    image = axes.imshow(
        scale.steps(grid), cmap=colours, aspect="auto", interpolation="none", **limits
    )
    kind = "linear" if scale.knee is None else f"logarithmic beyond ±{scale.knee:.1g}"
    bar = axes.figure.colorbar(image, ax=axes, label=as_text(f"{label}; {kind}"))
    bar.set_ticks(scale.legend, labels=[f"{scale.value_at(s):.2g}" for s in scale.legend])


def _map(axes: "Axes", results: Sections, column: HeadColumn) -> None:
    grid = np.full((len(column.values), max(map(len, column.values))), np.nan)
    for i, row in enumerate(column.values):
        grid[i, : len(row)] = row
    _steps_image(axes, grid, Scale.of(column), column.unit or "score")
    _layer_ticks(axes.set_yticks, results)
    axes.set_xticks(range(0, grid.shape[1], 1 + grid.shape[1] // 17))
    noisy = [head for head in measured(column.values) if column.within_noise(head)]
    if noisy:
        layers, numbers = zip(*noisy, strict=True)
        axes.scatter(numbers, layers, min(12, 250 / max(grid.shape)), "k", marker=".", linewidths=0)
    remark = " (a dot marks a value within noise)" * bool(noisy)
    axes.set(xlabel=f"Head{remark}", ylabel="Layer", title=as_text(column.title))


def _series(axes: "Axes", results: Sections, column: HeadColumn) -> None:
    """The heads that end highest, with the loss beside them."""
    assert results.series
    series = results.series
    for i, h in ranked(column.values)[:_N_LINES]:
        values = [step[i][h] for step in series.measures[column.key]]
        axes.plot(series.steps, values, ".-", label=as_text(head_name(results.layers, Head(i, h))))
    if column.chance:
        axes.axhline(column.chance, color=GREY, linestyle=":", linewidth=1, label="chance")
    axes.set(xlabel="Step", ylabel=column.unit, title=as_text(column.title))
    on_repeats = (
        column.key.startswith(("pattern.", "probe.dup.")) and "dup" in series.probe_baselines
    )
    name = metric_name(results.ablation.metric.name, results.run.task) if results.ablation else ""
    course = series.probe_baselines["dup"] if on_repeats else series.baseline
    if np.isfinite(course).any():
        beside = axes.twinx()
        beside.plot(series.steps, course, "--", color="k", linewidth=1)
        beside.set_ylabel(as_text(f"{'loss on repeats' if on_repeats else name} (dashed)"))
        beside.spines.right.set_visible(True)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, columnspacing=1)


def _faithfulness(axes: "Axes", results: Sections) -> None:
    assert results.circuit
    x, y, low, high = zip(
        *(vars(point).values() for point in results.circuit.faithfulness), strict=True
    )
    axes.fill_between(x, low, high, color=BLUE, alpha=0.15, linewidth=0, label="95% interval")
    axes.plot(x, y, "o-", color=BLUE)
    for level in (0, 1):
        axes.axhline(level, color=GREY, linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="Edges kept", ylabel="Share of the gap recovered")
    axes.set_xticks(x, [f"{size:,}" for size in x])
    axes.minorticks_off()
    axes.set_title("Faithfulness, on rows that ranked nothing")
    axes.legend(loc="lower right")


def _positions(axes: "Axes", results: Sections) -> None:
    assert results.circuit
    circuit = results.circuit
    heads = sorted(head for head, *_ in largest_patches(circuit, 16))
    grid = np.full((len(heads), max(circuit.by_position[i].shape[1] for i, _ in heads)), np.nan)
    for row, (i, h) in zip(grid, heads, strict=True):
        row[: circuit.by_position[i].shape[1]] = circuit.by_position[i][h]
    top = float(np.nanmax(abs(grid)))
    _steps_image(axes, grid, Scale(-top, top, top / 10), circuit.metric.unit or "Damage")
    axes.set_yticks(range(len(heads)), [as_text(head_name(results.layers, h)) for h in heads])
    if len(circuit.tokens) == grid.shape[1] <= 32:
        labels = [as_text(token.strip()[:10]) for token in circuit.tokens]
        axes.set_xticks(range(len(labels)), labels, rotation=90)
    axes.set_title("Damage of patching a head at one position")


def _overlap(axes: "Axes", results: Sections) -> None:
    assert results.geometry
    summary = results.geometry.summary
    axes.plot([s.max_overlap for s in summary], "^:", color=ORANGE, label="largest pair")
    axes.plot([s.mean_overlap for s in summary], "o-", color=BLUE, label="mean")
    axes.plot(results.geometry.overlap_baseline, "--", color=GREY, label="chance")
    _layer_ticks(axes.set_xticks, results, rotation=90 if len(results.layers[0].name) > 2 else 0)
    axes.set(ylim=(0, None), title="Overlap of what heads read")
    axes.legend()


def _gauge(axes: "Axes", results: Sections) -> None:
    assert results.gauge
    flips = sorted((f for f in results.gauge.sweep if f.kind == "value"), key=lambda f: f.strength)
    x = [flip.strength for flip in flips]
    axes.plot(x, [f.direction_drift for f in flips], "o-", color=ORANGE, label="W_O's direction")
    axes.plot(
        x, [f.pair_changed for f in flips], "^:", color=ORANGE, label="most alike pair changed"
    )
    axes.plot(x, [f.circuit_drift for f in flips], "s-", color=BLUE, label="OV circuit")
    axes.set(xscale="log", ylim=(-0.04, 1.04), xlabel="Strength of the gauge", ylabel="Drift")
    axes.set_xticks(x, [f"{value:.2g}" for value in x])
    axes.minorticks_off()
    axes.set_title("Same function, other weights")
    axes.legend()


def _flip(axes: "Axes", results: Sections) -> None:
    assert results.gauge and results.gauge.example
    example, frame = results.gauge.example, axes
    frame.set_axis_off()
    grid = [[frame.inset_axes((x, y, 0.42, 0.39)) for x in (0, 0.44)] for y in (0.51, 0)]
    for row, (key, title) in enumerate((("direction", "W_O"), ("signature", "OV circuit"))):
        pair = [getattr(example, f"{key}_{when}") for when in ("before", "after")]
        pair = [np.where(np.eye(len(matrix)), np.nan, matrix) for matrix in pair]
        top = np.nan_to_num(pair).max() or 1
        for axes, matrix, when in zip(grid[row], pair, ("before", "after"), strict=True):
            image = axes.imshow(matrix, cmap="cividis", vmin=0, vmax=top, interpolation="none")
            axes.set(title=f"{title}, {when}", xticks=[], yticks=[])
        beside = frame.inset_axes((0.9, 0.51 * (1 - row), 0.03, 0.39))
        frame.figure.colorbar(image, cax=beside, label="|cos|")
    frame.set_title(f"Heads of {as_text(example.layer)} against each other")


def _probes(axes: "Axes", results: Sections) -> None:
    probes = {name: probe for name, probe in (results.probes or {}).items() if probe.ranking}
    names = [name for probe in probes.values() for name in probe.top(3)]
    for role, members in results.roles.items() if results.roles else ():
        names += members[:5] if role != "sink" else ()
    heads: list[Head] = sorted(parse_heads(results.layers, names)[:24])
    grid = np.array([[probe.delta[i][h] for i, h in heads] for probe in probes.values()])
    top = float(np.nanmax(np.abs(grid))) or 1.0
    _steps_image(axes, grid, Scale(-top, top, top / 30), "Damage")
    labels = [as_text(head_name(results.layers, head)) for head in heads]
    axes.set_xticks(range(len(heads)), labels, rotation=90)
    axes.set_yticks(range(len(probes)), [as_text(name[:16]) for name in probes])
    axes.set_title("Damage on each probe")


def _links(axes: "Axes", results: Sections) -> None:
    assert results.ablation
    column, rho, *_ = correlations(results)[0]
    damage, values = measured(results.ablation.delta), measured(column.values)
    heads = [head for head in values if head in damage]
    axes.scatter([values[h] for h in heads], [damage[h] for h in heads], 12, BLUE, alpha=0.7)
    scale = Scale.of(columns(results)[0])
    axes.set_yscale("symlog", linthresh=scale.knee or 1)
    ticks = [float(f"{scale.value_at(step):.1g}") for step in scale.legend]
    ticks = [tick for tick in ticks if axes.get_ylim()[0] <= tick <= axes.get_ylim()[1]]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=column.title, ylabel="Damage", title=f"The closest measure: ρ = {rho:+.2f}")


def _pruning(axes: "Axes", results: Sections) -> None:
    assert results.pruning
    if any(results.pruning.removed_neurons or ()):  # The curve then has only its two ends.
        _what_is_kept(axes, results)
        return
    curve = results.pruning.curve
    x = [point.n_removed for point in curve]
    axes.plot(x, [p.random_loss for p in curve], "^--", color=GREY, label="random heads, masked")
    axes.plot(x, [p.loss for p in curve], "o-", color=BLUE, label=results.pruning.method)
    axes.set(xlabel="Heads removed", ylabel=as_text(curve_name(results.pruning, results.run.task)))
    axes.set_title("On held-out calibration data")
    axes.legend()


def _what_is_kept(axes: "Axes", results: Sections) -> None:
    assert results.pruning
    blocks = kept(results.pruning, results.layers)
    x = np.arange(len(blocks))
    for shift, colour, label, pairs in (
        (-0.2, BLUE, "heads", [block.heads for block in blocks]),
        (0.2, ORANGE, "MLP neurons", [block.neurons for block in blocks]),
    ):
        shares = [100 * pair[0] / pair[1] if pair and pair[1] else np.nan for pair in pairs]
        axes.bar(x + shift, shares, 0.4, color=colour, label=label)
    ticks = range(0, len(blocks), 1 + len(blocks) // 19)
    upright = len(blocks) > 12 or len(blocks[0].name) > 2
    axes.set_xticks(ticks, [as_text(blocks[i].name) for i in ticks], rotation=90 * upright)
    axes.set(ylim=(0, 100), ylabel="Kept (%)", title="What each block keeps")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)


def _comparison(axes: "Axes", results: Sections) -> None:
    assert results.comparison
    matches = results.comparison.matches
    x = np.array([parse_heads(results.layers, match.a)[0].layer for match in matches])
    axes.scatter(x - 0.12, [m.ov_distance for m in matches], 12, BLUE, label="OV circuit")
    axes.scatter(
        x + 0.12, [m.qk_distance for m in matches], 14, ORANGE, marker="^", label="QK circuit"
    )
    _layer_ticks(axes.set_xticks, results, rotation=90 if len(results.layers[0].name) > 2 else 0)
    axes.set(ylim=(0, None), ylabel="Relative distance", title="How far each head moved")
    axes.legend()


def available(results: Sections) -> dict[str, Callable[..., None]]:
    """The charts that these results can draw, the main one first."""
    gauge, circuit = results.gauge, results.circuit
    charts = (
        (_pruning, results.pruning and results.pruning.curve),
        (_comparison, results.comparison and results.comparison.matches),
        (_series, results.series and columns(results)),
        (_faithfulness, circuit and circuit.faithfulness),
        (_map, columns(results)),
        (_positions, circuit and largest_patches(circuit, 1)),
        (_overlap, results.geometry),
        (_gauge, gauge and any(flip.kind == "value" for flip in gauge.sweep)),
        (_flip, gauge and gauge.example),
        (_probes, any(probe.ranking for probe in (results.probes or {}).values())),
        (_links, results.geometry and correlations(results)),
    )
    return {draw.__name__[1:]: draw for draw, possible in charts if possible}
