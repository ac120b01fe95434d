"""Builds the tables on the weights: their measures, gauges, and the comparison of two models."""

import math

import numpy as np

from headgauge.report.correlations import correlations_with_damage
from headgauge.report.tables.table import ReportTable, gap_row
from headgauge.report.words import count, number, percent
from headgauge.results.comparison import Comparison
from headgauge.results.results import Sections


def overlap_by_layer(results: Sections) -> ReportTable | None:
    """Lists each layer's overlap between what its heads read, and the rank of their `W_V`."""
    geometry = results.geometry
    if not geometry:
        return None
    rows = [
        (
            layer.name,
            _fixed(chance, 3),
            _fixed(summary.mean_overlap, 3),
            _fixed(summary.max_overlap, 3),
            _fixed(summary.mean_rank, 1),
            _fixed(summary.min_rank, 1),
            summary.verdict,
        )
        for layer, chance, summary in zip(
            results.layers, geometry.overlap_baseline, geometry.summary, strict=True
        )
    ]
    title = "Value overlap, and rank of W_V"
    if "value" not in geometry.survives["value_rank"]:
        title += " (the rank moves with the gauge)"
    header = ("Layer", "Chance", "Mean", "Largest", "Mean rank", "Least", "Verdict")
    return ReportTable(title, header, rows)


def _fixed(value: float, places: int) -> str:
    return "n/a" if math.isnan(value) else f"{value:.{places}f}"


def alike_pairs(results: Sections) -> ReportTable:
    """Lists the pairs of heads whose OV circuits read and write the most similar directions."""
    pairs = results.geometry.alike_pairs[:5] if results.geometry else ()
    rows = [(pair.a, pair.b, f"{pair.reads:.3f}", f"{pair.writes:.3f}") for pair in pairs]
    header = ("Head", "Head", "Reads", "Writes")
    return ReportTable("Most alike OV signatures, by |cos|", header, rows)


def strongest_composition(results: Sections) -> ReportTable | None:
    """Lists the three pairs of heads that compose most through queries, keys and values."""
    composition = results.geometry.composition if results.geometry else None
    if not composition:
        return None
    heads = composition.heads
    rows = []
    for input_name, matrix in (("Q", composition.q), ("K", composition.k), ("V", composition.v)):
        scores = np.nan_to_num(matrix)
        for flat_index in np.argsort(-scores, axis=None)[:3]:
            earlier, later = divmod(int(flat_index), len(scores))
            score = scores[earlier, later]
            if score:
                times_chance = f"{score / composition.chance:.1f}"
                rows.append(
                    (heads[earlier], heads[later], input_name, f"{score:.3f}", times_chance)
                )
    return ReportTable("Strongest composition", ("From", "To", "Into", "Score", "× chance"), rows)


def flip_experiment(results: Sections) -> ReportTable | None:
    """Lists what each gauge does to the output and to measures of the weights."""
    if not results.gauge:
        return None
    rows = [
        (
            flip.kind,
            "" if math.isnan(flip.strength) else f"{flip.strength:.2f}",
            f"{flip.output_error:.0e}",
            f"{flip.direction_drift:.2f}",
            f"{flip.circuit_drift:.1g}",
            percent(flip.pair_changed),
            percent(flip.top_overlap),
        )
        for flip in results.gauge.sweep
    ]
    header = (
        "Gauge",
        "Strength",
        "Output error",
        "W_O drift",
        "Circuit drift",
        "New pair",
        "Set kept",
    )
    return ReportTable("The flip experiment: what each gauge moves", header, rows)


def links_to_damage(results: Sections) -> ReportTable:
    """Lists the rank correlation of each measure of the weights with damage."""
    rows = [
        (
            column.title,
            f"{rho:+.2f}",
            f"{low:+.2f} to {high:+.2f}",
            "no" if column.can_mislead else "yes",
        )
        for column, rho, low, high in correlations_with_damage(results)
    ]
    header = ("Measure", "Rank correlation", "95% interval", "Safe to read")
    measure = "work" if results.ablation and results.ablation.beyond_mean else "damage"
    return ReportTable(f"Weight measures against measured {measure}", header, rows)


def matched_heads(results: Sections) -> ReportTable | None:
    """Lists matches between the heads of two models that are not the same up to gauge."""
    comparison = results.comparison
    if not comparison or comparison.equivalent:
        return None
    if comparison.matched_by == "behaviour":
        return _most_alike_in_attention(comparison)
    return _moved_most_and_least(comparison)


def _most_alike_in_attention(comparison: Comparison) -> ReportTable:
    best_first = sorted(comparison.matches, key=lambda match: -(match.likeness or 0))
    rows = [
        (match.a, match.b, number(match.likeness, 2), number(match.similarity, 3))
        for match in best_first[:20]
    ]
    return ReportTable("Most alike in attention", ("In A", "In B", "Likeness", "OV cosine"), rows)


def _moved_most_and_least(comparison: Comparison) -> ReportTable:
    furthest_first = sorted(comparison.matches, key=lambda match: -match.ov_distance)
    furthest, others = furthest_first[:5], furthest_first[5:]
    rows: list[tuple[str, ...]] = [
        (
            match.a,
            match.b,
            number(match.similarity),
            number(match.ov_distance),
            number(match.qk_distance),
        )
        for match in furthest + others[-3:]
    ]
    if len(rows) < len(furthest_first):
        rows.insert(len(furthest), gap_row(len(furthest_first) - len(rows), len(rows[0])))
    title = f"Moved most and least, of {count(len(furthest_first), 'matched head')}"
    header = ("In A", "In B", "OV cosine", "OV distance", "QK distance")
    return ReportTable(title, header, rows, ranked_by="ov_distance")
