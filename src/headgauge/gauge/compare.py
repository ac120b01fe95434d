"""Compares two checkpoints head by head and weight by weight, up to gauge."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from headgauge.errors import HeadgaugeError, short_list
from headgauge.gauge.applying import MAX_GAUGE_ERROR
from headgauge.gauge.matching import HeadPair, measure_pairs, pair_heads
from headgauge.gauge.other_weights import differences
from headgauge.geometry.spectra import storage_precision
from headgauge.heads import Head, all_heads, head_names
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.standing import unedited
from headgauge.results.comparison import Comparison, Match
from headgauge.tolerances import relative_error

# A head has moved if a circuit of it lies further than this from its partner's. That defines the
# verdict, and results store it as `tolerance`, so it is the same for every dtype.
_MAX_CIRCUIT_DISTANCE = 1e-4


def compare_models(a: Attached, b: Attached) -> Comparison:
    """Matches the heads by their weights, and says whether the models are one up to gauge."""
    a.require("weights")
    b.require("weights")
    if _widths(a) != _widths(b):
        raise HeadgaugeError(
            f"{a.name} is {short_list(_widths(a))} wide and {b.name} {short_list(_widths(b))}, so "
            "their heads work in different spaces and cannot be compared."
        )
    with a.evaluating(), b.evaluating(), unedited():
        pairing = pair_heads(a, b)
        matches = measure_pairs(a, b, pairing.pairs)
        other_weights, in_one_model_only = differences(a, b, pairing.pairs)
        output_distance = _output_distance(a, b)
    unmatched_a, unmatched_b = _unmatched(a, b, pairing.pairs)
    moved = [match for match in matches.values() if _has_moved(match)]
    reasons = []
    if moved:
        reasons.append(f"{len(moved)} of {len(matches)} matched heads moved")
    if unmatched_a or unmatched_b:
        reasons.append(f"no match for {len(unmatched_a) + len(unmatched_b)} of the heads")
    if other_weights:
        reasons.append(f"other weights differ ({short_list(other_weights, 1)})")
    if in_one_model_only:
        reasons.append(f"weights in one model only ({short_list(in_one_model_only, 1)})")
    if output_distance > MAX_GAUGE_ERROR:
        reasons.append(f"their outputs on one input differ by {output_distance:.2g}")
    if math.isnan(output_distance):
        reasons.append("their outputs are of different kinds")
    if moved and max(match.ov_distance for match in moved) < _rounding(a, b, pairing.pairs[0]):
        reasons.append("the heads differ by no more than 16-bit rounding would make them")
    return Comparison(
        model_b=b.name,
        equivalent=not reasons,
        reasons=tuple(reasons),
        tolerance=_MAX_CIRCUIT_DISTANCE,
        matches=tuple(matches[head] for head in sorted(matches)),
        unmatched_a=unmatched_a,
        unmatched_b=unmatched_b,
        other_weights=other_weights,
        output_distance=output_distance,
        match_score=pairing.score,
        chance_score=pairing.chance_score,
        beyond_chance=pairing.beyond_chance,
    )


def by_behaviour(
    a: Attached, b: Attached, by_weights: Comparison, likeness: Float[np.ndarray, "of_a of_b"]
) -> Comparison:
    """Returns the same verdict, with the heads matched by the likeness of their attention."""
    heads_a, heads_b = all_heads(a.layers), all_heads(b.layers)
    rows, columns = linear_sum_assignment(likeness, maximize=True)
    pairs = [(heads_a[i], heads_b[j]) for i, j in zip(rows, columns, strict=True)]
    with a.evaluating(), b.evaluating(), unedited():
        matches = measure_pairs(a, b, pairs)
    unmatched_a, unmatched_b = _unmatched(a, b, pairs)
    return replace(
        by_weights,
        matched_by="behaviour",
        matches=tuple(
            replace(matches[heads_a[i]], likeness=float(likeness[i, j]))
            for i, j in zip(rows, columns, strict=True)
        ),
        unmatched_a=unmatched_a,
        unmatched_b=unmatched_b,
    )


def _widths(model: Attached) -> list[int]:
    return sorted({site.rows["v"].projection.n_in for site in model.sites})


def _has_moved(match: Match) -> bool:
    return match.ov_distance > _MAX_CIRCUIT_DISTANCE or match.qk_distance > _MAX_CIRCUIT_DISTANCE


def _unmatched(
    a: Attached, b: Attached, pairs: Sequence[HeadPair]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the names of each model's heads that are in no pair."""

    def others(model: Attached, paired: Collection[Head]) -> tuple[str, ...]:
        return head_names(model.layers, sorted(set(all_heads(model.layers)).difference(paired)))

    return others(a, [head for head, _ in pairs]), others(b, [head for _, head in pairs])


def _rounding(a: Attached, b: Attached, pair: HeadPair) -> float:
    """Returns the coarser of the precisions in which the two models were stored."""
    head_a, head_b = pair
    return max(
        storage_precision(a.weights(head_a.layer).W_V),
        storage_precision(b.weights(head_b.layer).W_V),
    )


def _output_distance(a: Attached, b: Attached) -> float:
    """Returns the relative distance of the outputs on one input, or NaN if they are unlike.

    Equal circuits are not enough where rotary positions or gates stand between the factors.
    """
    if (a.spec.task, a.spec.vocab_size) != (b.spec.task, b.spec.vocab_size):
        return math.nan
    if [t.shape for t in a.example.values()] != [t.shape for t in b.example.values()]:
        return math.nan
    output_a, output_b = a.run_example(), b.run(a.example)
    return relative_error(output_b, output_a) if output_a.shape == output_b.shape else math.nan
