"""Writes the findings on what the weights alone say."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from headgauge.report.correlations import correlations_with_damage
from headgauge.report.words import count, from_to, listed, quoted
from headgauge.results.geometry import Geometry
from headgauge.results.results import Sections


def sentences(results: Sections) -> Iterator[str]:
    """Says how much heads overlap, which cannot be measured, and what goes with damage."""
    geometry = results.geometry
    if not geometry:
        return
    yield _overlap(results, geometry)
    if geometry.dead:
        yield (
            f"Some measures are missing for {listed(geometry.dead)}, whose weights pass nothing "
            "from input to output."
        )
    if geometry.tied:
        yield (
            f"The cosines between the heads' strongest directions leave out {listed(geometry.tied)}"
            ", for which no single direction is the strongest."
        )
    yield from _link_to_damage(results)


def _overlap(results: Sections, geometry: Geometry) -> str:
    mean_overlaps = np.array([layer.mean_overlap for layer in geometry.summary])
    times_chance = mean_overlaps / geometry.overlap_baseline
    if not np.isfinite(times_chance).any():
        return (
            "No layer has two working heads with value weights of their own, so there is no "
            "overlap between heads to measure."
        )
    ratios = from_to(f"{np.nanmin(times_chance):.1f}", f"{np.nanmax(times_chance):.1f}")
    largest_in = results.layers[int(np.nanargmax(times_chance))].name
    n_layers_by_verdict = Counter(layer.verdict for layer in geometry.summary)
    verdicts = [
        f"{quoted(verdict)} for {count(n_layers, 'layer')}"
        for verdict, n_layers in n_layers_by_verdict.most_common()
    ]
    return (
        f"The directions that a layer's heads read overlap {ratios} times as much as random ones "
        f"would, and most in {largest_in}. The verdict is {listed(verdicts)}."
    )


def _link_to_damage(results: Sections) -> Iterator[str]:
    correlations = correlations_with_damage(results)
    if not correlations:
        return
    column, rho, low, high = correlations[0]
    measure = "work" if results.ablation and results.ablation.beyond_mean else "damage"
    text = (
        f"Of {count(len(correlations), 'measure')} of the weights, {quoted(column.title)} "
        f"correlates most with the heads' {measure} (rank correlation {rho:+.2f}, 95% interval "
        f"{low:+.2f} to {high:+.2f})."
    )
    if low <= 0 <= high:
        text += " Even that may be chance."
    elif len(correlations) > 1:
        text += " The interval does not allow for its being the best of several."
    if column.can_mislead:
        text += (
            " A gauge, which is a change of weights that keeps the model's function, can move that "
            "measure."
        )
    yield f"{text} Two heads with similar weights may still both be needed."
