"""Lets the intact and the pruned model continue a few prompts, and times them as they write."""

import itertools
import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from headgauge.batch import Batch, Inputs
from headgauge.data.dataset import Dataset
from headgauge.data.sampling import take_ids
from headgauge.data.showing import text_of
from headgauge.engine.running.generating import end_tokens, generate
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import upcast
from headgauge.results.pruning import Sample

_N_PROMPTS = 3
_PROMPT_LENGTH = 16  # Of running text, which has no prompt of its own.
_REPLY_LENGTH = 32


class Replies(NamedTuple):
    tokens_per_second: tuple[float, float]  # Before and after.
    samples: tuple[Sample, ...]


class _Prompt(NamedTuple):
    ids: Int[Tensor, "1 seq"]  # For a model with a decoder, those with which that starts.
    encoder_inputs: Inputs | None


def replies(before: Attached, after: Attached, data: Dataset, dtype: torch.dtype | None) -> Replies:
    """Writes the likeliest tokens with a cache, one prompt at a time, and the models in turns.

    Both go on past the end of a text, so that they are timed on equally many tokens.
    """
    prompts = [_prompt(data.batch([i]), data) for i in take_ids(data.size, _N_PROMPTS, seed=0)]
    for model in (before, after):
        _timed_reply(model, prompts[0], dtype, n_tokens=2)  # It warms up.
    speeds, samples = [], []
    for prompt in prompts:
        room = (data.spec.max_length or _REPLY_LENGTH + prompt.ids.shape[1]) - prompt.ids.shape[1]
        n_tokens = max(min(_REPLY_LENGTH, room), 1)
        (old, old_seconds), (new, new_seconds) = (
            _timed_reply(model, prompt, dtype, n_tokens) for model in (before, after)
        )
        speeds.append((n_tokens / old_seconds, n_tokens / new_seconds))
        texts = [_text_before_end(tokens, before) for tokens in (old, new)]
        samples.append(Sample(prompt=_shown(prompt, data), before=texts[0], after=texts[1]))
    old_speed, new_speed = map(statistics.median, zip(*speeds, strict=True))
    return Replies((old_speed, new_speed), tuple(samples))


def _prompt(example: Batch, data: Dataset) -> _Prompt:
    """Returns all that comes before the example's first scored token, or the start of a text."""
    length = int(example.scored[0].int().argmax()) + 1
    if data.spec.task.has_decoder:
        inputs = {key: x for key, x in example.inputs.items() if not key.startswith("decoder_")}
        return _Prompt(example.inputs["decoder_input_ids"][:, :length], inputs)
    if not data.answers:
        length = max(length, _PROMPT_LENGTH)
    return _Prompt(example.inputs["input_ids"][:, :length], None)


def _timed_reply(
    model: Attached, prompt: _Prompt, dtype: torch.dtype | None, n_tokens: int
) -> tuple[list[int], float]:
    with model.evaluating(), upcast(model.module, dtype) if dtype else nullcontext():
        started = time.perf_counter()
        ids = generate(
            model, prompt.ids, n_tokens, lambda logits: logits.argmax(1), prompt.encoder_inputs
        )
        return ids[0, -n_tokens:].tolist(), time.perf_counter() - started


def _text_before_end(tokens: Sequence[int], model: Attached) -> str:
    ends = end_tokens(model)
    return text_of(list(itertools.takewhile(lambda t: t not in ends, tokens)), model.spec)


def _shown(prompt: _Prompt, data: Dataset) -> str:
    ids = prompt.encoder_inputs.get("input_ids") if prompt.encoder_inputs else prompt.ids
    return (
        "(a recording or picture)"
        if ids is None
        else text_of(ids[0].tolist(), data.spec, plain=True)
    )
