"""Turns a transformer's last hidden states into one embedding for each example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional

States = Float[Tensor, "batch seq d_model"]
IsReal = Bool[Tensor, "batch seq 1"]  # False at padding.
Embeddings = Float[Tensor, "batch width"]


def _weighted_mean(hidden: States, weights: Tensor, power: float = 1.0) -> Embeddings:
    """Returns the weighted sum over positions, divided by a `power` of the total weight."""
    weights = weights.to(torch.promote_types(hidden.dtype, torch.float32))
    # The states at padding may be NaN, which a weight of zero would not remove.
    total = (hidden.where(weights > 0, 0) * weights).sum(1)
    return (total / weights.sum(1) ** power).to(hidden.dtype)


def _first_token(hidden: States, _is_real: IsReal) -> Embeddings:
    return hidden[:, 0]


def _last_token(hidden: States, is_real: IsReal) -> Embeddings:
    last_real_position = is_real.cumsum(1).argmax(1, keepdim=True)
    return hidden.take_along_dim(last_real_position, 1)[:, 0]


def _maximum(hidden: States, is_real: IsReal) -> Embeddings:
    return hidden.where(is_real, -torch.inf).amax(1)


def _sum_over_root_of_length(hidden: States, is_real: IsReal) -> Embeddings:
    return _weighted_mean(hidden, is_real, power=0.5)


def _mean_weighted_by_position(hidden: States, is_real: IsReal) -> Embeddings:
    return _weighted_mean(hidden, is_real.cumsum(1) * is_real)


class PoolingMode(NamedTuple):
    """Holds one of the ways in which sentence-transformers pools positions."""

    switch: str  # The setting that turns it on in older files.
    pool: Callable[[States, IsReal], Embeddings]


# Where older files turn on several modes, their results are joined in this order.
POOLING_MODES = {
    "cls": PoolingMode("pooling_mode_cls_token", _first_token),
    "max": PoolingMode("pooling_mode_max_tokens", _maximum),
    "mean": PoolingMode("pooling_mode_mean_tokens", _weighted_mean),
    "mean_sqrt_len_tokens": PoolingMode(
        "pooling_mode_mean_sqrt_len_tokens", _sum_over_root_of_length
    ),
    "weightedmean": PoolingMode("pooling_mode_weightedmean_tokens", _mean_weighted_by_position),
    "lasttoken": PoolingMode("pooling_mode_lasttoken", _last_token),
}


def _real_positions(hidden: States, attention_mask: Tensor | None) -> IsReal:
    if attention_mask is None:
        return torch.ones_like(hidden[..., :1], dtype=torch.bool)
    return attention_mask.to(hidden.device).bool()[..., None]


def mean_pooled(hidden: States, attention_mask: Tensor | None) -> Embeddings:
    """Returns the mean over the positions that are no padding."""
    if attention_mask is None:
        return hidden.mean(1)
    return _weighted_mean(hidden, _real_positions(hidden, attention_mask))


@dataclass(frozen=True, eq=False)
class Dense:
    """Applies a linear layer and an activation, in the dtype and on the device of its input."""

    weight: Tensor
    bias: Tensor | None
    activation: nn.Module
    _copies: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor | None]] = field(
        default_factory=dict
    )

    def __call__(self, x: Embeddings) -> Embeddings:
        key = (x.device, x.dtype)
        if key not in self._copies:
            self._copies[key] = (self.weight.to(x), None if self.bias is None else self.bias.to(x))
        weight, bias = self._copies[key]
        return self.activation(functional.linear(x, weight, bias))


class RecipeStep(NamedTuple):
    """Holds one step that follows the pooling."""

    instruction: str  # What it does, as an imperative.
    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class SentenceRecipe:
    """Makes a sentence embedding: it pools by each mode, joins the results, and takes its steps."""

    modes: Sequence[str]  # Keys of `POOLING_MODES`.
    steps: Sequence[RecipeStep]
    max_length: int | None

    @property
    def description(self) -> str:
        """Returns words such as "pool by mean, then normalise"."""
        pooling = f"pool by {' and '.join(self.modes)}"
        return ", then ".join([pooling, *(step.instruction for step in self.steps)])

    def __call__(self, hidden: States, attention_mask: Tensor | None) -> Embeddings:
        is_real = _real_positions(hidden, attention_mask)
        pooled = [POOLING_MODES[mode].pool(hidden, is_real) for mode in self.modes]
        embeddings = torch.cat(pooled, dim=1)
        for step in self.steps:
            embeddings = step.apply(embeddings)
        return embeddings
