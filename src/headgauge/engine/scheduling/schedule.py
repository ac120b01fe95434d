"""Work in pieces: which process does each, and which are already in the journal."""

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
from headgauge.progress import duration, say, track

_ANNOUNCE_ABOVE_SECONDS = 20


@dataclass(frozen=True)
class Piece:
    """The unit of the journal and of sharing: one batch with a few of the things to measure."""

    ids: tuple[int, ...]
    slots: tuple[int, ...]  # Their places among all that is measured.
    key: str
    cost: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    """`run` yields a tensor for each piece, whose last axis is the batch's examples.

    `keep` makes of it what is stored, and that is added to an array of `shape` at its `place`.
    """

    label: str
    extent: str  # How much it is, in words.
    pieces: Sequence[Piece]
    run: Callable[[Batch, Sequence[Piece]], Iterator[Tensor]]
    keep: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]
    place: Callable[[Piece], Any]


def complete(work: Work, passes: Passes, journal: Journal) -> np.ndarray:
    """Every process returns the whole array."""
    own = np.zeros(work.shape)
    done = [piece for piece in work.pieces if piece.key in journal.entries]
    mine = _share([piece for piece in work.pieces if piece.key not in journal.entries])
    total, spent, started = sum(piece.cost for piece in mine), 0.0, time.monotonic()
    announced = False

    def finish(piece: Piece, by_example: Tensor) -> None:
        nonlocal spent, announced
        values = work.keep(by_example.cpu().double()).numpy()
        own[work.place(piece)] += values
        journal.add(piece.key, values.tolist())
        advance(piece.cost)
        spent, elapsed = spent + piece.cost, time.monotonic() - started
        if not announced and elapsed > 3:
            announced = True
            if (seconds := elapsed * total / spent) > _ANNOUNCE_ABOVE_SECONDS:
                say(f"{work.label}: {work.extent}, about {duration(seconds)}.")

    with track(work.label, total) as advance:
        for _, together in itertools.groupby(mine, key=lambda piece: piece.ids):
            _run_batch(work, list(together), passes, finish)
    journal.share()  # A later sweep may ask for the same pieces.
    every = np.sum(workers.gather(own), axis=0)
    for piece in done:
        every[work.place(piece)] += np.array(journal.entries[piece.key])
    return every


def _run_batch(
    work: Work, pieces: list[Piece], passes: Passes, finish: Callable[[Piece, Tensor], None]
) -> None:
    """Each piece is finished as it comes, or after the last part of a batch that was halved."""
    ids = pieces[0].ids

    def run(batch: Batch) -> list[Tensor]:
        if len(batch) < len(ids):
            return list(work.run(batch, pieces))
        for by_example in work.run(batch, list(pieces)):
            finish(pieces.pop(0), by_example)
        return []

    parts = list(passes.parts(run, ids))
    for piece, *values in zip(pieces, *parts, strict=True):
        finish(piece, torch.cat(values, dim=-1))


def _share(pieces: list[Piece]) -> list[Piece]:
    """This process's part. Parts are contiguous, so that few batches are started twice."""
    costs = np.array([piece.cost for piece in pieces])
    middles = (costs.cumsum() - costs / 2) / max(costs.sum(), 1e-9)
    owners = (middles * workers.count()).astype(int)
    return [piece for piece, owner in zip(pieces, owners, strict=True) if owner == workers.rank()]
