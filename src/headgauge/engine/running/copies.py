"""Ablates many groups of heads on one batch.

A short batch leaves the processor waiting for the weights. One pass then takes several copies of
the batch, each with another group ablated.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.running.passes import halved_to_fit
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.sampled_vocabulary import VocabularySampler
from headgauge.engine.variants.replacement import Group, Replacement
from headgauge.engine.variants.variant import INTACT, Variant

# Along the first axis: the counts of scored positions, the intact sums, then each group's sums.
GroupSums = Float[Tensor, "two_and_groups metric mask example"]


class AblatedCopies:
    """Runs groups in as many copies of a batch as fit in `room` positions."""

    def __init__(self, runner: Runner, data: Dataset, replacement: Replacement, room: int) -> None:
        self._runner = runner
        self._data = data
        self._replacement = replacement
        self._room = room

    def sums(
        self, batch: Batch, pieces: Sequence[Sequence[Group]], sampler: VocabularySampler | None
    ) -> Iterator[GroupSums]:
        """Yields the sums of each piece, which is a few groups, as soon as they are known.

        With a `sampler`, a language model is scored on a sample of its vocabulary.
        """
        n_positions = len(batch) * self._data.lengths[batch.ids[0]]
        largest_piece = max(map(len, pieces), default=1)
        started = functools.lru_cache(1)(functools.partial(self._start, batch, sampler))

        def run_piece(groups: Sequence[Group], n_copies: int) -> GroupSums:
            return started(n_copies)(groups)

        for groups in pieces:
            wanted = _even_share(largest_piece, most=self._room // n_positions)
            sums, n_copies = halved_to_fit(functools.partial(run_piece, groups), wanted)
            if n_copies < wanted:
                self._room = n_copies * n_positions
            yield sums

    def _start(
        self, batch: Batch, sampler: VocabularySampler | None, n_copies: int
    ) -> Callable[[Sequence[Group]], GroupSums]:
        """Runs the copies intact, and returns the function that ablates groups in them."""
        size = len(batch)
        run = self._runner.on(batch if n_copies == 1 else self._data.batch(batch.ids * n_copies))
        ablated = self._replacement.on(run)
        on_sample = sampler.for_batch(run.intact, run.scorer) if sampler else None

        def scored(variant: Variant) -> Float[Tensor, "metric mask example"]:
            output = run.output(variant)
            return run.score(on_sample(output) if on_sample else output)

        intact = scored(INTACT)[..., :size]
        counts = run.scorer.counts[:, :size].expand_as(intact)
        copy_of_row = torch.arange(size * n_copies)[:, None] // size
        rows_of_copy = [(copy_of_row == copy).to(run.model.device) for copy in range(n_copies)]

        def one_in_each_copy(groups: Sequence[Group]) -> Variant:
            if n_copies == 1:
                return ablated(groups[0])
            pairs = zip(groups, rows_of_copy, strict=False)
            return Variant(
                [replace(e, positions=rows) for group, rows in pairs for e in ablated(group).edits]
            )

        def sums_of(groups: Sequence[Group]) -> GroupSums:
            sums = [counts, intact]
            for start in range(0, len(groups), n_copies):
                together = groups[start : start + n_copies]
                sums += scored(one_in_each_copy(together)).split(size, -1)[: len(together)]
            return torch.stack(sums)

        return sums_of


def _even_share(n_groups: int, most: int) -> int:
    """Returns the fewest copies that take as few passes as `most` would. Two gain nothing."""
    most = min(most, n_groups)
    return math.ceil(n_groups / math.ceil(n_groups / most)) if most > 2 else 1
