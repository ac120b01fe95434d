"""Tokenises text, and turns token ids into examples that score what the model predicts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headgauge.batch import MAIN, Example, Inputs, InputSpec
from headgauge.data.options import DataOptions
from headgauge.errors import HeadgaugeError, Unsupported, first_line
from headgauge.spelling import option

Ids = Sequence[int] | Int[Tensor, " seq"]
DEFAULT_WINDOW = 128
_LONGEST_ROW = 2048
_MASKED_SHARE = 0.15
_MOST_CHARACTERS_PER_TOKEN = 64


def require_tokenizer(spec: InputSpec) -> Any:
    """Returns the model's tokenizer, or says why there is none and what to do."""
    if spec.tokenizer is None:
        raise Unsupported(
            f"{spec.failures.get('tokenizer', 'No tokenizer was found for this model.')} "
            "Without one the model cannot read text; pass token ids "
            f"(a .npy file) as {option('data')}, or name a tokenizer with {option('tokenizer')}."
        )
    return spec.tokenizer


def encode(tokenizer: Any, text: str) -> list[int]:
    """Returns the token ids of a text, without special tokens."""
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def most_characters(length: int) -> int:
    """Returns more than enough characters for `length` tokens.

    Longer texts are cut before they are tokenised, which takes 200 bytes a character.
    """
    return _MOST_CHARACTERS_PER_TOKEN * max(length, _LONGEST_ROW)


def clipped(text: str, tokenizer: Any, length: int) -> str:
    """Cuts a text to `most_characters(length)`, on the side where the tokenizer would cut it."""
    longest = most_characters(length)
    cuts_left = getattr(tokenizer, "truncation_side", None) == "left"
    return text[-longest:] if cuts_left else text[:longest]


def wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the special tokens that a tokenizer puts before a text, and those after it."""
    if tokenizer is None:
        return [], []
    bare = encode(tokenizer, "a")
    wrapped = list(tokenizer("a")["input_ids"])
    start = wrapped.index(bare[0]) if bare else len(wrapped)
    return wrapped[:start], wrapped[start + len(bare) :]


def opening(tokenizer: Any) -> list[int]:
    """Returns what opens a causal model's prompt: the tokenizer's own prefix, or else its BOS."""
    before, _ = wrapping(tokenizer)
    beginning = getattr(tokenizer, "bos_token_id", None)
    return before or ([] if beginning is None else [beginning])


def window_length(spec: InputSpec, options: DataOptions, default: int | None = None) -> int:
    """Returns the user's `seq_len`, or else a default that the model can take."""
    default = default or options.text_length or DEFAULT_WINDOW
    if options.seq_len and spec.max_length and options.seq_len > spec.max_length:
        raise HeadgaugeError(
            f"{option('seq_len', options.seq_len)} is more than the {spec.max_length} tokens that "
            "the model takes."
        )
    return options.seq_len or min(default, spec.max_length or default)


def row_length(spec: InputSpec, options: DataOptions) -> int:
    """Returns how many tokens of a table's row are kept."""
    return window_length(spec, options, _LONGEST_ROW)


def from_ids(ids: Ids, spec: InputSpec, *, seed: int, number: int) -> Example:
    """Returns the example for a run of tokens without labels. `number` seeds what is random."""
    ids = torch.as_tensor(ids, dtype=torch.long)
    task = spec.task
    if not task.scores_positions:
        return Example(inputs={"input_ids": ids})
    if not task.predicts_tokens:
        return _scoring_ordinary_tokens(ids, spec)
    if task.has_decoder:
        return _decoding_second_half(ids, spec) if spec.scored else _decoding_one_step(ids, spec)
    if spec.scored and task.causal:
        return next_token(ids)
    if spec.scored and getattr(spec.tokenizer, "mask_token_id", None) is not None:
        return _hiding_at_random(ids, spec, np.random.default_rng([seed, number]))
    return Example(inputs={"input_ids": ids}, masks={MAIN: torch.ones_like(ids).bool()})


def _scoring_ordinary_tokens(ids: Int[Tensor, " seq"], spec: InputSpec) -> Example:
    """Scores every token that stands for text, which the unknown token does too."""
    unknown = getattr(spec.tokenizer, "unk_token_id", None)
    special = [i for i in getattr(spec.tokenizer, "all_special_ids", ()) if i != unknown]
    is_ordinary = ~torch.isin(ids, torch.tensor(special, dtype=torch.long))
    return Example(inputs={"input_ids": ids}, masks={MAIN: is_ordinary})


def _decoding_second_half(ids: Int[Tensor, " seq"], spec: InputSpec) -> Example:
    """Gives the first half to the encoder and predicts the second, each wrapped as a whole text."""
    half = len(ids) // 2
    before, after = wrapping(spec.tokenizer)
    source = torch.cat([ids[:half], ids[len(ids) - len(after) :]])
    return paired({"input_ids": source}, torch.cat([ids[: len(before)], ids[half:]]), spec)


def _decoding_one_step(ids: Int[Tensor, " seq"], spec: InputSpec) -> Example:
    return paired({"input_ids": ids}, ids[-1:], spec)


def _hiding_at_random(
    ids: Int[Tensor, " seq"], spec: InputSpec, rng: np.random.Generator
) -> Example:
    ordinary = np.flatnonzero(~np.isin(ids.numpy(), spec.tokenizer.all_special_ids))
    n_hidden = max(1, round(_MASKED_SHARE * len(ordinary)))
    hidden = torch.zeros_like(ids).bool()
    hidden[rng.permutation(ordinary)[:n_hidden]] = True
    return fill_in(ids, hidden, spec)


def next_token(ids: Ids, scored: Bool[Tensor, " seq"] | None = None, name: str = MAIN) -> Example:
    """Has each position predict the next token. `scored` marks those that count in mask `name`."""
    ids = torch.as_tensor(ids, dtype=torch.long)
    has_next = torch.arange(len(ids)) < len(ids) - 1
    mask = has_next if scored is None else has_next & scored
    return Example(inputs={"input_ids": ids}, targets=ids.roll(-1), masks={name: mask})


def fill_in(
    ids: Int[Tensor, " seq"], hidden: Bool[Tensor, " seq"], spec: InputSpec, name: str = MAIN
) -> Example:
    """Puts the mask token in place of the `hidden` tokens, and scores those in mask `name`."""
    inputs = {"input_ids": ids.masked_fill(hidden, spec.tokenizer.mask_token_id)}
    return Example(inputs=inputs, targets=ids, masks={name: hidden})


def with_position_targets(inputs: Inputs, targets: Int[Tensor, " seq"]) -> Example:
    """Scores each position against its target. A target below zero is not scored."""
    return Example(inputs=inputs, targets=targets.long().clamp_min(0), masks={MAIN: targets >= 0})


def paired(source: Inputs, labels: Ids, spec: InputSpec) -> Example:
    """Has a decoder predict `labels` from `source`, as the model's own loss does.

    A label below zero is not scored, and the decoder reads the padding token in its place.
    """
    if spec.decoder_start is None:
        raise HeadgaugeError("The model's config has no decoder_start_token_id.")
    labels = torch.as_tensor(labels, dtype=torch.long)
    decoder_ids = labels.where(labels >= 0, spec.pad_id).roll(1)
    if spec.decoder_start != "last":
        decoder_ids[:1] = spec.decoder_start
    return with_position_targets(source | {"decoder_input_ids": decoder_ids}, labels)


def read_npy(path: Path) -> np.ndarray:
    """Maps a .npy file into memory, so that only the rows that are used are read."""
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, OSError) as error:
        raise HeadgaugeError(
            f"{path} is not a .npy file of numbers ({first_line(error)})."
        ) from error
