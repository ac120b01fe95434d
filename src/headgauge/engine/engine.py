"""The engine joins a model, a data set and metrics to a runner that was checked on them."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import HeadMeans
from headgauge.engine.running.batching import Batching
from headgauge.engine.running.check import checked_runner
from headgauge.engine.running.copies import AblatedCopies, GroupSums
from headgauge.engine.running.kernels import choose_kernel
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.running.runner import Runner
from headgauge.engine.scheduling.journal import Journal, digest
from headgauge.engine.scheduling.schedule import Piece, Work, complete
from headgauge.engine.scoring.sampled_vocabulary import VocabularySampler
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.scoring.totals import N_SUMS, Totals, reduce_examples
from headgauge.engine.variants.replacement import Group, Replacement, check_mode
from headgauge.heads import Head, all_heads
from headgauge.models.attached.model import Attached

_COST_OF_READOUT = 0.25  # With all else that a pass needs, however late it starts.
_FEWEST_GROUPS_SAMPLED = 5  # Drawing a vocabulary costs as much as using all of it twice.
_POSITIONS_IN_A_PIECE = 192  # With fewer in one pass, a CPU waits for the weights.


class Engine:
    """Measures how changes to a model move its metrics on a data set.

    `measure` and `changes` ablate groups of heads, share that work among processes and keep it in
    the journal. For any other variant, take batches from `passes` and run them with `runner`.
    """

    def __init__(
        self,
        model: Attached,
        data: Dataset,
        metrics: Sequence[Metric],
        *,
        mode: str = "zero",
        seed: int = 0,
        journal: Journal | None = None,
        means: HeadMeans | None = None,
        earlier: Runner | None = None,
    ) -> None:
        """`means` stand for the heads' means over the data, which then need no pass.

        An `earlier` runner of the same model is tried first, which saves setting up another.
        """
        check_mode(mode, model)
        self.model = model
        self.metrics = metrics
        self.mode = mode
        self.data = data.with_donors(seed) if mode == "resample" else data
        self.resampled_from = _kinds_of_donor(data) if mode == "resample" else None
        self.masks = list(data.n_scored)
        self.journal = journal or Journal()
        self.budget = self.journal.choice("positions per batch", position_budget(model))
        kernel = self.journal.choice("kernel", choose_kernel(model, sum(data.lengths)))
        with model.evaluating():
            self.checked = checked_runner(model, self.data, metrics, mode, kernel, earlier)
        self.runner = self.checked.runner
        self.passes = self.passes_over()
        self._means = means
        self._sampler = VocabularySampler(seed)
        self._fit_replacement()
        self._by_mean: Engine | None = None

    def _fit_replacement(self) -> None:
        self.replacement = Replacement.fitted(self.runner, self.mode, self.passes, self._means)
        room = self.room_for_small_batches
        self._copies = AblatedCopies(self.runner, self.data, self.replacement, room)

    @property
    def room_for_small_batches(self) -> int:
        """Returns how many positions of short examples may share a pass, which can be none."""
        is_unbatched = self.checked.batching is Batching.ALONE
        return 0 if self.model.switch or is_unbatched or self.data.max_rows else self.budget // 2

    def keeping_constants(self) -> "Engine":
        """Returns an engine whose ablations take away a head's work, but not its constant output.

        In place of zeroing it puts the means, with the same runner and journal. It is this very
        engine in any other mode, and for a model whose heads can only be zeroed.
        """
        if self.mode != "zero" or "tap" in self.model.lacks:
            return self
        if self._by_mean is None:
            by_mean = copy.copy(self)
            by_mean.mode = "mean"
            by_mean._fit_replacement()
            self._by_mean = by_mean
        return self._by_mean

    @property
    def heads(self) -> list[Head]:
        """Returns the heads that the data reaches."""
        return [head for head in all_heads(self.model.layers) if head.layer in self.checked.reached]

    def plan(self, ids: Sequence[int] | None = None, budget: int = 0) -> list[tuple[int, ...]]:
        """Splits the examples `ids`, or all, into batches of about `budget` positions."""
        return self.checked.batching.split(self.data, self.data.plan(budget or self.budget, ids))

    def passes_over(self, ids: Sequence[int] | None = None, budget: int = 0) -> Passes:
        return Passes(self.data, self.plan(ids, budget))

    def cost_of(self, group: Group) -> float:
        """Returns about how long ablating `group` takes, where all layers together take 1."""
        first_layer = min(group).layer if group else 0
        return 1 - first_layer / len(self.model.sites) + _COST_OF_READOUT

    def key(self, batch: Sequence[int]) -> str:
        """Returns the name of the work on one batch in the journal."""
        setting = digest(self.data.fingerprint, self.mode, [m.info.name for m in self.metrics])
        return digest(setting, batch)

    def measure(
        self, groups: Sequence[Group], label: str, ids: Sequence[int] | None = None
    ) -> Totals:
        """Returns what each ablation changes on the examples `ids`, as (group, metric, mask)."""

        def added_up(sums: GroupSums) -> Tensor:
            counts, intact, *ablated = sums
            return torch.stack([reduce_examples(one, intact, counts) for one in ablated])

        shape = len(groups), len(self.metrics), len(self.masks), N_SUMS
        return Totals(self._ablate(groups, label, ids, added_up, shape, lambda p: list(p.slots)))

    def changes(
        self, groups: Sequence[Group], label: str, ids: Sequence[int], *, sampled: bool = False
    ) -> Float[np.ndarray, "group example metric mask"]:
        """Returns what ablating each group changes, summed over each example's scored positions.

        If `sampled`, a language model's loss is taken from a sample of its vocabulary. That suits
        examples which are a sample themselves, since it adds far less noise than they have.
        """
        sampled = sampled and len(groups) >= _FEWEST_GROUPS_SAMPLED
        places = {example: place for place, example in enumerate(ids)}
        return self._ablate(
            groups,
            label,
            ids,
            keep=lambda sums: (sums[2:] - sums[1]).movedim(3, 1),
            shape=(len(groups), len(ids), len(self.metrics), len(self.masks)),
            place=lambda piece: np.ix_(piece.slots, [places[i] for i in piece.ids]),
            tag=" by example, sampled" if sampled else " by example",
            sampler=self._sampler if sampled else None,
        )

    def _ablate(
        self,
        groups: Sequence[Group],
        label: str,
        ids: Sequence[int] | None,
        keep: Callable[[GroupSums], Tensor],
        shape: tuple[int, ...],
        place: Callable[[Piece], Any],
        tag: str = "",
        sampler: VocabularySampler | None = None,
    ) -> np.ndarray:
        """Runs the ablations as `Work`, which explains `keep`, `shape` and `place`."""

        def run(batch: Batch, pieces: Sequence[Piece]) -> Iterator[GroupSums]:
            by_piece = [[groups[i] for i in piece.slots] for piece in pieces]
            return self._copies.sums(batch, by_piece, sampler)

        size = self.data.size if ids is None else len(ids)
        examples = "1 example" if size == 1 else f"{size:,} examples"
        work = Work(
            label=label,
            extent=f"{len(groups):,} ablations on {examples}",
            pieces=list(self._pieces(groups, ids, tag)),
            run=run,
            keep=keep,
            shape=shape,
            place=place,
        )
        with self.model.evaluating():
            return complete(work, self.passes, self.journal)

    def _pieces(
        self, groups: Sequence[Group], ids: Sequence[int] | None, tag: str
    ) -> Iterator[Piece]:
        """Yields each batch with a few groups at a time, by layer, so its tape only winds on."""
        first_layers = [min(group).layer if group else 0 for group in groups]
        order = sorted(range(len(groups)), key=first_layers.__getitem__)

        @functools.cache
        def chunks_of(size: int) -> list[tuple[tuple[int, ...], str, float]]:
            chunks = []
            for start in range(0, len(order), size):
                slots = tuple(order[start : start + size])
                chosen = [groups[slot] for slot in slots]
                chunks.append((slots, digest(chosen), sum(map(self.cost_of, chosen))))
            return chunks

        for batch in self.plan(ids):
            n_positions = sum(self.data.lengths[i] for i in batch)
            size = min(max(math.ceil(_POSITIONS_IN_A_PIECE / n_positions), 4), 12)
            # On an accelerator, finishing a piece waits for the device.
            size = size if self.model.device.type == "cpu" else 64
            batch_name = self.key(batch)
            for slots, name, cost in chunks_of(size):
                yield Piece(batch, slots, f"{batch_name}:{name}{tag}", n_positions * cost)


def _kinds_of_donor(data: Dataset) -> str:
    """Says in words where resampling takes a head's other values from."""
    has_counterfactual = {data.get(i).counterfactual is not None for i in range(data.size)}
    kinds = {True: "counterfactuals", False: "other examples"}
    return " and ".join(words for has, words in kinds.items() if has in has_counterfactual)
