"""A model, data and metrics, on which groups of heads are ablated."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.running.check import Batching, checked_runner
from headgauge.engine.running.kernels import choose_kernel
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.scheduling.journal import Journal, digest
from headgauge.engine.scheduling.schedule import Piece, Work, complete
from headgauge.engine.scoring.metrics import Metric
from headgauge.engine.scoring.totals import N_SUMS, Totals, reduce_examples
from headgauge.engine.variants.replacement import Group, Replacement, check_mode
from headgauge.errors import is_out_of_memory
from headgauge.heads import Head, all_heads
from headgauge.models.attached.model import Attached


class Engine:
    """It holds a runner that was checked on them."""

    def __init__(
        self,
        model: Attached,
        data: Dataset,
        metrics: Sequence[Metric],
        *,
        mode: str = "zero",
        seed: int = 0,
        journal: Journal | None = None,
    ) -> None:
        check_mode(mode, model)
        self.model, self.metrics, self.mode = model, metrics, mode
        self.data = data.with_donors(seed) if mode == "resample" else data
        self.resampled_from = _donors(data) if mode == "resample" else None
        self.journal = journal or Journal()
        self.masks = list(data.n_scored)
        self.budget = self.journal.choice("positions per batch", position_budget(model))
        self._room_for_copies = self.budget // 4
        kernel = self.journal.choice("kernel", choose_kernel(model, sum(data.lengths)))
        with model.evaluating():
            self.checked = checked_runner(model, self.data, metrics, mode, kernel)
        self.passes = Passes(self.data, self.plan())
        self.replacement = Replacement.fitted(model, mode, self.passes)

    @property
    def heads(self) -> list[Head]:
        """Those that the data reaches."""
        return [head for head in all_heads(self.model.layers) if head.layer in self.checked.reached]

    def plan(self, ids: Sequence[int] | None = None, budget: int = 0) -> list[tuple[int, ...]]:
        return self.checked.batching.split(self.data, self.data.plan(budget or self.budget, ids))

    def key(self, batch: Sequence[int]) -> str:
        """Names the work on one batch in the journal."""
        setting = digest(self.data.fingerprint, self.mode, [m.info.name for m in self.metrics])
        return digest(setting, batch)

    def measure(
        self, groups: Sequence[Group], label: str, ids: Sequence[int] | None = None
    ) -> Totals:
        """The change from the intact model, as (group, metric, mask), on the examples `ids`."""
        shape = len(groups), len(self.metrics), len(self.masks), N_SUMS

        def reduced(rows: Tensor) -> Tensor:
            return torch.stack([reduce_examples(sums, rows[1], rows[0]) for sums in rows[2:]])

        return Totals(self._ablate(groups, label, ids, reduced, shape, lambda p: list(p.slots)))

    def changes(
        self, groups: Sequence[Group], label: str, ids: Sequence[int]
    ) -> Float[np.ndarray, "group example metric mask"]:
        """Summed over each example's scored positions."""
        places = {example: place for place, example in enumerate(ids)}
        return self._ablate(
            groups,
            label,
            ids,
            lambda rows: (rows[2:] - rows[1]).movedim(3, 1),
            (len(groups), len(ids), len(self.metrics), len(self.masks)),
            lambda piece: np.ix_(piece.slots, [places[i] for i in piece.ids]),
            tag=" by example",
        )

    def _ablate(
        self,
        groups: Sequence[Group],
        label: str,
        ids: Sequence[int] | None,
        keep: Callable[[Tensor], Tensor],
        shape: tuple[int, ...],
        place: Callable[[Piece], Any],
        tag: str = "",
    ) -> np.ndarray:
        """`keep` gets (row, metric, mask, example): counts, intact sums, then each group's sums."""

        def run(batch: Batch, pieces: Sequence[Piece]) -> Iterator[Tensor]:
            left = [[groups[slot] for slot in piece.slots] for piece in pieces]
            while left:
                n_copies = self._n_copies(batch, max(map(len, left)))
                try:
                    for rows in self._sums(batch, list(left), n_copies):
                        left.pop(0)
                        yield rows
                except (RuntimeError, MemoryError) as error:
                    if n_copies == 1 or not is_out_of_memory(error):
                        raise
                    self._room_for_copies = 0

        size = self.data.size if ids is None else len(ids)
        work = Work(
            label=label,
            extent=f"{len(groups):,} ablations on {size:,} example{'s' * (size != 1)}",
            pieces=list(self._pieces(groups, ids, tag)),
            run=run,
            keep=keep,
            shape=shape,
            place=place,
        )
        with self.model.evaluating():
            return complete(work, self.passes, self.journal)

    def _n_copies(self, batch: Batch, n_groups: int) -> int:
        """A short batch leaves the processor waiting for the weights. Then one pass takes several
        copies of it, each with other heads ablated."""
        if self.model.switch or self.checked.batching is Batching.ALONE or self.data.max_rows:
            return 1
        positions = len(batch) * self.data.lengths[batch.ids[0]]
        most = min(self._room_for_copies // positions, n_groups)
        return math.ceil(n_groups / math.ceil(n_groups / most)) if most > 2 else 1

    def _sums(
        self, batch: Batch, pieces: Sequence[Sequence[Group]], n_copies: int
    ) -> Iterator[Float[Tensor, "row metric mask example"]]:
        wide = batch if n_copies == 1 else self.data.batch(batch.ids * n_copies)
        copy_of = torch.arange(len(wide))[:, None] // len(batch)
        in_copy = [(copy_of == at).to(self.model.device) for at in range(n_copies)]
        with self.checked.runner.start(wide) as run:
            intact, ablating = run.sums()[..., : len(batch)], self.replacement.on(wide)
            for groups in pieces:
                rows = [run.scorer.counts[:, : len(batch)].expand_as(intact), intact]
                for start in range(0, len(groups), n_copies):
                    some = groups[start : start + n_copies]
                    edits = [
                        replace(edit, positions=own) if n_copies > 1 else edit
                        for group, own in zip(some, in_copy, strict=False)
                        for edit in ablating(group)
                    ]
                    rows += run.sums(edits).split(len(batch), -1)[: len(some)]
                yield torch.stack(rows)

    def _pieces(
        self, groups: Sequence[Group], ids: Sequence[int] | None, tag: str
    ) -> Iterator[Piece]:
        n_sites = len(self.model.sites)
        starts = [min(group).layer if group else 0 for group in groups]
        order = sorted(range(len(groups)), key=starts.__getitem__)
        # On an accelerator, finishing a piece waits for the device.
        size = 4 if self.model.device.type == "cpu" else 64
        chunks = [tuple(order[at : at + size]) for at in range(0, len(order), size)]
        names = [digest([groups[slot] for slot in slots]) for slots in chunks]
        for batch in self.plan(ids):
            positions, name = sum(self.data.lengths[i] for i in batch), self.key(batch)
            for slots, chunk_name in zip(chunks, names, strict=True):
                # The layers after the start, and about a quarter of the model for its readout.
                depth = sum(1.25 - starts[slot] / n_sites for slot in slots)
                yield Piece(batch, slots, f"{name}:{chunk_name}{tag}", positions * depth)


def _donors(data: Dataset) -> str:
    own = {data.get(i).counterfactual is not None for i in range(data.size)}
    kinds = {True: "counterfactuals", False: "other examples"}
    return " and ".join(words for has_own, words in kinds.items() if has_own in own)
