"""The order in which heads go. All layers draw on one budget."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from headgauge.models.site import Site
from headgauge.pruning.draft import Draft
from headgauge.pruning.statistics import Sensitivity, damped
from headgauge.results.layers import Head

Move = tuple[Head, ...]  # Heads of one layer that can only go together.
_DAMPING = 0.01


class Costs(Protocol):
    """What removing heads from one layer would cost now. Heads are places in the site."""

    kept: list[int]

    def cost(self, heads: Sequence[int]) -> float: ...

    def remove(self, heads: Sequence[int]) -> None: ...


class FixedCosts:
    """A score for each head, whatever else is gone."""

    def __init__(self, scores: Sequence[float], kept: list[int]) -> None:
        self.scores, self.kept = scores, kept

    def cost(self, heads: Sequence[int]) -> float:
        return sum(self.scores[head] for head in heads)

    def remove(self, heads: Sequence[int]) -> None:
        self.kept = [head for head in self.kept if head not in heads]


class LeastSquaresCosts:
    """The loss that is left once the other heads have made up for the removed ones.

    To second order that is `tr(ΔWᵀ C ΔW G)`, with `C` the covariance of `z` and `G` the second
    moment of the gradient at the output. The best `ΔW` follows from blocks of `C⁻¹`.
    """

    def __init__(self, draft: Draft, position: int, found: Sensitivity, *, repair: bool) -> None:
        self.kept, self.repair = draft.kept(position), repair
        self.d_head, columns = draft.model.sites[position].d_head, draft.columns(position)
        self.places = {head: place for place, head in enumerate(self.kept)}
        weight, self.bias = draft.output(position)
        self.first_rows = weight.T[columns].cpu().double()
        self.rows, self.mean = self.first_rows.clone(), found.heads.means()[0][columns]
        centred = repair and self.bias is not None
        self.covariance = found.heads.covariance(centred=centred)[columns][:, columns]
        self.weighted = self.rows @ found.gradients.xy
        self.gone: list[int] = []
        if repair:
            self.inverse = torch.linalg.inv(damped(self.covariance, self.d_head, _DAMPING))

    def _at(self, heads: Sequence[int]) -> Tensor:
        starts = torch.tensor([self.places[head] for head in heads], dtype=torch.long)
        return (starts[:, None] * self.d_head + torch.arange(self.d_head)).flatten()

    def cost(self, heads: Sequence[int]) -> float:
        at, gone = self._at(heads), self._at(self.gone)
        writes = self.weighted[at] @ self.rows[at].T
        if self.repair:
            return float(torch.linalg.solve(self.inverse[at][:, at], writes).trace())
        shared = self.covariance[at][:, gone] * (self.weighted[at] @ self.rows[gone].T)
        return float((self.covariance[at][:, at] * writes).sum() + 2 * shared.sum())

    def remove(self, heads: Sequence[int]) -> None:
        self.kept = [head for head in self.kept if head not in heads]
        self.gone += heads
        if self.repair:
            at = self._at(heads)
            share = torch.linalg.solve(self.inverse[at][:, at], self.inverse[at]).T
            for matrix in (self.rows, self.weighted, self.inverse):
                matrix -= share @ matrix[at]

    def written_into(self, draft: Draft, position: int) -> Draft:
        bias = self.bias
        if bias is not None and self.repair:
            bias = bias.cpu() + self.mean @ (self.first_rows - self.rows)
        return draft.with_output(position, self.rows[self._at(self.kept)], bias)


def _moves(site: Site, costs: Costs, *, cutting: bool) -> Iterator[tuple[float, list[int]]]:
    """Each valid removal, with its cost per head. Cut groups must stay equally large."""
    groups: dict[int, list[int]] = {}
    for head in costs.kept:
        groups.setdefault(int(site.kv_head_of[head]) if cutting else head, []).append(head)
    options = list(groups.values())
    if options and len(options[0]) > 1:
        options.append([min(group, key=lambda head: costs.cost([head])) for group in options])
    return ((costs.cost(heads) / len(heads), heads) for heads in options)


def cheapest(
    sites: Sequence[Site], costs: Mapping[int, Costs], want: int, most: int, *, cutting: bool
) -> list[Move]:
    """Remove heads greedily until `want` are gone, and never more than `most`."""
    options = {i: list(_moves(sites[i], costs[i], cutting=cutting)) for i in costs}
    moves: list[Move] = []
    while (count := sum(map(len, moves))) < want:
        fitting = [(c, i, h) for i in options for c, h in options[i] if count + len(h) <= most]
        if not fitting:
            break
        _, position, heads = min(fitting)
        costs[position].remove(heads)
        options[position] = list(_moves(sites[position], costs[position], cutting=cutting))
        moves.append(tuple(Head(position, sites[position].heads[head]) for head in heads))
    return moves


def by_scores(
    draft: Draft, scores: Mapping[Head, float], count: int, *, cutting: bool
) -> list[Move]:
    """The lowest scores first."""
    sites = draft.model.sites
    costs = {
        i: FixedCosts([scores[Head(i, h)] for h in sites[i].heads], draft.kept(i))
        for i in sorted({head.layer for head in scores})
    }
    return cheapest(sites, costs, count, count, cutting=cutting)


def one_round(
    draft: Draft,
    found: Mapping[int, Sensitivity],
    choose: Callable[[Mapping[int, Costs]], list[Move]],
    *,
    repair: bool,
) -> tuple[Draft, list[Move]]:
    """The draft after the moves that `choose` makes, each layer mended on its own."""
    costs = {
        i: LeastSquaresCosts(draft, i, found[i], repair=repair) for i in found if draft.kept(i)
    }
    moves = choose(costs)
    draft = replace(draft, removed=(*draft.removed, *(head for move in moves for head in move)))
    for position in {move[0].layer for move in moves}:
        draft = costs[position].written_into(draft, position)
    return draft, moves
