"""Lets a language model write on, with its own `generate()` where it has that of transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.batch import Inputs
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
    model: Attached,
    ids: Int[Tensor, "batch seq"],
    n_tokens: int,
    choose: Chooser,
    encoder_inputs: Inputs | None = None,
) -> Int[Tensor, "batch longer_seq"]:
    """Returns `ids`, which have no padding, with exactly `n_tokens` more in each row.

    With `encoder_inputs`, the `ids` are those of a decoder.
    """
    if not can_generate(model):
        for _ in range(n_tokens):
            chosen = choose(model.run({"input_ids": ids})[:, -1])
            ids = torch.cat([ids, chosen[:, None].to(ids.device)], dim=1)
        return ids

    from transformers import GenerationConfig, GenerationMixin

    def allow_only_the_chosen(_ids: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits)[:, None].to(logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

    module: Any = model.module
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # The checkpoint's own settings would bend the logits, and stop a row at its end token.
    settings = GenerationConfig(max_new_tokens=n_tokens, do_sample=False, use_cache=True)
    write = module.generate
    if encoder_inputs:
        inputs = encoder_inputs | {"decoder_input_ids": ids}
        settings.decoder_start_token_id = int(ids[0, 0])
        write = partial(GenerationMixin.generate, module)  # Whisper's own would open the text anew.
    with swapped(vars(module), "generation_config", settings):
        return write(**placed(module, inputs), logits_processor=[allow_only_the_chosen]).cpu()
