"""Takes every measure of one layer's weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headgauge.geometry import pairs
from headgauge.geometry.spectra import (
    CircuitSpectrum,
    Factors,
    effective_rank,
    factor,
    ov_circuit,
    response_direction,
    storage_precision,
    working_rows,
)
from headgauge.models.attached.model import Attached
from headgauge.models.attached.norms import input_norm
from headgauge.models.attached.site import Site
from headgauge.models.attached.weights import LayerWeights


@dataclass(frozen=True, eq=False)
class LayerGeometry:
    """Holds the measures of one layer, over the heads that are present."""

    measures: dict[str, Tensor]  # They are named as in `results.geometry.MEASURES`.
    dead: Tensor  # Whether each head's circuit is zero.
    tied: Tensor  # Whether each head lacks a single top direction.
    ov: CircuitSpectrum | None = None

    def of_outputs(self) -> "LayerGeometry":
        """Returns only what `W_O` decides, for a layer whose values are made elsewhere."""
        measures = {
            name: values
            for name, values in self.measures.items()
            if name.startswith(("output_", "response_"))
        }
        dead = measures["output_norm"] == 0
        return LayerGeometry(measures, dead=dead, tied=torch.zeros_like(dead))


def read_layer(model: Attached, position: int, *, fold_norms: bool) -> tuple[LayerWeights, float]:
    """Returns a layer's weights, and the precision in which they were stored."""
    weights = model.weights(position)
    precision = storage_precision(weights.W_V)  # Folding would hide it.
    norm = input_norm(model, model.sites[position]) if fold_norms else None
    return norm.folded(weights) if norm else weights, precision


def names_of_heads(site: Site) -> list[str]:
    return [f"{site.name}H{head}" for head in site.heads]


def measure_layer(
    weights: LayerWeights,
    *,
    precision: float | None = None,
    round_trip: Tensor | None = None,
    moment: Tensor | None = None,
) -> LayerGeometry:
    """Takes every measure that the weights allow.

    `precision` is that in which they were stored. `round_trip`, which is unembedding @ embedding,
    adds the copying score. `moment`, which is the heads' `zᵀz`, adds their response.
    """
    precision = precision or storage_precision(weights.W_V)
    kv_head_of = weights.kv_head_of.cpu()
    measures = _query_key_measures(weights, precision)

    values = _factored(weights.W_V.mT, precision)
    value_spaces = pairs.RowSpaces.of(values)
    measures["value_overlap"], measures["value_angle"] = value_spaces.overlap_and_angle()
    measures["value_rank"] = effective_rank(values.sigma)
    if weights.W_O is None:
        dead = (values.rank == 0)[kv_head_of]
        return LayerGeometry(measures, dead=dead, tied=torch.zeros_like(dead))

    outputs = _factored(weights.W_O, precision)
    ov = ov_circuit(values, outputs, kv_head_of)
    dead = ov.sigma[:, 0] == 0
    output_spaces = pairs.RowSpaces.of(outputs)
    measures["output_overlap"], measures["output_angle"] = output_spaces.overlap_and_angle()
    similarity = pairs.circuit_similarity(value_spaces, output_spaces, kv_head_of)
    measures |= {
        "output_norm": outputs.sigma.norm(dim=1),
        "ov_rank": effective_rank(ov.sigma),
        "output_direction_cosine": pairs.cosines(outputs.direction()),
        "ov_signature_cosine": pairs.cosines(ov.reads),
        "ov_write_cosine": pairs.cosines(ov.writes),
        "ov_circuit_similarity": similarity.where(~(dead[:, None] | dead), torch.nan),
    }
    if round_trip is not None and round_trip.shape == (outputs.rows.shape[2], values.rows.shape[2]):
        score = pairs.copying_score(values.rows[kv_head_of].mT, outputs.rows, round_trip)
        measures["copying_score"] = score.where(~dead, torch.nan)
    if moment is not None:
        measures["response_signature_cosine"] = pairs.cosines(response_direction(moment, outputs))
    tied = ~dead & (ov.reads[:, 0].isnan() | ~outputs.has_direction())
    return LayerGeometry(measures, dead=dead, tied=tied, ov=ov)


def _factored(rows: Tensor, precision: float) -> Factors:
    return factor(working_rows(rows, precision), precision)


def _query_key_measures(weights: LayerWeights, precision: float) -> dict[str, Tensor]:
    if weights.W_Q is None or weights.W_K is None:
        return {}
    kv_head_of = weights.kv_head_of.cpu()
    queries = _factored(weights.W_Q.mT, precision)
    keys = _factored(weights.W_K.mT, precision)
    core = keys.root()[kv_head_of].mT @ queries.root()  # It has the circuit's singular values.
    squares = torch.linalg.eigvalsh(core @ core.mT)
    return {
        "qk_rank": effective_rank(squares.clamp_min(0).sqrt()),
        "qk_circuit_similarity": pairs.circuit_similarity(
            pairs.RowSpaces.of(keys), pairs.RowSpaces.of(queries), kv_head_of
        ),
    }
