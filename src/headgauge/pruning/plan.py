"""From a goal and calibration data to a finished draft."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from headgauge.data.dataset import Dataset, evenly
from headgauge.engine.scheduling.journal import Journal
from headgauge.engine.scoring.metrics import Metric
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.model import Attached, Point
from headgauge.progress import say
from headgauge.pruning.calibrating.splits import TEXT_WINDOWS, hold_out
from headgauge.pruning.choosing import allocation, baselines
from headgauge.pruning.choosing.costs import Move, by_scores
from headgauge.pruning.choosing.orders import STATISTICS_BYTES, Ladder, statistics_bytes, survey
from headgauge.pruning.choosing.rounds import HeadOrder
from headgauge.pruning.constraints import Outlook
from headgauge.pruning.draft import Draft, Removal
from headgauge.pruning.goal import Goal
from headgauge.pruning.repairing.judge import Judge
from headgauge.pruning.repairing.repair import repair
from headgauge.pruning.speed import removal_for
from headgauge.results.pruning import CurvePoint
from headgauge.spelling import option

_N_RANDOM, _N_POINTS = 3, 3
_POSITIONS_FOR_HEADS = 16  # For each coordinate of a layer.


@dataclass(frozen=True, eq=False)
class Choice:
    draft: Draft
    repaired: Sequence[Point] = ()
    curve: tuple[CurvePoint, ...] = ()


@torch.inference_mode(False)  # What is made in that mode cannot take part in a backward pass.
def choose(
    model: Attached,
    data: Dataset,
    metrics: Sequence[Metric],
    goal: Goal,
    outlook: Outlook,
    journal: Journal,
    *,
    seed: int,
) -> Choice:
    """Decide how many units go, put them in order, and repair what is left."""
    run = _Run(model, data, metrics, goal, outlook, seed, journal)
    if goal.max_increase is None:
        n_moves = len(run.order.moves)
        draft, repaired, loss = run.finished(n_moves)
    else:
        n_moves, (draft, repaired, loss) = run.most_within(goal.max_increase)
    return Choice(draft, repaired, run.curve(n_moves, loss))


class _Run:
    def __init__(
        self,
        model: Attached,
        data: Dataset,
        metrics: Sequence[Metric],
        goal: Goal,
        outlook: Outlook,
        seed: int,
        journal: Journal,
    ) -> None:
        self.model, self.metrics, self.goal, self.outlook = model, metrics, goal, outlook
        self.seed, self.journal = seed, journal
        self.data, held_out = hold_out(data)
        self.judge = Judge(Draft(model), held_out, metrics)
        layers = sorted({head.layer for head in outlook.heads})
        # Rounds hold the statistics of all layers at once, and leave the layers uneven.
        fits = sum(statistics_bytes(model, Point(layer)) for layer in layers) <= STATISTICS_BYTES
        self.in_rounds = fits and not goal.stock
        self.ladders = self._survey(layers)
        removal = self._allocated()
        self.neurons = allocation.of_kind(removal, "mlp")
        self.order = HeadOrder(
            model, self._for_heads(), layers, grouping=outlook.grouping, refit=goal.refit, seed=seed
        )
        self._put_in_order(allocation.of_kind(removal, "z"))

    def _for_heads(self) -> Dataset:
        """Text that is enough for neurons is several times what heads need."""
        data, width = self.data, max(len(site.heads) * site.d_head for site in self.model.sites)
        if not (self.neurons and data.spec.task.predicts_tokens):
            return data
        share = _POSITIONS_FOR_HEADS * width / sum(data.lengths)
        return data.subset(evenly(data.size, max(math.ceil(share * data.size), TEXT_WINDOWS)))

    def _survey(self, layers: Sequence[int]) -> Mapping[Point, Ladder]:
        goal = self.goal
        depths: dict[Point, float] = {}
        if goal.speedup or not self.in_rounds:
            depths |= dict.fromkeys(map(Point, layers), 1.0)
        share = goal.mlp_fraction or 1.0  # No MLP loses much over twice the common share.
        depths |= dict.fromkeys(self.outlook.mlps, 2 * share + 0.1)
        if goal.method != "least-squares" and not goal.refit:
            return {}
        return survey(
            self.model,
            self.data,
            depths,
            repair=goal.refit,
            grouping=self.outlook.grouping,
            seed=self.seed,
            journal=self.journal,
        )

    def _tracks(self, kind: str) -> list[list[allocation.Rung]]:
        ladders = {point: own for point, own in self.ladders.items() if point.kind == kind}
        if kind == "mlp" and self.goal.method != "least-squares":
            method, mlps = self.goal.method, self.outlook.mlps
            ladders = baselines.neuron_ladders(method, self.model, mlps, self.seed)
        if not self.goal.stock:
            return allocation.apart(ladders)
        return [allocation.in_step(ladders, self.outlook.stops if kind == "z" else None)]

    def _allocated(self) -> Removal:
        """By the ladders. Where rounds follow, only the number of heads is taken from this."""
        goal, outlook = self.goal, self.outlook
        if goal.speedup:

            def timed() -> Removal:
                assert outlook.stopwatch
                tracks = [*self._tracks("z"), *self._tracks("mlp")]
                removals = allocation.growing(allocation.cheapest_first(tracks, outlook.savings))
                return removal_for(
                    self.model, outlook.stopwatch, removals, outlook.savings, goal.speedup or 1
                )

            return self.journal.stored("allocation", timed, [Point])
        heads, neurons = (allocation.cheapest_first(self._tracks(kind)) for kind in ("z", "mlp"))
        return {
            **allocation.nearest(heads, outlook.n_heads),
            **allocation.nearest(neurons, outlook.n_neurons),
        }

    def _put_in_order(self, by_ladders: Removal) -> None:
        goal, outlook, order = self.goal, self.outlook, self.order
        count = allocation.size(by_ladders) if goal.speedup else outlook.n_heads
        learn = goal.refit and self.in_rounds
        if not count:
            return
        if listed := goal.listed(self.model):
            by_layer = itertools.groupby(sorted(listed), key=lambda head: head.layer)
            order.follow([tuple(own) for _, own in by_layer], learn=learn)
        elif goal.method != "least-squares":
            scores = baselines.head_scores(
                goal.method, self.model, outlook.heads, self.data, self.metrics, self.seed
            )
            order.follow(by_scores(self.model, scores, count, outlook.grouping), learn=learn)
        elif not self.in_rounds:
            rungs = allocation.cheapest_first(self._tracks("z"))
            totals = itertools.accumulate(map(allocation.size, rungs))
            wanted = [
                r for r, n in zip(rungs, totals, strict=True) if n <= allocation.size(by_ladders)
            ]
            moves: list[Move] = [
                tuple(Draft(self.model, {point: units}).heads)
                for rung in wanted
                for point, units in rung.items()
            ]
            order.follow(moves, learn=False)
        elif goal.max_increase is None:
            list(order.rounds(count, self.judge, self.journal))
        else:  # The final repair wins part of the loss back, so the order must reach further.
            limit = self.judge.intact_loss + 2 * goal.max_increase
            losses = order.rounds(count, self.judge, self.journal, 12)
            next((loss for loss in losses if not loss <= limit), None)

    def finished(self, n_moves: int) -> tuple[Draft, list[Point], float]:
        """The draft after that many moves, where it was repaired, and its held-out loss."""
        draft, repaired = self.order.draft_after(n_moves), list[Point]()
        if self.goal.refit:
            weightings = {point: ladder.weighting for point, ladder in self.ladders.items()}
            mended = (
                Draft(self.model, draft.gone, draft.refits) if self.in_rounds else Draft(self.model)
            )
            pending = self.neurons if self.in_rounds else {**draft.gone, **self.neurons}
            weightings |= self.order.weightings
            draft, repaired = repair(
                mended, pending, self.data, weightings, self.judge, self.journal
            )
        else:
            draft = draft.without(self.neurons)
        return draft, repaired, self.judge.loss(draft)

    def most_within(self, increase: float) -> tuple[int, tuple[Draft, list[Point], float]]:
        """Bisect the order for the last point at which the finished draft keeps the budget."""
        best, low, high = None, 0, len(self.order.moves) + 1
        while high - low > 1:
            middle = (low + high) // 2
            outcome = self.finished(middle)
            cost = outcome[2] - self.judge.intact_loss
            say(f"With {len(outcome[0].heads)} heads removed, the loss changes by {cost:+.4f}.")
            best, low, high = (outcome, middle, high) if cost <= increase else (best, low, middle)
        if best is None:
            raise HeadgaugeError(f"No head can go within {option('max_increase', increase)}.")
        return low, best

    def curve(self, n_moves: int, final_loss: float) -> tuple[CurvePoint, ...]:
        """The loss along the order of heads, beside the median of random orders.

        Neurons go only at the last point, so with them no other lies between it and the start.
        """
        order, start = self.order, self.judge.intact_loss
        losses = {} if self.neurons else order.losses
        if not losses and not self.neurons:
            for early in {math.ceil((n_moves - 1) * share) for share in (1 / 3, 2 / 3)} - {0}:
                losses[len(order.heads(early))] = self.judge.loss(order.draft_after(early))
        count = len(order.heads(n_moves))
        losses[count] = final_loss
        known = sorted(n for n in losses if 0 < n < count or n == count)
        shown = [known[-1 - i] for i in reversed(evenly(len(known), _N_POINTS))]
        points = [
            CurvePoint(n_removed=n, loss=losses[n], random_loss=self._random(n)) for n in shown
        ]
        return CurvePoint(n_removed=0, loss=start, random_loss=start), *points

    def _random(self, count: int) -> float:
        losses = []
        for draw in range(_N_RANDOM):
            seed = self.seed, draw, 1
            scores = baselines.random_scores(self.outlook.heads, *seed)
            moves = by_scores(self.model, scores, count, self.outlook.grouping)
            draft = Draft(self.model).without(head for move in moves for head in move)
            neurons = baselines.random_like(self.model, self.neurons, *seed)
            losses.append(self.judge.loss(draft.without(neurons)))
        return float(np.median(losses))
