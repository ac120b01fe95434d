"""Pairs the heads of two models by their OV and QK circuits, which no gauge changes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from headgauge.gauge.other_weights import foldable_norm
from headgauge.heads import Head, head_name
from headgauge.models.attached.model import Attached
from headgauge.progress import progress_bar
from headgauge.results.comparison import Match

_SKETCH_SIZE = 48
_N_SHUFFLES = 8
_DEVIATIONS_BEYOND_CHANCE = 4  # Of the shuffled scores. By chance, one in 140 goes beyond.

HeadPair = tuple[Head, Head]  # A head of the first model, and its partner in the second.
_ThinFactors = tuple[Tensor, Tensor]  # Head `h`'s circuit is `left[h] @ right[h].T`.


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """Holds the best assignment of one model's heads to another's, and how good it is."""

    pairs: list[HeadPair]
    score: float  # The mean cosine of the paired circuits, as their sketches estimate it.
    chance_score: float
    beyond_chance: bool


@dataclass(frozen=True, eq=False)
class _LayerCircuits:
    """Holds the circuits of a layer's heads, with the norm and the biases folded in."""

    ov: _ThinFactors
    qk: _ThinFactors | None


def pair_heads(a: Attached, b: Attached) -> Pairing:
    """Pairs heads within each layer if the models have the same layers, else across each stack.

    The best assignment looks like something even between unrelated models. So its score is compared
    with those of the best assignments after `b`'s coordinates were shuffled.
    """
    by_layer = [site.name for site in a.sites] == [site.name for site in b.sites]
    with_qk = all("q" in site.rows for site in (*a.sites, *b.sites) if site.heads)
    pools_b = _pools(b, by_layer)
    pairs = []
    totals = np.zeros(1 + _N_SHUFFLES)  # The first is for the coordinates as they are.
    for pool, positions_a in _pools(a, by_layer).items():
        if pool not in pools_b:
            continue
        heads_a, heads_b = _heads_at(a, positions_a), _heads_at(b, pools_b[pool])
        sketches_a = _sketches(a, positions_a, with_qk, n_shuffles=0)
        sketches_b = _sketches(b, pools_b[pool], with_qk, n_shuffles=_N_SHUFFLES)
        for shuffle, cosines in enumerate((sketches_a @ sketches_b.mT).numpy()):
            rows, columns = linear_sum_assignment(cosines, maximize=True)
            totals[shuffle] += cosines[rows, columns].sum()
            if shuffle == 0:
                pairs += [(heads_a[i], heads_b[j]) for i, j in zip(rows, columns, strict=True)]
    score, *shuffled_scores = totals / max(len(pairs), 1)
    chance = np.mean(shuffled_scores)
    margin = _DEVIATIONS_BEYOND_CHANCE * np.std(shuffled_scores, ddof=1)
    return Pairing(
        pairs=pairs,
        score=float(score),
        chance_score=float(chance),
        beyond_chance=bool(score > chance + margin),
    )


def measure_pairs(a: Attached, b: Attached, pairs: Sequence[HeadPair]) -> dict[Head, Match]:
    """Measures exactly how close each pair's circuits are. The keys are the heads of `a`."""
    # One layer of each model is held at a time, so the pairs are taken in order of layer.
    circuits_of_a = functools.lru_cache(1)(functools.partial(_circuits, a))
    circuits_of_b = functools.lru_cache(1)(functools.partial(_circuits, b))
    matches = {}
    with progress_bar("Compare", len(pairs)) as advance:
        for head_a, head_b in sorted(pairs, key=lambda pair: (pair[0].layer, pair[1].layer)):
            layer_a, layer_b = circuits_of_a(head_a.layer), circuits_of_b(head_b.layer)
            place_a = a.sites[head_a.layer].heads.index(head_a.number)
            place_b = b.sites[head_b.layer].heads.index(head_b.number)
            ov_cosine, ov_distance = _cosine_and_distance(layer_a.ov, place_a, layer_b.ov, place_b)
            qk_cosine, qk_distance = _cosine_and_distance(layer_a.qk, place_a, layer_b.qk, place_b)
            matches[head_a] = Match(
                a=head_name(a.layers, head_a),
                b=head_name(b.layers, head_b),
                similarity=ov_cosine,
                ov_distance=ov_distance,
                qk_similarity=qk_cosine,
                qk_distance=qk_distance,
            )
            advance(1)
    return matches


def _pools(model: Attached, by_layer: bool) -> dict[str, list[int]]:
    """Returns the positions of the sites in each layer, or in each stack, under its name."""
    pools: dict[str, list[int]] = {}
    for position, site in enumerate(model.sites):
        if site.heads:
            name = site.name if by_layer else site.architecture.stack
            pools.setdefault(name, []).append(position)
    return pools


def _heads_at(model: Attached, positions: Sequence[int]) -> list[Head]:
    return [Head(i, number) for i in positions for number in model.sites[i].heads]


def _circuits(model: Attached, position: int) -> _LayerCircuits:
    weights = model.weights(position).to(torch.float64, "cpu")
    if norm := foldable_norm(model, model.sites[position]):
        weights = norm.folded(weights)
    tensors = weights.tensors()

    def with_bias(role: str) -> Tensor:
        """Returns each query head's weight for that role, with the bias as one more row."""
        weight = tensors[f"W_{role}"]
        bias = tensors.get(f"b_{role}", torch.zeros_like(weight[:, 0]))
        extended = torch.cat([weight, bias[:, None]], dim=1)
        return extended if role == "Q" else extended[weights.kv_head_of]

    values = with_bias("V")
    if "W_O" in tensors:
        outputs = tensors["W_O"].mT
    else:
        outputs = torch.eye(values.shape[2]).to(values).expand(len(values), -1, -1)
    qk = (with_bias("Q"), with_bias("K")) if "W_Q" in tensors else None
    return _LayerCircuits(ov=(values, outputs), qk=qk)


def _sketches(
    model: Attached, positions: Sequence[int], with_qk: bool, *, n_shuffles: int
) -> Float[Tensor, "shuffle head sketch"]:
    """Returns a short vector for each head, whose inner products are near the circuits' cosines.

    With `with_qk`, that is the mean of the OV and the QK cosine. Shuffle 0 changes nothing.
    """
    by_layer = []
    for position in positions:
        circuits = _circuits(model, position)
        d_model = model.sites[position].rows["v"].projection.n_in
        sketches = [_sketch(circuits.ov, d_model, n_shuffles)]
        if with_qk and circuits.qk:
            sketches.append(_sketch(circuits.qk, d_model, n_shuffles))
        by_layer.append(torch.cat(sketches, dim=2) / math.sqrt(len(sketches)))
    return torch.cat(by_layer, dim=1)


def _sketch(
    factors: _ThinFactors, d_model: int, n_shuffles: int
) -> Float[Tensor, "shuffle head sketch"]:
    """Projects each circuit at random on both sides, and flattens it to a unit vector."""
    projected = []
    for side, factor in enumerate(factors):
        projection = _random_projection(factor.shape[1], seed=side)
        shuffled = [_shuffled(projection, d_model, seed) for seed in range(1, n_shuffles + 1)]
        projected.append(torch.stack([projection, *shuffled]).float()[:, None] @ factor.float())
    left, right = projected
    return torch.nn.functional.normalize((left @ right.mT).flatten(2), dim=2)


@functools.cache
def _random_projection(size: int, *, seed: int) -> Float[Tensor, "sketch size"]:
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(size, min(size, _SKETCH_SIZE), generator=generator, dtype=torch.float64)
    return torch.linalg.qr(noise).Q.T


def _shuffled(projection: Tensor, d_model: int, seed: int) -> Tensor:
    """Returns the projection as if the model's coordinates had other places and signs."""
    if projection.shape[1] not in (d_model, d_model + 1):  # One more column is the bias's.
        return projection
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(d_model, generator=generator)
    signs = torch.randn(d_model, generator=generator).sign()
    return torch.cat([projection[:, order] * signs, projection[:, d_model:]], dim=1)


def _cosine_and_distance(
    layer_a: _ThinFactors | None, place_a: int, layer_b: _ThinFactors | None, place_b: int
) -> tuple[float, float]:
    """Returns the cosine and the relative distance of two heads' circuits."""
    if layer_a is None or layer_b is None or layer_a[1].shape[1] != layer_b[1].shape[1]:
        return math.nan, math.nan
    a = (layer_a[0][place_a], layer_a[1][place_a])
    b = (layer_b[0][place_b], layer_b[1][place_b])
    aa, bb, ab = _inner_product(a, a), _inner_product(b, b), _inner_product(a, b)
    cosine = min(ab / math.sqrt(aa * bb), 1) if aa * bb > 0 else math.nan
    distance = math.sqrt(max(aa + bb - 2 * ab, 0) / max(aa, bb, 1e-300))
    return cosine, distance


def _inner_product(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> float:
    """Returns the Frobenius inner product of two circuits `left @ right.T`, never forming them."""
    (left_a, right_a), (left_b, right_b) = a, b
    return float(((left_a.T @ left_b) * (right_a.T @ right_b)).sum())
