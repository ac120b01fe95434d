"""Lets a language model sample its own text, as broad calibration data that needs no download.

The idea is that of Williams et al., arXiv 2410.17170. Tokens are drawn at temperature 1 from the
whole distribution, so a rise in loss on them estimates the KL divergence from the sampling model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jinja2
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.batch import Batch, Example, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.options import DataOptions
from headgauge.data.text import count_windows, window_lengths
from headgauge.data.tokens import encode, next_token, window_length, wrapping
from headgauge.engine.running.generating import can_generate, generate
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.models.attached.model import Attached
from headgauge.progress import progress_bar
from headgauge.pruning.cache import kv_cache_size
from headgauge.spelling import option

SOURCE = "text that the intact model sampled"
_LENGTH = 256
# Without a cache the cost grows with the square of the length, so fewer tokens are drawn.
_LENGTH_WITHOUT_CACHE, _MOST_WITHOUT_CACHE = 64, 8192
_CACHE_BYTES, _MOST_ROWS = 2 << 30, 64


def can_sample(model: Attached) -> bool:
    takes_only_tokens = model.example.keys() - {"attention_mask"} == {"input_ids"}
    return model.spec.task.causal and takes_only_tokens and bool(model.spec.vocab_size)


def sample_text(
    model: Attached, options: DataOptions, n_tokens: int, longest: int = _LENGTH
) -> Dataset:
    """Returns about `n_tokens` in examples of at most `longest`, unless `options` say otherwise.

    Each example depends only on the seed and its number.
    """
    has_cache = can_generate(model)
    usual_length = min(longest, _LENGTH if has_cache else _LENGTH_WITHOUT_CACHE)
    length = window_length(model.spec, options, usual_length)
    if not has_cache:
        n_tokens = min(n_tokens // 2, _MOST_WITHOUT_CACHE)
        options = replace(options, long_length=None)
    n_examples = options.limit or max(count_windows(n_tokens, usual_length, options), 1)
    lengths = window_lengths(n_examples, length, options)
    openings = _Openings.of(model, length)
    if length < len(openings.before_any_text) + 2:
        raise HeadgaugeError(f"{option('seq_len', length)} leaves no room for two tokens of text.")

    def data_set(examples: Sequence[Example], spec: InputSpec) -> Dataset:
        return Dataset(
            get=examples.__getitem__,
            size=n_examples,
            spec=spec,
            source=SOURCE,
            max_rows=options.batch_size,
        )

    def write(batch: Batch) -> dict[int, Example]:
        writers = [_Writer(openings, options.seed, number) for number in batch.ids]

        def choose(logits: Float[Tensor, "batch vocabulary"]) -> Int[Tensor, " batch"]:
            drawn = draw(logits[:, : model.spec.vocab_size], [writer.random for writer in writers])
            advance(len(writers))
            pairs = zip(writers, drawn.tolist(), strict=True)
            return torch.tensor([writer.add(token) for writer, token in pairs])

        n_new_tokens = lengths[batch.ids[0]] - 1
        generate(model, torch.tensor([writer.ids for writer in writers]), n_new_tokens, choose)
        return dict(zip(batch.ids, (writer.example for writer in writers), strict=True))

    budget = position_budget(model)
    if has_cache:
        token_bytes = max(kv_cache_size(model) * model.dtype.itemsize, 1)
        budget = min(_CACHE_BYTES // token_bytes, _MOST_ROWS * max(lengths))
    # The blanks only shape the batches, each of which holds one length.
    blanks = data_set(
        [next_token([0] * length) for length in lengths], replace(model.spec, takes_padding=False)
    )
    examples: dict[int, Example] = {}
    with model.evaluating(), progress_bar("Sampling text", sum(lengths) - n_examples) as advance:
        for written in Passes(blanks, blanks.plan(budget)).map(write):
            examples |= written
    return data_set([examples[number] for number in range(n_examples)], model.spec)


def draw(
    logits: Float[Tensor, "batch vocabulary"], generators: Sequence[np.random.Generator]
) -> Int[Tensor, " batch"]:
    """Draws a token for each row with that row's own generator, by a race of exponential times.

    Rounding, which differs with the batch, hardly ever changes the winner of a race, whereas it
    would often move a threshold in a cumulative sum past one of the many rare tokens.
    """
    chances = logits.float().softmax(1)
    if not chances.isfinite().all():
        raise Unsupported("The model's logits are not finite, so it cannot sample text.")
    times = np.stack([random.standard_exponential(logits.shape[1]) for random in generators])
    return (chances / torch.from_numpy(times).to(chances)).argmax(1)


@dataclass(frozen=True, eq=False)
class _Openings:
    """Holds the tokens with which a sampled text may begin.

    From its beginning token alone, a tuned model always falls into the same register. A token from
    anywhere in the vocabulary starts it off in code, in another language or in mid-sentence.
    """

    of_document: list[int]
    of_chat: list[int]  # All that comes before the first words of a user.
    before_any_text: list[int]  # What the tokenizer puts there.
    ordinary_tokens: Int[np.ndarray, " token"]
    end_tokens: set[int]

    @staticmethod
    def of(model: Attached, length: int) -> "_Openings":
        of_chat = _chat_opening(model)
        return _Openings(
            of_document=_named_tokens(model, "bos")[:1],
            of_chat=of_chat if len(of_chat) <= length // 2 else [],
            before_any_text=wrapping(model.spec.tokenizer)[0],
            ordinary_tokens=ordinary_tokens(model),
            end_tokens={*_named_tokens(model, "eos"), *_named_tokens(model, "pad")},
        )

    def from_anywhere(self, random: np.random.Generator) -> list[int]:
        return [*self.before_any_text, int(random.choice(self.ordinary_tokens))]

    def of_example(self, number: int, random: np.random.Generator) -> list[int]:
        """A quarter of the examples open as documents, and a quarter as chats if there are any."""
        fixed = {0: self.of_document, 1: self.of_chat}.get(number % 4)
        return list(fixed or self.from_anywhere(random))


def ordinary_tokens(model: Attached) -> Int[np.ndarray, " token"]:
    """Returns the tokens that the model can read, without those that have a special meaning."""
    spec, tokenizer = model.spec, model.spec.tokenizer
    sizes = [spec.vocab_size, spec.n_embeddings, None if tokenizer is None else len(tokenizer)]
    n_known = min(filter(None, sizes), default=0)
    special = {token for name in ("bos", "eos", "pad") for token in _named_tokens(model, name)}
    special |= {*getattr(tokenizer, "all_special_ids", ())}
    special |= {*getattr(tokenizer, "added_tokens_decoder", ())}
    ordinary = np.setdiff1d(np.arange(n_known), [*special])
    return ordinary if len(ordinary) else np.arange(n_known)


def _named_tokens(model: Attached, name: str) -> list[int]:
    """Returns what the tokenizer and the config each take for a token such as "bos"."""
    owners = model.spec.tokenizer, getattr(model.module, "config", None)
    ids = (getattr(owner, f"{name}_token_id", None) for owner in owners)
    return [i for i in ids if isinstance(i, int) and 0 <= i < (model.spec.vocab_size or 0)]


def _chat_opening(model: Attached) -> list[int]:
    tokenizer = model.spec.tokenizer
    if not getattr(tokenizer, "chat_template", None):
        return []
    mark = "\ue000"  # A private-use character, which stands for the user's words.
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError):
        return []
    return encode(tokenizer, text.partition(mark)[0].rstrip(" ")) if mark in text else []


class _Writer:
    """Holds one example as it grows. The tokens of an opening are forced, and so are not scored."""

    def __init__(self, openings: _Openings, seed: int, number: int) -> None:
        self.random = np.random.default_rng([seed, number, 2])
        self._openings = openings
        first, *self._forced = openings.of_example(number, self.random)
        self.ids = [first]
        self._is_scored: list[bool] = []

    def add(self, drawn: int) -> int:
        """Appends the next forced token, or else the one that was drawn, and returns it."""
        self._is_scored.append(not self._forced)
        self.ids.append(self._forced.pop(0) if self._forced else drawn)
        # Some models never leave the end of a text.
        if not self._forced and self._openings.end_tokens.issuperset(self.ids[-2:]):
            self._forced = self._openings.from_anywhere(self.random)
        return self.ids[-1]

    @property
    def example(self) -> Example:
        return next_token(self.ids, torch.tensor([*self._is_scored, False]))
