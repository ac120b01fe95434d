"""Draws the chart of a steering run."""

from typing import TYPE_CHECKING

from headgauge.report.charts.drawing import BLUE, GREY, ORANGE
from headgauge.results.results import Sections

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_settings(axes: "Axes", results: Sections) -> None:
    """Draws the effect against the side effect of each setting tried, and the line of the limit."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

    steering = results.steering
    assert steering
    axes.axvline(steering.max_kl, color=GREY, linestyle="--", label="the limit")
    axes.axhline(0, color=GREY, linewidth=0.5)
    best = steering.best_settings
    axes.plot([one.kl for one in best], [one.effect for one in best], color=BLUE, linewidth=1)
    for is_single, colour, label in ((True, GREY, "one head"), (False, BLUE, "several heads")):
        if some := [one for one in steering.curve if (one.n_heads == 1) == is_single]:
            kls, effects = [one.kl for one in some], [one.effect for one in some]
            axes.plot(kls, effects, "o", color=colour, markersize=4, label=label)
    margins = [[steering.effect - steering.effect_low], [steering.effect_high - steering.effect]]
    label = "chosen, on held-out pairs"
    axes.errorbar([steering.kl], [steering.effect], margins, fmt="D", color=ORANGE, label=label)
    axes.set(xscale="log", xlabel="Side effect: KL divergence, nats", ylabel="Effect")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda kl, _: f"{kl:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Settings tried, on the pairs that choose")
    axes.legend()
