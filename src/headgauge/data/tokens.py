"""Token ids to examples: what is scored depends on the model's task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headgauge.batch import MAIN, Example, Inputs, InputSpec
from headgauge.data.dataset import DataOptions
from headgauge.errors import HeadgaugeError, Unsupported, cause
from headgauge.spelling import option
from headgauge.tasks import Targets

Ids = Sequence[int] | Int[Tensor, " seq"]
DEFAULT_WINDOW = 128
_LONGEST_ROW = 2048
_MASKED_SHARE = 0.15
_MOST_CHARACTERS_PER_TOKEN = 64


def require_tokenizer(spec: InputSpec) -> Any:
    if spec.tokenizer is None:
        raise Unsupported(
            f"{spec.failures.get('tokenizer', 'No tokenizer was found for this model.')} "
            "Without one the model cannot read text; pass token ids "
            f"(a .npy file) as {option('data')}, or name a tokenizer with {option('tokenizer')}."
        )
    return spec.tokenizer


def encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def clipped(text: str, tokenizer: Any, length: int) -> str:
    """More than enough of `text` for `length` tokens. Tokenising takes 200 bytes a character."""
    most = _MOST_CHARACTERS_PER_TOKEN * max(length, _LONGEST_ROW)
    return text[-most:] if getattr(tokenizer, "truncation_side", None) == "left" else text[:most]


def wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that a tokenizer puts before and after a text."""
    if tokenizer is None:
        return [], []
    bare, wrapped = encode(tokenizer, "a"), list(tokenizer("a")["input_ids"])
    start = wrapped.index(bare[0]) if bare else len(wrapped)
    return wrapped[:start], wrapped[start + len(bare) :]


def window_length(spec: InputSpec, options: DataOptions, default: int | None = None) -> int:
    default = default or options.text_length or DEFAULT_WINDOW
    if options.seq_len and spec.max_length and options.seq_len > spec.max_length:
        raise HeadgaugeError(
            f"{option('seq_len', options.seq_len)} is more than the {spec.max_length} tokens that "
            "the model takes."
        )
    return options.seq_len or min(default, spec.max_length or default)


def row_length(spec: InputSpec, options: DataOptions) -> int:
    """How many tokens of a table's row are kept."""
    return window_length(spec, options, _LONGEST_ROW)


def from_ids(ids: Ids, spec: InputSpec, *, seed: int, number: int) -> Example:
    """The default example for a run of tokens. `number` seeds whatever is random."""
    ids = torch.as_tensor(ids, dtype=torch.long)
    if not spec.scored and spec.task.has_decoder:  # The decoder takes its first step.
        return paired({"input_ids": ids}, ids[-1:], spec)
    if not spec.scored and spec.task.predicts_tokens:
        return Example(inputs={"input_ids": ids}, masks={MAIN: torch.ones_like(ids).bool()})
    if spec.task.causal:
        return next_token(ids)
    if spec.task.has_decoder:  # The first half is given, and the second predicted.
        half = len(ids) // 2
        ending = ids[len(ids) - len(wrapping(spec.tokenizer)[1]) :]
        return paired({"input_ids": torch.cat([ids[:half], ending])}, ids[half:], spec)
    if spec.task.targets is Targets.TAGS:
        unknown = getattr(spec.tokenizer, "unk_token_id", None)
        special = [i for i in getattr(spec.tokenizer, "all_special_ids", ()) if i != unknown]
        words = ~torch.isin(ids, torch.tensor(special, dtype=torch.long))
        return Example(inputs={"input_ids": ids}, masks={MAIN: words})
    if not spec.task.hides_tokens:
        return Example(inputs={"input_ids": ids})
    if getattr(spec.tokenizer, "mask_token_id", None) is None:
        return Example(inputs={"input_ids": ids}, masks={MAIN: torch.ones_like(ids).bool()})
    ordinary = np.flatnonzero(~np.isin(ids.numpy(), spec.tokenizer.all_special_ids))
    count = max(1, round(_MASKED_SHARE * len(ordinary)))
    hidden = torch.zeros_like(ids).bool()
    hidden[np.random.default_rng([seed, number]).permutation(ordinary)[:count]] = True
    return fill_in(ids, hidden, spec)


def next_token(ids: Ids, scored: Bool[Tensor, " seq"] | None = None, name: str = MAIN) -> Example:
    """Each position predicts the next token. `scored` marks the positions that count."""
    ids = torch.as_tensor(ids, dtype=torch.long)
    has_next = torch.arange(len(ids)) < len(ids) - 1
    mask = has_next if scored is None else has_next & scored
    return Example(inputs={"input_ids": ids}, targets=ids.roll(-1), masks={name: mask})


def fill_in(
    ids: Int[Tensor, " seq"], hidden: Bool[Tensor, " seq"], spec: InputSpec, name: str = MAIN
) -> Example:
    inputs = {"input_ids": ids.masked_fill(hidden, spec.tokenizer.mask_token_id)}
    return Example(inputs=inputs, targets=ids, masks={name: hidden})


def paired(source: Inputs, target: Ids, spec: InputSpec) -> Example:
    """Teacher forcing. Special tokens that open the target, such as a language, are given."""
    if spec.decoder_start_id is None:
        raise HeadgaugeError("The model's config has no decoder_start_token_id.")
    ids = [int(token) for token in target]
    ids = ids[1:] if ids[:1] == [spec.decoder_start_id] else ids
    opening = {*wrapping(spec.tokenizer)[0]}
    scored = torch.tensor([token not in opening for token in ids]).cumsum(0) > 0
    return Example(
        inputs=source | {"decoder_input_ids": torch.tensor([spec.decoder_start_id, *ids[:-1]])},
        targets=torch.tensor(ids),
        masks={MAIN: scored},
    )


def read_npy(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, OSError) as error:
        raise HeadgaugeError(f"{path} is not a .npy file of numbers ({cause(error)}).") from error
