"""Scores a language model's changed output on a sample of its vocabulary.

A loss needs the log-sum-exp of all logits, which is half the work of a small model's ablated pass.
Let `p` be the intact prediction, `d` the change of the logits, and `E` a mean under `p`. Then the
log-sum-exp changes by `E[d] + log(1 + E[exp(s) - 1 - s])`, where `s = d - E[d]`.

The first term is exact, and one dot product. The second is the KL divergence from the intact
prediction. It is estimated from a few tokens, and is small for most heads. Where it is not, the
row is scored on the whole vocabulary, since unlikely tokens may then have become likely.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.engine.scoring.outputs import (
    HiddenOutput,
    Output,
    VocabularyChunks,
)
from headgauge.engine.scoring.scorer import Scorer
from headgauge.models.attached.unembedding import Unembedding

N_TOKENS = 1024  # Drawn for each stretch of an example.
_LEAST_VOCABULARY = 8 * N_TOKENS
_FEWEST_ROWS, _MOST_ROWS = 4, 64  # Of a stretch. Fewer would not repay the drawing.
_LARGEST_SAMPLED_KL = 0.25  # In nats.
_N_KEPT = 32  # Stretches, since later rounds of a sweep come back to the same examples.


@dataclass(frozen=True, eq=False)
class _Stretch:
    """Holds the tokens that were drawn for some rows of one example, and the intact values."""

    unembedding: Unembedding  # Of the drawn tokens alone.
    hidden: Float[Tensor, "row d_model"]
    raw: Float[Tensor, "row token"]  # The logits before any scale or cap.
    weights: Float[Tensor, "row token"]  # Each token's probability, over its chance to be drawn.
    log_partition: Float[Tensor, " row"]
    gradient: Float[Tensor, "row d_model"]  # Of the log-sum-exp, for the hidden state.

    @staticmethod
    def drawn(intact: HiddenOutput, rows: Int[Tensor, " row"], seed: list[int]) -> "_Stretch":
        unembedding = intact.unembedding
        raw = intact.raw(rows)
        logits = unembedding.finish(raw)
        probabilities = logits.softmax(1)
        by_token = probabilities * unembedding.slope(logits)
        tokens, chances = _draw(probabilities.norm(dim=0), np.random.default_rng(seed))
        return _Stretch(
            unembedding=unembedding.of_tokens(tokens),
            hidden=intact.rows[rows],
            raw=raw[:, tokens],
            weights=probabilities[:, tokens] / chances,
            log_partition=logits.logsumexp(1),
            gradient=by_token @ unembedding.weight,
        )

    def estimate(self, hidden: Float[Tensor, "copy row d_model"]) -> Float[Tensor, "copy row"]:
        """Returns the log-sum-exp for other hidden states, or NaN where the sample will not do."""
        unembedding = self.unembedding
        step = hidden - self.hidden
        mean_change = (step * self.gradient).sum(2, keepdim=True)
        raw_change = step @ unembedding.weight.T
        logits = unembedding.finish(self.raw)
        change = unembedding.finish(self.raw + raw_change) - logits
        # Under a cap, only the linear part of the change has a known mean.
        linear_change = raw_change * unembedding.slope(logits)
        excess = (change - mean_change).expm1() - (linear_change - mean_change)
        kl = (self.weights * excess).sum(2).log1p()
        estimate = self.log_partition + mean_change[..., 0] + kl
        return estimate.where(kl.abs() <= _LARGEST_SAMPLED_KL, torch.nan)


_Placed = tuple[Int[Tensor, "copy row"], _Stretch]  # A stretch, and its rows in a batch.


def _draw(
    sizes: Float[Tensor, " vocabulary"], random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Draws tokens in proportion to `sizes`, and returns them with their chances.

    This is priority sampling (Duffield, Lund and Thorup), which gives sums without bias.
    """
    uniform = torch.from_numpy(1 - random.random(len(sizes))).to(sizes)
    priorities, tokens = (sizes / uniform).topk(N_TOKENS + 1)
    chances = sizes[tokens[:-1]] / priorities[-1]
    return tokens[:-1], chances.nan_to_num(1).clamp_max(1)


class VocabularySampler:
    """Draws tokens for the examples of one data set. An example's draws depend on no other's."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._recent: dict[tuple[int, int], _Stretch] = {}  # By example, and number within it.

    def for_batch(self, intact: Output, scorer: Scorer) -> Callable[[Output], Output]:
        """Returns the function that puts an output of the batch on the sample, where that pays."""
        # An accelerator would have to wait after each pass, to learn which rows need all tokens.
        if not isinstance(intact, HiddenOutput) or intact.device.type != "cpu":
            return lambda output: output
        # In 16 bits, a loss relies on the answer's logit being rounded as in the sum of all.
        if len(intact.unembedding.weight) < _LEAST_VOCABULARY or intact.rows.itemsize < 4:
            return lambda output: output
        stretches = functools.cache(lambda: list(self._stretches(intact, scorer)))
        return lambda output: _SampledOutput(output.rows, intact.chunks, stretches)

    def _stretches(self, intact: HiddenOutput, scorer: Scorer) -> Iterator[_Placed]:
        """Yields each stretch of each example with its rows. Copies of an example share one."""
        ids = scorer.batch.ids
        example_of_row = torch.tensor(ids)[scorer.where[0]]
        for example, n_copies in Counter(ids).items():
            rows = (example_of_row == example).nonzero()[:, 0]
            n_rows = len(rows) // n_copies
            if n_rows < _FEWEST_ROWS:
                continue
            parts = rows.view(n_copies, n_rows).tensor_split(math.ceil(n_rows / _MOST_ROWS), 1)
            for number, part in enumerate(parts):
                stretch = self._recent.pop((example, number), None)
                stretch = stretch or _Stretch.drawn(intact, part[0], [self._seed, example, number])
                self._recent[example, number] = stretch
                if len(self._recent) > _N_KEPT:
                    del self._recent[next(iter(self._recent))]
                yield part, stretch


class _SampledOutput(HiddenOutput):
    """Takes the log-sum-exp from the drawn tokens, and from all where those do not serve."""

    def __init__(
        self, rows: Tensor, chunks: VocabularyChunks, stretches: Callable[[], list[_Placed]]
    ) -> None:
        super().__init__(rows, chunks)
        self._stretches = stretches

    def log_partition(self) -> Tensor:
        values = self.rows.new_full((len(self.rows),), torch.nan)
        for rows, stretch in self._stretches():
            values[rows] = stretch.estimate(self.rows[rows])
        is_left = values.isnan()
        if is_left.any():
            values[is_left] = HiddenOutput(self.rows[is_left], self.chunks).log_partition()
        return values
