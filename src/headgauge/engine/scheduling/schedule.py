"""Does work in pieces, which are shared among processes and skipped if the journal has them."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.running.passes import Passes
from headgauge.engine.scheduling import workers
from headgauge.engine.scheduling.journal import Journal
from headgauge.progress import duration, progress_bar, say

_ANNOUNCE_ABOVE_SECONDS = 20


@dataclass(frozen=True)
class Piece:
    """A piece is one batch with a few of the things to measure. It is shared and kept whole."""

    ids: tuple[int, ...]
    slots: tuple[int, ...]  # Their places among all that is measured.
    key: str
    cost: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    """Describes how an array of results is built up from pieces.

    `run` yields a tensor for each piece, whose last axis is the batch's examples. `keep` reduces
    that to what is stored, and the result is added to an array of `shape` at the piece's `place`.
    """

    label: str
    extent: str  # How much it is, in words.
    pieces: Sequence[Piece]
    run: Callable[[Batch, Sequence[Piece]], Iterator[Tensor]]
    keep: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]
    place: Callable[[Piece], Any]


def complete(work: Work, passes: Passes, journal: Journal) -> np.ndarray:
    """Does this process's share of what is left, and returns the whole array in every process."""
    in_journal = [piece for piece in work.pieces if piece.key in journal.entries]
    to_do = _own_share([piece for piece in work.pieces if piece.key not in journal.entries])
    results = np.zeros(work.shape)
    forecast = _Forecast(work, total_cost=sum(piece.cost for piece in to_do))

    def finish(piece: Piece, by_example: Tensor) -> None:
        values = work.keep(by_example.cpu().double()).numpy()
        results[work.place(piece)] += values
        journal.add(piece.key, values.tolist())
        advance(piece.cost)
        forecast.advance(piece.cost)

    with progress_bar(work.label, forecast.total_cost) as advance:
        for _, of_one_batch in itertools.groupby(to_do, key=lambda piece: piece.ids):
            _run_batch(work, list(of_one_batch), passes, finish)
    journal.share()  # A later sweep may ask for the same pieces.
    whole = np.sum(workers.gather(results), axis=0)
    for piece in in_journal:
        whole[work.place(piece)] += np.array(journal.entries[piece.key])
    return whole


class _Forecast:
    """Says once, after the first seconds, how long the work will take if that is long."""

    def __init__(self, work: Work, total_cost: float) -> None:
        self.total_cost = total_cost
        self._work = work
        self._cost_done = 0.0
        self._started = time.monotonic()
        self._is_made = False

    def advance(self, cost: float) -> None:
        self._cost_done += cost
        elapsed = time.monotonic() - self._started
        if self._is_made or elapsed <= 3:
            return
        self._is_made = True
        seconds = elapsed * self.total_cost / self._cost_done
        if seconds > _ANNOUNCE_ABOVE_SECONDS:
            say(f"{self._work.label}: {self._work.extent}, about {duration(seconds)}.")


def _run_batch(
    work: Work, pieces: list[Piece], passes: Passes, finish: Callable[[Piece, Tensor], None]
) -> None:
    """Finishes each piece as it comes, or after the last part of a batch that was halved."""
    ids = pieces[0].ids

    def run(batch: Batch) -> list[Tensor]:
        """Returns the results that still wait for the other parts of the batch."""
        if len(batch) < len(ids):
            return list(work.run(batch, pieces))
        for by_example in work.run(batch, list(pieces)):
            finish(pieces.pop(0), by_example)
        return []

    parts = list(passes.parts(run, ids))
    for piece, *values in zip(pieces, *parts, strict=True):
        finish(piece, torch.cat(values, dim=-1))


def _own_share(pieces: list[Piece]) -> list[Piece]:
    """Returns this process's pieces. They are contiguous, so that few batches are started twice."""
    costs = np.array([piece.cost for piece in pieces])
    middles = (costs.cumsum() - costs / 2) / max(costs.sum(), 1e-9)
    owners = (middles * workers.count()).astype(int)
    return [piece for piece, owner in zip(pieces, owners, strict=True) if owner == workers.rank()]
