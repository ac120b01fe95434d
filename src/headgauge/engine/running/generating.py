"""Lets a causal model write on, with its own `generate()` where it has that of transformers."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.models.attached.library import is_transformers, placed
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import swapped

# It gives each row's next token, from the model's logits for that token.
Chooser = Callable[[Float[Tensor, "batch vocabulary"]], Int[Tensor, " batch"]]


def can_generate(model: Attached) -> bool:
    """Says whether the model brings transformers' `generate()`, and with it a cache."""
    module: Any = model.module
    return is_transformers(module) and module.can_generate()


def generate(
    model: Attached, ids: Int[Tensor, "batch seq"], n_tokens: int, choose: Chooser
) -> Int[Tensor, "batch longer_seq"]:
    """Returns `ids`, which have no padding, with exactly `n_tokens` more in each row."""
    if not can_generate(model):
        for _ in range(n_tokens):
            chosen = choose(model.run({"input_ids": ids})[:, -1])
            ids = torch.cat([ids, chosen[:, None].to(ids.device)], dim=1)
        return ids

    from transformers import GenerationConfig

    def allow_only_the_chosen(_ids: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits)[:, None].to(logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

    module: Any = model.module
    inputs = placed(module, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    # The checkpoint's own settings would bend the logits, and stop a row at its end token.
    settings = GenerationConfig(max_new_tokens=n_tokens, do_sample=False, use_cache=True)
    with swapped(vars(module), "generation_config", settings):
        return module.generate(**inputs, logits_processor=[allow_only_the_chosen]).cpu()
