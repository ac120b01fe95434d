"""Taps attention scores, which no module puts out.

While the attention module runs, its call of a softmax or of torch's fused attention is
intercepted. The scores are shown after the model's own mask and biases have been added.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from headgauge.errors import Unsupported
from headgauge.models.hooking.patching import during_calls
from headgauge.models.hooking.tap import Observer

Scores = Float[Tensor, "batch head query key"]
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoresTap:
    """Shows one attention module's scores as (batch, query, head, key)."""

    attention: nn.Module
    n_heads: int
    name: str

    @contextmanager
    def showing(self, see: Observer, n_rows: int | None = None) -> Iterator[None]:
        def change(scores: Scores) -> Scores:
            changed = see(scores.transpose(1, 2))
            return scores if changed is None else changed.transpose(1, 2)

        @contextmanager
        def intercepting() -> Iterator[None]:
            with _Interception(change, self.n_heads) as interception:
                yield
            if interception.n_calls != 1:
                raise Unsupported(
                    f"The attention scores of {self.name} cannot be reached, since it does not "
                    "call softmax or scaled_dot_product_attention exactly once for its heads."
                )

        with during_calls(self.attention, intercepting):
            yield


class _Interception(TorchFunctionMode):
    """Applies `change` to the scores of every attention that is computed while it is open."""

    def __init__(self, change: Callable[[Scores], Scores], n_heads: int) -> None:
        super().__init__()
        self.change = change
        self.n_heads = n_heads
        self.n_calls = 0

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            return self._unfused_attention(*args, **kwargs)
        if function in _SOFTMAXES and self._are_scores(args[0]):
            return function(self._changed(args[0]), *args[1:], **kwargs)
        return function(*args, **kwargs)

    def _are_scores(self, tensor: Tensor) -> bool:
        """Some models give the heads an axis, and others merge them into the batch."""
        if tensor.ndim == 4:
            return tensor.shape[1] == self.n_heads
        return tensor.ndim == 3 and len(tensor) % self.n_heads == 0

    def _changed(self, scores: Tensor) -> Tensor:
        self.n_calls += 1
        by_head = scores.reshape(-1, self.n_heads, *scores.shape[-2:])
        return self.change(by_head).reshape(scores.shape)

    def _unfused_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Computes `scaled_dot_product_attention` step by step, so that its scores exist."""
        if enable_gqa:
            group_size = query.shape[-3] // key.shape[-3]
            key = key.repeat_interleave(group_size, dim=-3)
            value = value.repeat_interleave(group_size, dim=-3)
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        lowest = torch.finfo(scores.dtype).min
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, lowest)
        elif attn_mask is not None:
            scores = (scores + attn_mask).clamp_min(lowest)
        if self._are_scores(scores):
            scores = self._changed(scores)
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
