"""Holds a layer's attention weights in one orientation, whatever the family."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerWeights:
    """Holds the weights of one attention layer, head by head.

    Vectors are rows throughout: a head computes `x @ W_V + b_V` and writes `z @ W_O`. What a model
    does not have is None. Query head `h` reads key-value head `kv_head_of[h]`.
    """

    W_V: Float[Tensor, "kv_head d_model d_head"]
    W_O: Float[Tensor, "head d_head d_out"] | None = None
    W_Q: Float[Tensor, "head d_query d_key"] | None = None
    W_K: Float[Tensor, "kv_head d_model d_key"] | None = None
    b_V: Float[Tensor, "kv_head d_head"] | None = None
    b_Q: Float[Tensor, "head d_key"] | None = None
    b_K: Float[Tensor, "kv_head d_key"] | None = None
    kv_head_of: Int[Tensor, " head"]

    @property
    def groups(self) -> Int[Tensor, "kv_head reader"]:
        """Returns, for each key-value head, the heads that read it."""
        return self.kv_head_of.argsort(stable=True).view(len(self.W_V), -1)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights and biases that are present, by the names of their fields."""
        names = [field.name for field in fields(self) if field.name != "kv_head_of"]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def of_role(self, role: str) -> dict[str, Tensor]:
        """Returns those of `tensors()` that belong to one of "Q", "K", "V" and "O"."""
        return {name: tensor for name, tensor in self.tensors().items() if name.endswith(role)}

    def to(self, dtype: torch.dtype, device: torch.device | str | None = None) -> "LayerWeights":
        moved = {name: tensor.to(device).to(dtype) for name, tensor in self.tensors().items()}
        return replace(self, **moved, kv_head_of=self.kv_head_of.to(device))

    def with_value_gauge(
        self, r: Float[Tensor, "kv_head d_head d_head"], *, undo: bool = True
    ) -> "LayerWeights":
        """Returns `W_V R`, `b_V R` and `R⁻¹ W_O`, which are other weights for the same function.

        Without `undo`, `W_O` stays as it is.
        """
        r = r.to(self.W_V)
        w_o = self.W_O
        if undo and w_o is not None:
            w_o = torch.linalg.inv(r)[self.kv_head_of] @ w_o
        return replace(self, W_V=self.W_V @ r, b_V=_bias_times(self.b_V, r), W_O=w_o)

    def with_query_key_gauge(self, r: Float[Tensor, "kv_head d_key d_key"]) -> "LayerWeights":
        """Returns the weights with `R` on the keys, and its inverse transpose on the queries."""
        assert self.W_Q is not None and self.W_K is not None
        r = r.to(self.W_K)
        inverse_transpose = torch.linalg.inv(r).mT[self.kv_head_of]
        return replace(
            self,
            W_K=self.W_K @ r,
            b_K=_bias_times(self.b_K, r),
            W_Q=self.W_Q @ inverse_transpose,
            b_Q=_bias_times(self.b_Q, inverse_transpose),
        )

    def with_order(self, order: Sequence[int]) -> "LayerWeights":
        """Returns the weights with head `order[i]` in place `i`.

        Heads that share a key-value head must stay together.
        """
        head_order = list(order)
        kv_order = list(dict.fromkeys(self.kv_head_of[head_order].tolist()))
        reordered = {}
        for name, tensor in self.tensors().items():
            reordered[name] = tensor[kv_order if name.endswith(("K", "V")) else head_order]
        return replace(self, **reordered)

    def with_input_divided(self, factors: Float[Tensor, " d_model"]) -> "LayerWeights":
        """Returns the weights that compute the same from an input `factors` times as large."""
        divided = {}
        for name, tensor in self.tensors().items():
            if name in ("W_Q", "W_K", "W_V"):
                divided[name] = tensor / factors.to(tensor)[:, None]
        return replace(self, **divided)


def _bias_times(bias: Tensor | None, r: Tensor) -> Tensor | None:
    return None if bias is None else (bias[:, None] @ r)[:, 0]
