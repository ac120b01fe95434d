"""Simple scores to choose heads by. The lowest go first."""

from collections.abc import Sequence

import numpy as np
import torch

from headgauge.ablation.sweep import damage, sweep
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.metrics import Metric
from headgauge.geometry.pairs import cosines
from headgauge.geometry.spectra import circuit, factor
from headgauge.heads import Head
from headgauge.models.attached.model import Attached, Point
from headgauge.pruning.choosing.orders import Ladder
from headgauge.pruning.choosing.statistics import Weighting
from headgauge.pruning.draft import Removal
from headgauge.pruning.units import Units, neurons_at_once


def head_scores(
    method: str,
    model: Attached,
    heads: Sequence[Head],
    data: Dataset,
    metrics: Sequence[Metric],
    seed: int,
) -> dict[Head, float]:
    if method == "random":
        return random_scores(heads, seed)
    if method != "ablation":
        return _weight_scores(model, heads, method)
    engine = Engine(model, data, metrics, seed=seed)
    costs = np.nan_to_num(damage(engine, sweep(engine, heads)[:, 0, 0]), nan=np.inf)
    return dict(zip(heads, costs.tolist(), strict=True))


def random_scores(heads: Sequence[Head], *seed: int) -> dict[Head, float]:
    return dict(zip(heads, np.random.default_rng(seed).random(len(heads)).tolist(), strict=True))


def _weight_scores(model: Attached, heads: Sequence[Head], method: str) -> dict[Head, float]:
    """`norm` is that of `W_O`. By `similarity`, OV signatures most like their layer's go first."""
    scores: dict[Head, float] = {}
    for layer in sorted({head.layer for head in heads}):
        weights = model.weights(layer).to(torch.float64, "cpu")
        assert weights.W_O is not None
        if method == "norm":
            values = weights.W_O.flatten(1).norm(dim=1)
        else:
            reads = circuit(weights.W_V[weights.kv_head_of], factor(weights.W_O, 1e-12)).reads
            values = -cosines(reads).fill_diagonal_(torch.nan).nanmean(1).nan_to_num(0)
        numbers = model.sites[layer].heads
        scores |= {Head(layer, h): float(v) for h, v in zip(numbers, values, strict=True)}
    return scores


def neuron_ladders(
    method: str, model: Attached, points: Sequence[Point], seed: int
) -> dict[Point, Ladder]:
    """`random`, or by the `norm` of each neuron's row of the down projection."""
    ladders = {}
    for point in points:
        scores = Units.at(model, point).reader.read()[0].cpu().float().norm(dim=0)
        if method == "random":
            random = np.random.default_rng([seed, point.layer, 2])
            scores = torch.from_numpy(random.random(len(scores)))
        tile = neurons_at_once(len(scores))
        pieces = scores.argsort(descending=True).split(tile)[:0:-1]
        steps = [(float(scores[at].sum()), tuple(at.tolist())) for at in pieces]
        ladders[point] = Ladder(steps, Weighting(torch.ones(0), 0))
    return ladders


def random_like(model: Attached, removal: Removal, *seed: int) -> Removal:
    """As many units at each point, but random ones."""
    random = np.random.default_rng(seed)
    return {
        point: random.permutation(Units.at(model, point).count)[: len(units)].tolist()
        for point, units in removal.items()
    }
