"""Separates the last step of a language model, so that it can run on scored positions only."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import ordinary
from headgauge.models.hooking.projection import Projection, all_linears
from headgauge.models.hooking.tracing import recording_flow
from headgauge.tolerances import relative_error, step_tolerance

_ROWS_AT_A_TIME = 4096  # Of the vocabulary, so that neither matrix need be in memory whole.


@dataclass(frozen=True, eq=False)
class Unembedding:
    """Computes the logits `finish(hidden @ weight.T + bias)` from the input of `module`."""

    module: nn.Module
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None  # The size at which the logits level off.

    def finish(self, raw: Tensor) -> Tensor:
        """Scales and caps raw logits, as the model does after its last linear layer."""
        if self.scale != 1.0:
            raw = raw * self.scale
        return raw if self.cap is None else torch.tanh(raw / self.cap) * self.cap

    def slope(self, logits: Tensor) -> Tensor | float:
        """Returns the derivative of `finish`, at the raw values that gave `logits`."""
        return self.scale if self.cap is None else self.scale * (1 - (logits / self.cap).square())

    def of_tokens(self, tokens: Tensor) -> "Unembedding":
        """Returns the part that gives the logits of `tokens`."""
        bias = None if self.bias is None else self.bias[tokens]
        return replace(self, weight=self.weight[tokens], bias=bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(functional.linear(hidden.to(self.weight.device), self.weight, self.bias))


def find_unembedding(model: Attached) -> Unembedding | None:
    """Returns the model's last linear layer, if that reproduces its real logits on its example."""
    if not model.spec.task.predicts_tokens:
        return None
    linears = {module: p for module, p in all_linears(model.module).items() if p.is_module}
    with recording_flow(linears) as flows:
        logits = model.run_example()
    last = linears[next(reversed(flows))]
    hidden = flows[last.module][0].input
    if hidden is None or not last.is_plain or len(flows[last.module]) > 1:
        return None
    if (*hidden.shape[:-1], last.n_out) != logits.shape:
        return None
    candidate = _as_configured(model.module, last)
    error = relative_error(candidate(hidden), logits)
    return candidate if error <= step_tolerance(hidden.dtype) else None


def _as_configured(model: nn.Module, last: Projection) -> Unembedding:
    """Returns `last` with the bias, scale and cap that transformers models apply after it."""
    weight, bias = last.read()
    extra_bias = getattr(model, "final_logits_bias", None)
    if extra_bias is not None:
        bias = extra_bias.flatten() if bias is None else bias + extra_bias.flatten()
    config: Any = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    cap = getattr(config, "final_logit_softcapping", None)
    return Unembedding(last.module, weight, bias, float(scale), cap)


def round_trip(model: Attached) -> Float[Tensor, "d_model d_model"] | None:
    """Returns `W_U W_E`, the map from the residual stream through the vocabulary and back.

    Returns None unless the model predicts tokens on the stream into which it embeds them, and both
    matrices can be read as floating-point numbers.
    """
    task = model.spec.task
    if not task.predicts_tokens or task.has_decoder or "tap" in model.lacks:
        return None
    embedding, unembedding = (_weight_of(layer) for layer in _embedding_layers(model))
    if embedding is None or unembedding is None or len(embedding) != len(unembedding):
        return None
    product = torch.zeros(unembedding.shape[1], embedding.shape[1], dtype=torch.float64)
    for start in range(0, len(embedding), _ROWS_AT_A_TIME):
        tokens = slice(start, start + _ROWS_AT_A_TIME)
        w_u = model.store.rows(unembedding, tokens)
        w_e = model.store.rows(embedding, tokens)
        if any(rows.is_meta or not rows.is_floating_point() for rows in (w_u, w_e)):
            return None
        product += (w_u.float().T @ w_e.float().to(w_u.device)).cpu()
    return product


def _embedding_layers(model: Attached) -> tuple[nn.Module | None, nn.Module | None]:
    """Returns the layer that embeds tokens, and the one that gives their logits."""
    root: Any = model.module
    if hasattr(root, "get_output_embeddings"):
        return root.get_input_embeddings(), root.get_output_embeddings()
    tables = [module for module in root.modules() if isinstance(module, nn.Embedding)]
    unembedding = find_unembedding(model)
    return tables[0], (unembedding.module if unembedding else None)


def _weight_of(layer: nn.Module | None) -> Tensor | None:
    weight = None if layer is None else getattr(ordinary(layer), "weight", None)
    return weight if isinstance(weight, Tensor) else None
