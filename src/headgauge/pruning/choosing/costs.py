"""The order in which heads go. All layers draw on one budget."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from headgauge.heads import Head
from headgauge.models.attached.model import Attached, Point
from headgauge.models.attached.site import Site
from headgauge.pruning.choosing.coherence import Coherence
from headgauge.pruning.choosing.statistics import Sensitivity
from headgauge.pruning.draft import Draft
from headgauge.pruning.moments import shrink

Move = tuple[Head, ...]  # Heads of one layer that can only go together.
_COORDINATES_TRIED = 512  # In a wide layer, a few heads tell which shrinkage is best.
_SHRINKAGES = (0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 1.0)


class Costs(Protocol):
    """What removing heads from one layer would cost now. Heads are places in the site."""

    kept: list[int]

    def cost(self, heads: Sequence[int]) -> float: ...

    def remove(self, heads: Sequence[int]) -> None: ...

    def share_left(self, head: int) -> float:
        """How much of a head's writes the others cannot make up for."""
        return 1.0


class FixedCosts(Costs):
    """A score for each head, whatever else is gone."""

    def __init__(self, scores: Sequence[float], kept: list[int]) -> None:
        self.scores, self.kept = scores, kept

    def cost(self, heads: Sequence[int]) -> float:
        return sum(self.scores[head] for head in heads)

    def remove(self, heads: Sequence[int]) -> None:
        self.kept = [head for head in self.kept if head not in heads]


class LeastSquaresCosts(Costs):
    """The loss that is left once the other heads have made up for the removed ones.

    To second order that is `tr(ΔWᵀ C ΔW G)`, with `C` the covariance of `z` and `G` the second
    moment of the gradient at the output. The best `ΔW` follows from blocks of `C⁻¹`.

    With few positions that count, any head seems to be made up for. So `C` is shrunk by the
    share that does best across the two halves of the data, and costs are scaled to lie midway
    between what the whole promises and what one half delivers on the other.
    """

    def __init__(self, draft: Draft, layer: int, statistics: Sensitivity, *, repair: bool) -> None:
        self.kept, self.repair = draft.kept(Point(layer)), repair
        self.d_head, columns = draft.model.sites[layer].d_head, draft.columns(Point(layer))
        self.places = {head: place for place, head in enumerate(self.kept)}
        rows, self.bias = draft.output(Point(layer))
        self.first_rows = rows.cpu().double()
        whole, centred = statistics.folds[0] + statistics.folds[1], repair and self.bias is not None
        self.rows, self.mean = self.first_rows.clone(), whole.means()[0][columns]
        self.covariance, *folds = (
            moments.covariance(centred=centred)[columns][:, columns]
            for moments in (whole, *statistics.folds)
        )
        self.weighted = self.rows @ statistics.gradients.xy
        self.gone: list[int] = []
        self.scale, self.shrinkage = 1.0, 0.0
        if repair:
            usable = all(fold.weight > 0 for fold in statistics.folds)
            wide = len(columns) > 2 * _COORDINATES_TRIED
            tried = self.kept[:: len(columns) // _COORDINATES_TRIED if wide else 1]
            errors = {share: self._error(folds, share, tried) for share in _SHRINKAGES if usable}
            self.shrinkage = min(errors, key=errors.__getitem__, default=_SHRINKAGES[-1])
            self.inverse = torch.linalg.inv(
                shrink(self.covariance.clone(), self.d_head, self.shrinkage)
            )
            hoped = sum(self.cost([head]) for head in tried)
            if usable and hoped > 0:
                self.scale = max(math.sqrt(errors[self.shrinkage] / hoped), 1)

    def _error(self, folds: Sequence[Tensor], share: float, heads: Sequence[int]) -> float:
        """The summed cost of single heads, made up for on one half and measured on the other."""
        total, blocks = 0.0, [self._at([head]) for head in heads]
        writes = [self.weighted[at] @ self.rows[at].T for at in blocks]
        wanted = torch.eye(len(self.rows), dtype=torch.float64)[:, self._at(heads)]
        for fitted, measured in zip(folds, reversed(folds), strict=True):
            inverse = torch.linalg.solve(shrink(fitted.clone(), self.d_head, share), wanted).T
            for at, rows, written in zip(blocks, inverse.split(self.d_head), writes, strict=True):
                left = torch.linalg.solve(rows[:, at], rows)
                total += float((left @ measured @ left.T * written).sum()) / 2
        return total

    def _at(self, heads: Sequence[int]) -> Tensor:
        starts = torch.tensor([self.places[head] for head in heads], dtype=torch.long)
        return (starts[:, None] * self.d_head + torch.arange(self.d_head)).flatten()

    def cost(self, heads: Sequence[int]) -> float:
        at, gone = self._at(heads), self._at(self.gone)
        writes = self.weighted[at] @ self.rows[at].T
        if self.repair:
            return self.scale * float(torch.linalg.solve(self.inverse[at][:, at], writes).trace())
        shared = self.covariance[at][:, gone] * (self.weighted[at] @ self.rows[gone].T)
        return float((self.covariance[at][:, at] * writes).sum() + 2 * shared.sum())

    def remove(self, heads: Sequence[int]) -> None:
        self.kept = [head for head in self.kept if head not in heads]
        self.gone += heads
        if self.repair:
            at = self._at(heads)
            share = torch.linalg.solve(self.inverse[at][:, at], self.inverse[at]).T
            for matrix in (self.rows, self.weighted, self.inverse):
                matrix.addmm_(share, matrix[at], alpha=-1)

    def share_left(self, head: int) -> float:
        at = self._at([head])
        whole = float((self.covariance[at][:, at] * (self.weighted[at] @ self.rows[at].T)).sum())
        return (
            math.sqrt(min(max(self.cost([head]), 0) / whole, 1)) if self.repair and whole > 0 else 1
        )

    def written_into(self, draft: Draft, layer: int) -> Draft:
        bias = self.bias
        if bias is not None:
            bias = bias.cpu() + self.mean @ (self.first_rows - self.rows)
        return draft.with_output(Point(layer), self.rows[self._at(self.kept)], bias)


@dataclass(frozen=True)
class Grouping:
    """Which heads must go together, given that some share their keys and values."""

    even: bool  # Groups stay equally large, as cutting needs.
    kv_heads: int | None = None  # Whole groups go until this many are left, and no more of them.


def valid_moves(site: Site, costs: Costs, grouping: Grouping) -> Iterator[tuple[float, list[int]]]:
    """Each valid removal, with its cost per head."""
    groups: dict[int, list[int]] = {}
    for head in costs.kept:
        groups.setdefault(int(site.kv_head_of[head]) if grouping.even else head, []).append(head)
    whole, target = list(groups.values()), grouping.kv_heads
    options = [*whole] if target is None or len(whole) > target else []
    if whole and len(whole[0]) > 1 and (target is None or not options):
        options.append([min(group, key=lambda head: costs.cost([head])) for group in whole])
    return ((costs.cost(heads) / len(heads), heads) for heads in options)


def cheapest(
    sites: Sequence[Site],
    costs: Mapping[int, Costs],
    want: int,
    most: int,
    *,
    grouping: Grouping,
    coherence: Coherence | None = None,
) -> list[Move]:
    """Remove heads greedily until `want` are gone, and never more than `most`."""

    def named(layer: int, heads: Sequence[int]) -> Move:
        return tuple(Head(layer, sites[layer].heads[head]) for head in heads)

    def shared(layer: int, heads: Sequence[int]) -> float:
        return coherence.cost(named(layer, heads)) / len(heads) if coherence else 0

    if coherence:
        for i, own in costs.items():
            shares = map(own.share_left, own.kept)
            coherence.expect_left(dict(zip(named(i, own.kept), shares, strict=True)))
    options = {i: list(valid_moves(sites[i], costs[i], grouping)) for i in costs}
    moves: list[Move] = []
    while (count := sum(map(len, moves))) < want:
        fitting = [
            (cost + shared(i, heads), i, heads)
            for i in options
            for cost, heads in options[i]
            if count + len(heads) <= most
        ]
        if not fitting:
            break
        _, layer, heads = min(fitting)
        costs[layer].remove(heads)
        options[layer] = list(valid_moves(sites[layer], costs[layer], grouping))
        moves.append(named(layer, heads))
        if coherence:
            coherence.remove(moves[-1])
    return moves


def by_scores(
    model: Attached, scores: Mapping[Head, float], count: int, grouping: Grouping
) -> list[Move]:
    """The lowest scores first."""
    sites = model.sites
    costs = {
        i: FixedCosts([scores[Head(i, h)] for h in sites[i].heads], [*range(len(sites[i].heads))])
        for i in sorted({head.layer for head in scores})
    }
    return cheapest(sites, costs, count, count, grouping=grouping)


def one_round(
    draft: Draft,
    statistics: Mapping[Point, Sensitivity],
    choose: Callable[[Mapping[int, Costs]], list[Move]],
    *,
    repair: bool,
) -> tuple[Draft, list[Move], dict[Point, float]]:
    """The draft with each layer mended on its own, the moves of `choose`, and each shrinkage."""
    costs = {
        point.layer: LeastSquaresCosts(draft, point.layer, own, repair=repair)
        for point, own in statistics.items()
        if draft.kept(point)
    }
    moves = choose(costs)
    draft = draft.without(head for move in moves for head in move)
    for layer in {move[0].layer for move in moves if repair}:
        draft = costs[layer].written_into(draft, layer)
    return draft, moves, {Point(layer): own.shrinkage for layer, own in costs.items()}
