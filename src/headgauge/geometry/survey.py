"""Measures the geometry of a whole model, holding one layer's weights at a time."""

from collections.abc import Iterator, Mapping
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from headgauge.geometry import pairs
from headgauge.geometry.composition import measure_composition
from headgauge.geometry.layer import LayerGeometry, measure_layer, names_of_heads, read_layer
from headgauge.geometry.spectra import CircuitSpectrum
from headgauge.models.attached.model import Attached
from headgauge.models.attached.norms import input_norm
from headgauge.models.attached.site import Site
from headgauge.models.attached.unembedding import round_trip
from headgauge.progress import progress_bar
from headgauge.results.geometry import MEASURES, AlikePair, Geometry, LayerSummary

_N_ALIKE_PAIRS = 10
# A layer's verdict goes by its heads' mean overlap, as a multiple of that of random spaces.
_MILD_OVERLAP = 1.5
_HIGH_OVERLAP = 3


def survey(
    model: Attached,
    *,
    fold_norms: bool = False,
    composition: bool = False,
    moments: Mapping[int, Tensor] | None = None,
) -> Geometry:
    """Takes every weight measure of every layer.

    `moments` holds the heads' `zᵀz` for each position, and adds the measure of their response.
    """
    model.require("weights")
    layers: dict[int, LayerGeometry] = {}  # A layer without heads has no entry.
    with model.evaluating(), progress_bar("Weights", len(model.sites)) as advance:
        trip = round_trip(model) if all(site.out for site in model.sites) else None
        for position, site in enumerate(model.sites):
            if site.heads:
                weights, precision = read_layer(model, position, fold_norms=fold_norms)
                moment = (moments or {}).get(position)
                layer = measure_layer(weights, precision=precision, round_trip=trip, moment=moment)
                del weights  # Or two layers would be in memory while the next is read.
                layers[position] = layer.of_outputs() if site.lender else layer
            advance(1)
        scores = measure_composition(model, fold_norms=fold_norms) if composition else None
    measures = _measures_by_name(model, layers)
    chance = np.array([_chance_overlap(site) for site in model.sites])
    folded = fold_norms and all(site.lender or input_norm(model, site) for site in model.sites)
    has_gauge = any(site.value_gauge != "none" for site in model.sites)
    dead: list[str] = []
    tied: list[str] = []
    for position, layer in layers.items():
        names = names_of_heads(model.sites[position])
        dead.extend(compress(names, layer.dead))
        tied.extend(compress(names, layer.tied))
    return Geometry(
        overlap_baseline=chance,
        summary=tuple(map(_summary, measures["value_overlap"], measures["value_rank"], chance)),
        alike_pairs=_most_alike_pairs(model, layers),
        composition=scores,
        norms_folded=fold_norms,
        survives={
            name: MEASURES[name].survives(folded=folded, value_gauge=has_gauge) for name in measures
        },
        dead=tuple(dead),
        tied=tuple(tied),
        **measures,
    )


def _chance_overlap(site: Site) -> float:
    """Returns the overlap of two random spaces of a head's size."""
    return min(site.d_head / site.rows["v"].projection.n_in, 1)


def _measures_by_name(
    model: Attached, layers: Mapping[int, LayerGeometry]
) -> dict[str, tuple[np.ndarray, ...]]:
    """Returns each measure that any layer has, with an array for every layer."""
    measures = {}
    for name in MEASURES:
        by_position = {
            i: layer.measures[name] for i, layer in layers.items() if name in layer.measures
        }
        if by_position:
            measures[name] = tuple(
                _by_original_number(name, by_position.get(position), site)
                for position, site in enumerate(model.sites)
            )
    return measures


def _by_original_number(name: str, values: Tensor | None, site: Site) -> np.ndarray:
    """Puts the values of the present heads at their original numbers, with NaN for the rest."""
    measure = MEASURES[name]
    size = site.layer.n_kv_heads if measure.over_kv_heads else site.layer.n_heads
    present = site.kv_heads if measure.over_kv_heads else list(site.heads)
    array = np.full((size, size) if measure.pairwise else size, np.nan)
    if values is not None:
        places = np.ix_(present, present) if measure.pairwise else np.ix_(present)
        array[places] = values.numpy()
    return array


def _summary(overlap: np.ndarray, rank: np.ndarray, chance: float) -> LayerSummary:
    pair_overlaps = overlap[np.triu_indices(len(overlap), 1)]
    pair_overlaps = pair_overlaps[np.isfinite(pair_overlaps)]
    ranks = rank[np.isfinite(rank)]
    return LayerSummary(
        mean_overlap=float(pair_overlaps.mean()) if pair_overlaps.size else np.nan,
        max_overlap=float(pair_overlaps.max()) if pair_overlaps.size else np.nan,
        mean_rank=float(ranks.mean()) if ranks.size else np.nan,
        min_rank=float(ranks.min()) if ranks.size else np.nan,
        verdict=_verdict(pair_overlaps, chance),
    )


def _verdict(pair_overlaps: np.ndarray, chance: float) -> str:
    if not pair_overlaps.size:
        return "no pair of heads to compare"
    ratio = pair_overlaps.mean() / chance
    if ratio < _MILD_OVERLAP:
        verdict = "independent"
    elif ratio < _HIGH_OVERLAP:
        verdict = "mildly overlapping"
    else:
        verdict = "highly overlapping"
    if chance >= 1 / _HIGH_OVERLAP:  # Overlap is at most 1, so the top verdict is out of reach.
        verdict += " (but chance is too high to tell)"
    return verdict


def _most_alike_pairs(
    model: Attached, layers: Mapping[int, LayerGeometry]
) -> tuple[AlikePair, ...]:
    """Returns the pairs of heads, from any layers, that most read and write the same directions."""
    # Directions can be compared only between layers that share a residual stream.
    by_stream: dict[tuple[str, int, int], dict[Site, CircuitSpectrum]] = {}
    for position, layer in layers.items():
        if ov := layer.ov:
            site = model.sites[position]
            stream = (site.architecture.stack, ov.reads.shape[1], ov.writes.shape[1])
            by_stream.setdefault(stream, {})[site] = ov
    candidates = [pair for circuits in by_stream.values() for pair in _alike_pairs_in(circuits)]
    candidates.sort(key=lambda pair: -pair.reads * pair.writes)
    return tuple(candidates[:_N_ALIKE_PAIRS])


def _alike_pairs_in(circuits: Mapping[Site, CircuitSpectrum]) -> Iterator[AlikePair]:
    """Yields the pairs with the highest product of the cosines of what they read and write."""
    names = [name for site in circuits for name in names_of_heads(site)]
    reads = pairs.cosines(torch.cat([ov.reads for ov in circuits.values()]))
    writes = pairs.cosines(torch.cat([ov.writes for ov in circuits.values()]))
    likeness = (reads * writes).nan_to_num(0).triu(1)
    top = likeness.flatten().topk(min(_N_ALIKE_PAIRS, len(names)))
    for flat_index in top.indices[top.values > 0].tolist():
        a, b = divmod(flat_index, len(names))
        yield AlikePair(
            a=names[a], b=names[b], reads=float(reads[a, b]), writes=float(writes[a, b])
        )
