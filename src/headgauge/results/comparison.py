"""Holds the results of comparing two checkpoints."""

from dataclasses import dataclass

from headgauge.results.codec import FrozenResult


@dataclass(frozen=True, kw_only=True, eq=False)
class Match(FrozenResult):
    """Pairs the head `a` of the first model with the head `b` of the second.

    `similarity` is the cosine of their OV circuits. Each distance is relative to the larger of the
    two circuits.
    """

    a: str
    b: str
    similarity: float
    ov_distance: float
    qk_similarity: float
    qk_distance: float
    likeness: float | None = None  # The cosine of their attention patterns on data.


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison(FrozenResult):
    """Says whether two models are the same up to gauge, and how far each head moved."""

    model_b: str
    equivalent: bool
    reasons: tuple[str, ...]  # Why the models are not equivalent.
    tolerance: float
    matches: tuple[Match, ...]
    unmatched_a: tuple[str, ...]
    unmatched_b: tuple[str, ...]
    other_weights: dict[str, float]  # The relative distance of each other weight that differs.
    output_distance: float
    matched_by: str = "weights"  # Or "behaviour".
    # The mean cosine of the circuits that the weights match, and what unrelated models would reach.
    match_score: float | None = None
    chance_score: float | None = None
    beyond_chance: bool | None = None
