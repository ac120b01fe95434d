"""Text that a language model samples itself, as broad calibration data that needs no download.

The idea is that of Williams et al., arXiv 2410.17170. Tokens are drawn at temperature 1 from the
whole distribution, so a rise in loss on them estimates the KL divergence from the sampling model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jinja2
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Batch, Example
from headgauge.data.dataset import DataOptions, Dataset
from headgauge.data.tokens import encode, next_token, window_length, wrapping
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.models.attached.model import Attached
from headgauge.progress import track
from headgauge.pruning.calibrating.decoding import Step, cached_steps, has_cache, plain_steps
from headgauge.pruning.figures.comparing import kv_cache_bytes
from headgauge.spelling import option

SOURCE = "text that the intact model sampled"
_LENGTH = 256
# Without a cache the cost grows with the square of the length, so fewer tokens are drawn.
_LENGTH_WITHOUT_CACHE, _MOST_WITHOUT_CACHE = 64, 8192
_CACHE_BYTES, _MOST_ROWS = 2 << 30, 64
_BLOCK = 256


def can_sample(model: Attached) -> bool:
    takes_only_tokens = model.example.keys() - {"attention_mask"} == {"input_ids"}
    return model.spec.task.causal and takes_only_tokens and bool(model.spec.vocab_size)


def sample_text(
    model: Attached, options: DataOptions, n_tokens: int, longest: int = _LENGTH
) -> Dataset:
    """`options` overrule the two sizes. Each example depends only on the seed and its number."""
    with model.evaluating():
        cached = has_cache(model)
    usual = min(longest, _LENGTH if cached else _LENGTH_WITHOUT_CACHE)
    length = window_length(model.spec, options, usual)
    n_tokens = n_tokens if cached else min(n_tokens // 2, _MOST_WITHOUT_CACHE)
    count = options.limit or n_tokens // usual
    openings = _Openings.of(model, length)
    if length < len(openings.before) + 2:
        raise HeadgaugeError(f"{option('seq_len', length)} leaves no room for two tokens of text.")

    def data_set(examples: Sequence[Example]) -> Dataset:
        return Dataset(
            get=examples.__getitem__,
            size=count,
            spec=model.spec,
            source=SOURCE,
            max_rows=options.batch_size,
        )

    def write(batch: Batch) -> list[Example]:
        writers = [_Writer(openings, options.seed, number) for number in batch.ids]
        step = cached_steps(model, length) if cached else plain_steps(model)
        return _written(writers, step, length, model.spec.vocab_size, advance)

    budget = position_budget(model)
    if cached:
        fitting = _CACHE_BYTES // max(kv_cache_bytes(model), 1)
        budget = min(fitting, _MOST_ROWS * length)
    blank = data_set([next_token([0] * length)] * count)
    with model.evaluating(), track("Sampling text", count * (length - 1)) as advance:
        parts = list(Passes(blank, blank.plan(budget)).map(write))
    return data_set([example for part in parts for example in part])


@dataclass(frozen=True, eq=False)
class _Openings:
    """From its beginning token alone, a tuned model always falls into the same register. A token
    from anywhere in the vocabulary starts it off in code, in another language or in mid-sentence.
    """

    beginning: list[int]
    chat: list[int]  # All that comes before the first words of a user.
    before: list[int]  # What the tokenizer puts before every text.
    ordinary: Int[np.ndarray, " token"]
    endings: set[int]

    @staticmethod
    def of(model: Attached, length: int) -> "_Openings":
        tokenizer, size = model.spec.tokenizer, model.spec.vocab_size or 0
        owners = tokenizer, getattr(model.module, "config", None)

        def named(name: str) -> list[int]:
            found = (getattr(owner, f"{name}_token_id", None) for owner in owners)
            return [token for token in found if isinstance(token, int) and 0 <= token < size]

        beginning, endings = named("bos")[:1], {*named("eos"), *named("pad")}
        special = {*beginning, *endings, *getattr(tokenizer, "all_special_ids", ())}
        special |= {*getattr(tokenizer, "added_tokens_decoder", ())}
        known = min(size, len(tokenizer)) if tokenizer is not None else size
        ordinary = np.setdiff1d(np.arange(known), [*special])
        chat = _chat_opening(model)
        return _Openings(
            beginning=beginning,
            chat=chat if len(chat) <= length // 2 else [],
            before=wrapping(tokenizer)[0],
            ordinary=ordinary if len(ordinary) else np.arange(size),
            endings=endings,
        )

    def anywhere(self, rng: np.random.Generator) -> list[int]:
        return [*self.before, int(rng.choice(self.ordinary))]

    def of_example(self, number: int, rng: np.random.Generator) -> list[int]:
        """A quarter are documents from their beginning, and a quarter chats if it has any."""
        return list({0: self.beginning, 1: self.chat}.get(number % 4) or self.anywhere(rng))


def _chat_opening(model: Attached) -> list[int]:
    tokenizer, mark = model.spec.tokenizer, "\ue000"
    if not getattr(tokenizer, "chat_template", None):
        return []
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError):
        return []
    return encode(tokenizer, text.partition(mark)[0].rstrip(" ")) if mark in text else []


class _Writer:
    """One example as it grows. Tokens of an opening are given, and so are not scored."""

    def __init__(self, openings: _Openings, seed: int, number: int) -> None:
        self.openings, self.rng = openings, np.random.default_rng([seed, number, 2])
        first, *self.given = openings.of_example(number, self.rng)
        self.ids, self.scored = [first], list[bool]()

    def add(self, drawn: int) -> None:
        self.scored.append(not self.given)
        self.ids.append(self.given.pop(0) if self.given else drawn)
        # Some models never leave the end of a text.
        if not self.given and self.openings.endings.issuperset(self.ids[-2:]):
            self.given = self.openings.anywhere(self.rng)

    @property
    def example(self) -> Example:
        return next_token(self.ids, torch.tensor([*self.scored, False]))


def _written(
    writers: Sequence[_Writer],
    step: Step,
    length: int,
    vocab_size: int | None,
    advance: Callable[[float], None],
) -> list[Example]:
    ids = torch.tensor([writer.ids for writer in writers])
    for _ in range(length - 1):
        drawn = draw(step(ids)[:, :vocab_size], [writer.rng for writer in writers])
        for writer, token in zip(writers, drawn.tolist(), strict=True):
            writer.add(token)
        ids = torch.cat([ids, torch.tensor([writer.ids[-1:] for writer in writers])], dim=1)
        advance(len(writers))
    return [writer.example for writer in writers]


def draw(
    logits: Float[Tensor, "batch vocabulary"], rngs: Sequence[np.random.Generator]
) -> Int[Tensor, " batch"]:
    """A token for each row: a block of the vocabulary, then one in it, each by an exponential race.

    Rounding, which differs with the batch, hardly ever changes the winner of a race, whereas it
    would often move a threshold in a cumulative sum past one of the many rare tokens.
    """
    n_blocks = math.ceil(logits.shape[1] / _BLOCK)
    chances = functional.pad(logits.float().softmax(1), (0, -logits.shape[1] % _BLOCK))
    chances = chances.unflatten(1, (n_blocks, _BLOCK))
    if not (totals := chances.sum(2)).isfinite().all():
        raise Unsupported("The model's logits are not finite, so it cannot sample text.")
    times = np.stack([rng.standard_exponential(n_blocks + _BLOCK) for rng in rngs])
    outer, inner = torch.from_numpy(times).to(chances).split([n_blocks, _BLOCK], dim=1)
    block = (totals / outer).argmax(1)
    within = chances.take_along_dim(block[:, None, None], 1)[:, 0]
    return block * _BLOCK + (within / inner).argmax(1)
