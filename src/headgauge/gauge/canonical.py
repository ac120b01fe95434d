"""Finds the one form shared by all weights that differ by a value gauge or an order of heads."""

import torch
from torch import Tensor

from headgauge.gauge.kinds import Gauge, permutation, position_deciding_order, value_gauge
from headgauge.models.attached.model import Attached
from headgauge.models.attached.weights import LayerWeights

_TIE_GAP = 1e-5  # Relative gaps below this are within what float32 storage blurs.


def balancing(weights: LayerWeights) -> tuple[Gauge, Tensor]:
    """Returns the gauge that shares each circuit's singular values evenly, and which heads tie.

    With `U S Vᵀ` the circuit of a key-value head and all its queries, `W_V` becomes `U √S`. A head
    ties where that is not unique. A circuit of less than full rank has no such gauge; it is left as
    it is, and counts as a tie.
    """
    assert weights.W_O is not None
    n_kv_heads, d_model, d_head = weights.W_V.shape
    group_outputs = weights.W_O.unflatten(0, (n_kv_heads, -1)).transpose(1, 2).flatten(2)
    q_v, r_v = torch.linalg.qr(weights.W_V)
    r_o = torch.linalg.qr(group_outputs.mT).R
    identity = torch.eye(d_head).to(r_v).expand(n_kv_heads, -1, -1)
    if r_v.shape != identity.shape or r_o.shape != identity.shape:  # Heads wider than the model.
        return value_gauge(identity), torch.ones_like(weights.kv_head_of).bool()
    u, sigma, vh = torch.linalg.svd(r_v @ r_o.mT)
    skew = (q_v @ u).pow(3).sum(1)  # Its sign tells a direction from its opposite.
    # This equals `r_v⁻¹ u √S` and needs no inverse.
    r = r_o.mT @ vh.mT * (sigma.rsqrt().copysign(skew))[:, None]
    has_full_rank = sigma[:, -1] > _TIE_GAP * sigma[:, 0]
    has_equal_values = (-sigma.diff(dim=1) < _TIE_GAP * sigma[:, :1]).any(1)
    has_unclear_sign = (skew.abs() < _TIE_GAP / d_model).any(1)
    is_tied = has_equal_values | has_unclear_sign | ~has_full_rank
    gauge = value_gauge(r.where(has_full_rank[:, None, None], identity))
    return gauge, is_tied[weights.kv_head_of]


def ordering(model: Attached, position: int) -> tuple[Gauge, Tensor]:
    """Returns the gauge that sorts the heads, and which of them tie, in their new order.

    Key-value groups, and the heads within each, are sorted by the falling norm of their circuits.
    """
    weights = model.weights(position_deciding_order(model, position)).to(torch.float64, "cpu")
    assert weights.W_O is not None
    value_grams = (weights.W_V.mT @ weights.W_V)[weights.kv_head_of]
    output_grams = weights.W_O @ weights.W_O.mT
    n_groups = len(weights.W_V)
    head_squares = (value_grams * output_grams).sum((1, 2)).view(n_groups, -1)  # Of the norms.
    group_squares = head_squares.sum(1)
    group_starts = torch.arange(n_groups)[:, None] * head_squares.shape[1]
    sorted_within_groups = group_starts + head_squares.argsort(dim=1, descending=True, stable=True)
    order = sorted_within_groups[group_squares.argsort(descending=True, stable=True)].flatten()
    is_tied = _has_equal(head_squares) | _has_equal(group_squares)[:, None]
    return permutation(model.sites[position], order.tolist()), is_tied.flatten()[order]


def _has_equal(values: Tensor) -> Tensor:
    """Says of each value whether another along the last axis is too close to tell from it."""
    gaps = (values[..., None] - values[..., None, :]).abs()
    return (gaps <= _TIE_GAP * values[..., None]).sum(-1) > 1
