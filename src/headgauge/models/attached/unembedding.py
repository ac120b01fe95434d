"""The last step of a language model, apart, so that it can run on scored positions only."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import ordinary
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tracing import record_flow
from headgauge.tolerances import relative_error


@dataclass(frozen=True, eq=False)
class Unembedding:
    """`logits = finish(hidden @ weight.T + bias)`, where `hidden` is the input of `module`."""

    module: torch.nn.Module
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: Tensor) -> Tensor:
        if self.scale != 1.0:
            raw = raw * self.scale
        return raw if self.cap is None else torch.tanh(raw / self.cap) * self.cap

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(functional.linear(hidden.to(self.weight.device), self.weight, self.bias))


def find_unembedding(model: Attached) -> Unembedding | None:
    """None unless the candidate reproduces the model's real logits on its example."""
    if not model.spec.task.predicts_tokens:
        return None
    linear = {m: p for m in model.module.modules() if (p := Projection.of(m)) and p.is_module}
    outputs: list[Tensor] = []
    flows = record_flow(linear, lambda: outputs.append(model.run_example()))
    last = linear[next(reversed(flows))]
    hidden, logits = flows[last.module][0].input, outputs[0]
    if hidden is None or not last.is_plain or len(flows[last.module]) > 1:
        return None
    if (*hidden.shape[:-1], last.n_out) != logits.shape:
        return None
    weight, bias = last.read()
    added = getattr(model.module, "final_logits_bias", None)
    if added is not None:
        bias = added.flatten() if bias is None else bias + added.flatten()
    config: Any = getattr(model.module, "config", None)
    config = getattr(config, "text_config", config)
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    cap = getattr(config, "final_logit_softcapping", None)
    found = Unembedding(last.module, weight, bias, float(scale), cap)
    tolerance = max(1e-5, 2 * torch.finfo(hidden.dtype).eps)
    return found if relative_error(found(hidden).to(logits.device), logits) <= tolerance else None


def round_trip(model: Attached) -> Tensor | None:
    """Unembedding @ embedding, as (d_model, d_model), for a model with one residual stream."""
    module: Any = model.module
    if not (model.spec.task.causal or model.spec.task.hides_tokens) or "tap" in model.lacks:
        return None
    if hasattr(module, "get_output_embeddings"):
        ends = module.get_input_embeddings(), module.get_output_embeddings()
    else:
        tables = [m for m in module.modules() if isinstance(m, torch.nn.Embedding)]
        last = find_unembedding(model)
        ends = tables[0], last and last.module
    into, out = (getattr(end and ordinary(end), "weight", None) for end in ends)
    if not isinstance(into, Tensor) or not isinstance(out, Tensor) or len(into) != len(out):
        return None
    total = torch.zeros(out.shape[1], into.shape[1], dtype=torch.float64)
    for start in range(0, len(into), 4096):
        rows = [model.store.rows(weight, slice(start, start + 4096)) for weight in (out, into)]
        if any(part.is_meta or not part.is_floating_point() for part in rows):
            return None
        total += (rows[0].float().T @ rows[1].float().to(rows[0].device)).cpu()
    return total
