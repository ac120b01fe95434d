"""Writes the findings on whether two models are the same, and how their heads correspond."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from headgauge.report.words import at_most, count, short_list
from headgauge.results.comparison import Comparison
from headgauge.results.results import Sections

_UP_TO_GAUGE = "the same up to a gauge, which is a change of weights that keeps a model's function"


def checkpoint_names(results: Sections) -> tuple[str, str]:
    """Returns the names of the two models, each with any revision or checkpoint that was given."""
    assert results.comparison

    def full_name(model: str, side: str) -> str:
        settings = [results.run.settings.get(f"{key}_{side}") for key in ("revision", "ckpt")]
        versions = [str(setting) for setting in settings if setting]
        return f"{model} at {', '.join(versions)}" if versions else model

    return full_name(results.run.model, "a"), full_name(results.comparison.model_b, "b")


def sentences(results: Sections) -> Iterator[str]:
    """Yields the verdict and, for models that differ, the reasons and the matches of heads."""
    comparison = results.comparison
    if not comparison:
        return
    models = " and ".join(checkpoint_names(results))
    if comparison.equivalent:
        yield f"{models} are {_UP_TO_GAUGE}. {_agreement(comparison)}"
        return
    if comparison.output_distance <= comparison.tolerance:
        yield (
            f"{models} are not the same up to the gauges that were tried, which change the weights "
            "of attention and keep a model's function. They may still compute the same: their "
            f"outputs on one input agree to within {at_most(comparison.output_distance)}."
        )
    else:
        yield f"{models} are not {_UP_TO_GAUGE}."
    yield f"The reasons are these: {'; '.join(comparison.reasons)}."
    is_chance = comparison.beyond_chance is False  # Older results do not say, and have None.
    if is_chance:
        yield _no_better_than_chance(comparison)
    if comparison.matched_by != "weights":
        yield _matches_by_attention(comparison)
    elif not is_chance:
        yield from _matches_by_weights(comparison)


def _n_in_another_place(comparison: Comparison) -> int:
    return sum(match.a != match.b for match in comparison.matches)


def _agreement(comparison: Comparison) -> str:
    # Heads that were matched by attention can be further apart than those behind the verdict.
    distance = min(max(match.ov_distance for match in comparison.matches), comparison.tolerance)
    text = (
        f"The heads' products W_V W_O agree to within {at_most(distance)} and the outputs on one "
        f"input to within {at_most(comparison.output_distance)}"
    )
    if comparison.matched_by != "weights":  # Heads that attend alike may be matched either way.
        return f"{text}."
    return f"{text}; {count(_n_in_another_place(comparison), 'head')} changed places."


def _no_better_than_chance(comparison: Comparison) -> str:
    text = (
        "Matching heads by their weights is no better than chance: the weights of matched heads "
        f"have a mean cosine of {comparison.match_score:z.3f}, and unrelated models would reach "
        f"{comparison.chance_score:z.3f}."
    )
    if comparison.matched_by == "weights":
        text += " So any match may be an accident. Give data to match heads by how they attend."
    return text


def _matches_by_attention(comparison: Comparison) -> str:
    best_first = sorted(comparison.matches, key=lambda match: -(match.likeness or 0))
    pairs = [f"{match.a} with {match.b} ({match.likeness:z.2f})" for match in best_first]
    return (
        "Heads were matched by the cosine of their attention on the data, where 1 means the same: "
        f"{short_list(pairs, 8)}."
    )


def _matches_by_weights(comparison: Comparison) -> Iterator[str]:
    matches = comparison.matches
    cosines = [match.similarity for match in matches if math.isfinite(match.similarity)]
    if cosines:
        yield (
            f"The OV circuits (W_V W_O) of matched heads have a cosine of {min(cosines):.3f} to "
            f"{max(cosines):.3f} (median {np.median(cosines):.3f}). In "
            f"{_n_in_another_place(comparison)} of {len(matches)} matches, the two heads are in "
            "different places."
        )
    n_by_layers = Counter((_layer_of(match.a), _layer_of(match.b)) for match in matches)
    if any(layer_a != layer_b for layer_a, layer_b in n_by_layers):
        pairs = [
            f"{layer_a} with {layer_b} ({n_heads})"
            for (layer_a, layer_b), n_heads in n_by_layers.most_common()
        ]
        yield f"The matches pair these layers (with the number of heads): {short_list(pairs, 12)}."


def _layer_of(head_name: str) -> str:
    return head_name.rpartition("H")[0]
