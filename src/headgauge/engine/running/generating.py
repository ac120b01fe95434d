"""Lets a language model write on, with its own `generate()` where it has that of transformers."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headgauge.batch import Inputs
from headgauge.engine.running.passes import halved_to_fit
from headgauge.models.attached.library import is_transformers, placed
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import swapped

# It gives each row's next token, from the model's logits for that token.
Chooser = Callable[[Float[Tensor, "batch vocabulary"]], Int[Tensor, " batch"]]
_PROMPTS_AT_ONCE = 32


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
    *,
    is_real: Int[Tensor, "batch seq"] | None = None,
) -> Int[Tensor, "batch longer_seq"]:
    """Returns `ids` with exactly `n_tokens` more in each row.

    With `encoder_inputs`, the `ids` are those of a decoder. If the model `can_generate`, they may
    be padded on the left, as `is_real` then shows.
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
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids) if is_real is None else is_real,
    }
    # The checkpoint's own settings would bend the logits, and stop a row at its end token.
    settings = GenerationConfig(max_new_tokens=n_tokens, do_sample=False, use_cache=True)
    write = module.generate
    if encoder_inputs:
        inputs = encoder_inputs | {"decoder_input_ids": ids}
        settings.decoder_start_token_id = int(ids[0, 0])
        write = partial(GenerationMixin.generate, module)  # Whisper's own would open the text anew.
    with swapped(vars(module), "generation_config", settings):
        return write(**placed(module, inputs), logits_processor=[allow_only_the_chosen]).cpu()


def end_tokens(model: Attached) -> set[int]:
    """Returns the tokens with which the model ends a text."""
    stated = getattr(vars(model.module).get("generation_config"), "eos_token_id", None)
    if stated is None:
        stated = getattr(model.spec.tokenizer, "eos_token_id", None)
    tokens = stated if isinstance(stated, list) else [stated]
    return {token for token in tokens if token is not None}


def likeliest_replies(
    model: Attached, prompts: Sequence[Int[Tensor, " seq"]], n_tokens: int
) -> list[Int[Tensor, " reply"]]:
    """Returns a causal model's reply to each prompt, up to its end token or `n_tokens`."""
    ends = torch.tensor(sorted(end_tokens(model)), dtype=torch.long)

    def replies_to(some: Sequence[Tensor]) -> list[Tensor]:
        ids = pad_sequence(list(some), True, model.spec.pad_id, "left")
        is_real = pad_sequence([torch.ones_like(prompt) for prompt in some], True, 0, "left")
        room = model.spec.max_length - ids.shape[1] if model.spec.max_length else n_tokens
        length = max(min(n_tokens, room), 1)
        written = generate(model, ids, length, lambda logits: logits.argmax(1), is_real=is_real)
        replies = written[:, -length:]
        is_end = torch.isin(replies, ends).long()
        return [
            reply[kept] for reply, kept in zip(replies, is_end.cumsum(1) == is_end, strict=True)
        ]

    takes_batches = can_generate(model) and model.spec.takes_padding
    longest_with_room = (model.spec.max_length or math.inf) - n_tokens
    replies: list[Tensor] = []
    with model.evaluating():
        while waiting := prompts[len(replies) :][:_PROMPTS_AT_ONCE]:
            # A prompt that leaves no room goes alone, or it would shorten the others' replies.
            with_room = list(
                itertools.takewhile(lambda ids: len(ids) <= longest_with_room, waiting)
            )
            size = max(len(with_room), 1) if takes_batches else 1
            replies += halved_to_fit(lambda count: replies_to(waiting[:count]), size)[0]
    return replies
