"""Holds the measures that need only the weights, and says which gauges each one survives."""

import typing
from dataclasses import dataclass, field

import numpy as np

from headgauge.options import GaugeKind
from headgauge.results.codec import FrozenResult
from headgauge.results.layers import PerLayer

GAUGE_KINDS: tuple[GaugeKind, ...] = typing.get_args(GaugeKind)


@dataclass(frozen=True)
class Measure:
    """Describes one measure of the weights: its title, its axes and the gauges that move it."""

    title: str
    moved_by: tuple[str, ...] = ()  # Only the "value" and "norm" gauges move any measure here.
    pairwise: bool = False
    over_kv_heads: bool = False

    def survives(self, *, folded: bool, value_gauge: bool) -> tuple[str, ...]:
        """Returns the kinds of gauge that leave this measure unchanged in one model.

        The norm gauge moves nothing once the norms are `folded` into the weights. In a model with
        no `value_gauge`, as where no `W_O` follows, `W_V` is part of the function.
        """
        harmless = {"norm": folded, "value": not value_gauge}
        return tuple(kind for kind in GAUGE_KINDS if kind not in self.moved_by or harmless[kind])


MEASURES = {
    "value_overlap": Measure("Value overlap", ("norm",), pairwise=True, over_kv_heads=True),
    "output_overlap": Measure("Output overlap", pairwise=True),
    "value_angle": Measure("Value principal angle", ("norm",), pairwise=True, over_kv_heads=True),
    "output_angle": Measure("Output principal angle", pairwise=True),
    "value_rank": Measure("Rank of W_V", ("value", "norm"), over_kv_heads=True),
    "ov_rank": Measure("Rank of the OV circuit", ("norm",)),
    "qk_rank": Measure("Rank of the QK circuit", ("norm",)),
    "output_norm": Measure("Norm of W_O", ("value",)),
    "copying_score": Measure("Copying score", ("norm",)),
    "output_direction_cosine": Measure("Output direction cosine", ("value",), pairwise=True),
    "ov_signature_cosine": Measure("OV signature cosine (reads)", ("norm",), pairwise=True),
    "ov_write_cosine": Measure("OV signature cosine (writes)", ("norm",), pairwise=True),
    "ov_circuit_similarity": Measure("OV circuit similarity", ("norm",), pairwise=True),
    "qk_circuit_similarity": Measure("QK circuit similarity", ("norm",), pairwise=True),
    "response_signature_cosine": Measure("Response signature cosine", pairwise=True),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerSummary(FrozenResult):
    """Sums up a layer: the value overlap of its key-value heads, and the rank of their `W_V`."""

    mean_overlap: float
    max_overlap: float
    mean_rank: float
    min_rank: float
    verdict: str


@dataclass(frozen=True, kw_only=True, eq=False)
class AlikePair(FrozenResult):
    """Holds the |cos| between the directions that two heads' OV circuits read and write most."""

    a: str
    b: str
    reads: float
    writes: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Composition(FrozenResult):
    """Scores how much each head reads of what each earlier head writes.

    `q[a][b]` is how much of the output of `heads[a]` goes into the queries of `heads[b]`. `k` and
    `v` are the same for keys and values.
    """

    heads: tuple[str, ...]
    chance: float
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class Geometry(FrozenResult):
    """Holds each of the `MEASURES`, as `[layer][head]` or for pairs as `[layer][head][head]`."""

    overlap_baseline: np.ndarray
    summary: tuple[LayerSummary, ...]
    value_overlap: PerLayer
    value_angle: PerLayer
    value_rank: PerLayer
    output_overlap: PerLayer | None = None
    output_angle: PerLayer | None = None
    ov_rank: PerLayer | None = None
    qk_rank: PerLayer | None = None
    output_norm: PerLayer | None = None
    copying_score: PerLayer | None = None
    output_direction_cosine: PerLayer | None = None
    ov_signature_cosine: PerLayer | None = None
    ov_write_cosine: PerLayer | None = None
    ov_circuit_similarity: PerLayer | None = None
    qk_circuit_similarity: PerLayer | None = None
    response_signature_cosine: PerLayer | None = None
    alike_pairs: tuple[AlikePair, ...] = ()
    composition: Composition | None = None
    norms_folded: bool = False
    survives: dict[str, tuple[str, ...]] = field(default_factory=dict)
    dead: tuple[str, ...] = ()  # Heads that have no circuit to measure.
    tied: tuple[str, ...] = ()  # Heads whose largest singular value is not unique.

    @property
    def measures(self) -> dict[str, PerLayer]:
        """Returns the values of each measure that was taken, by its name."""
        values_by_name = {name: getattr(self, name) for name in MEASURES}
        return {name: values for name, values in values_by_name.items() if values is not None}
