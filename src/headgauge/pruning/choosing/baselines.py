"""Gives simple scores to choose units by, in place of least squares. The lowest go first."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from headgauge.engine.engine import Engine
from headgauge.geometry.pairs import cosines
from headgauge.geometry.spectra import circuit, factor
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.choosing.costs import FixedCosts
from headgauge.pruning.choosing.orders import Order, removal_order
from headgauge.pruning.units import Removal, Units, joined

UnitScores = Mapping[Point, Sequence[float]]


def baseline_orders(
    method: str, engine: Engine, ids: Sequence[int], offer: Offer, seed: int
) -> dict[Point, Order]:
    """Returns the order at each point of `offer`. Only "norm" and "random" suit neurons."""
    scores: UnitScores
    if method == "random":
        scores = _random_scores(offer, [seed])
    elif method == "norm":
        scores = {units.point: _norms(units) for units in offer.units}
    elif method == "similarity":
        scores = {units.point: _dissimilarities(engine.model, units) for units in offer.units}
    else:
        scores = _damages(engine, ids, offer)
    return _orders(offer, scores)


def random_removal(offer: Offer, count: int, seed: Sequence[int]) -> Removal:
    """Returns `count` random units that could go together, or as nearly as the rules allow."""
    return joined(*offer.cheapest_steps(_orders(offer, _random_scores(offer, seed)), count))


def arbitrary_steps(offer: Offer) -> list[list[Removal]]:
    """Returns, for each point, steps that take all that may go there."""
    orders = _orders(offer, _random_scores(offer, [0])).values()
    return [[step.removal for step in offer.allowed_steps(order)] for order in orders]


def _orders(offer: Offer, scores: UnitScores) -> dict[Point, Order]:
    return {u.point: removal_order(u, FixedCosts(scores[u.point])) for u in offer.units}


def _random_scores(offer: Offer, seed: Sequence[int]) -> UnitScores:
    random = np.random.default_rng(seed)
    return {units.point: random.random(units.count).tolist() for units in offer.units}


def _norms(units: Units) -> list[float]:
    """Returns the norm of each unit's rows of the reader."""
    rows = units.reader.read()[0].T.cpu().to(units.dtype)
    return rows.reshape(units.count, -1).norm(dim=1).tolist()


def _dissimilarities(model: Attached, heads: Units) -> list[float]:
    """Returns minus the mean cosine of each head's OV signature with the others of its layer."""
    weights = model.weights(heads.point.layer).to(torch.float64, "cpu")
    assert weights.W_O is not None
    reads = circuit(weights.W_V[weights.kv_head_of], factor(weights.W_O, 1e-12)).reads
    return (-cosines(reads).fill_diagonal_(torch.nan).nanmean(1).nan_to_num(0)).tolist()


def _damages(engine: Engine, ids: Sequence[int], offer: Offer) -> UnitScores:
    """Returns what zeroing each head alone costs. One without which nothing is finite goes last."""
    groups = [(Head(u.point.layer, number),) for u in offer.units for number in u.site.heads]
    changes = engine.measure(groups, "Ablation", ids).change[:, 0, 0]
    damages = -changes if engine.metrics[0].info.higher_is_better else changes
    in_turn = iter(np.nan_to_num(damages, nan=np.inf).tolist())
    return {units.point: [next(in_turn) for _ in range(units.count)] for units in offer.units}
