"""Goes from a goal and calibration data to a finished draft, in the same way for every unit.

1. `survey` puts the units of each point in the order in which they would go, with each step's cost.
2. The goal's budget says how many of the cheapest steps are taken.
3. `repair` removes those units, and refits the rest to make up for them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from headgauge.engine.engine import Engine
from headgauge.engine.variants.edits import head_units
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.points import Point
from headgauge.progress import say
from headgauge.pruning.calibrating.splits import hold_out
from headgauge.pruning.choosing.baselines import baseline_orders, random_removal
from headgauge.pruning.choosing.budget import best_value_first
from headgauge.pruning.choosing.orders import Order, Survey, survey
from headgauge.pruning.choosing.speedup import n_steps_for_speedup
from headgauge.pruning.constraints import Constraints
from headgauge.pruning.draft import Draft
from headgauge.pruning.goal import Goal
from headgauge.pruning.repairing.judge import Judge
from headgauge.pruning.repairing.repair import repair
from headgauge.pruning.units import Removal, joined, n_units, of_kind
from headgauge.results.pruning import CurvePoint
from headgauge.spelling import option

_N_RANDOM_CHOICES = 3


@dataclass(frozen=True, eq=False)
class Plan:
    """Holds the finished draft, and its held-out loss on the way there."""

    draft: Draft
    curve: tuple[CurvePoint, ...] = ()


@torch.inference_mode(False)  # What is made in that mode cannot take part in a backward pass.
def make_plan(engine: Engine, goal: Goal, constraints: Constraints, seed: int) -> Plan:
    """Chooses what goes and repairs what is left, on the engine's data."""
    planner = _Planner(engine, goal, constraints, seed)
    steps = planner.steps_for_speedup(goal.speedup) if goal.speedup else planner.steps_for_counts()
    if goal.max_increase is None:
        draft = planner.finished(steps)
    else:
        steps, draft = planner.most_within(goal.max_increase, steps)
    return Plan(draft, planner.curve(steps, draft))


class _Planner:
    """Holds the removal orders of one model, and turns steps of those into drafts."""

    def __init__(self, engine: Engine, goal: Goal, constraints: Constraints, seed: int) -> None:
        self.engine = engine
        self.model = engine.model
        self.goal = goal
        self.constraints = constraints
        self.offers = constraints.offers
        self.seed = seed
        self.fitting_ids, held_out_ids = hold_out(engine.data, seed)
        self.judge = Judge(engine, held_out_ids)
        self.surveys: Mapping[Point, Survey] = {}
        if goal.needs_statistics:
            all_units = [units for offer in self.offers.values() for units in offer.units]
            self.surveys = survey(engine, self.fitting_ids, all_units, repair=goal.refit, seed=seed)

    def orders(self, kind: str) -> Mapping[Point, Order]:
        """Returns the order at each point that offers units of this kind."""
        offer = self.offers[kind]
        if self.goal.method == "least-squares":
            return {units.point: self.surveys[units.point].order for units in offer.units}
        return baseline_orders(self.goal.method, self.engine, self.fitting_ids, offer, self.seed)

    def steps_for_counts(self) -> list[Removal]:
        """Returns the steps that remove the wanted number of each kind, or the listed heads."""
        steps: list[Removal] = []
        for kind, offer in self.offers.items():
            if kind == "z" and self.goal.heads is not None:
                listed = head_units(self.model, sorted(self.goal.listed(self.model)))
                steps += [{point: units} for point, units in listed.items()]
            else:
                steps += offer.cheapest_steps(self.orders(kind), offer.n_wanted)
        return steps

    def steps_for_speedup(self, speedup: float) -> list[Removal]:
        """Returns the steps, of any kind, that lose least for the time that must be saved."""
        stopwatch, savings = self.constraints.stopwatch, self.constraints.savings

        def choose() -> list[Removal]:
            assert stopwatch
            orders: list[Order] = []
            for kind, offer in self.offers.items():
                orders += offer.independent_orders(self.orders(kind))
            steps = best_value_first(orders, savings)
            return steps[: n_steps_for_speedup(self.model, stopwatch, steps, savings, speedup)]

        # Timings differ from run to run, and a resumed repair must meet the same steps.
        return self.engine.journal.stored("steps", choose, [Point])

    def finished(self, steps: Sequence[Removal]) -> Draft:
        """Returns the model with `steps` taken and, unless the goal forbids that, repaired."""
        removal = joined(*steps)
        if not self.goal.refit:
            return Draft(self.model, removal)
        weightings = {point: surveyed.weighting for point, surveyed in self.surveys.items()}
        return repair(self.engine, self.fitting_ids, removal, weightings, self.judge)

    def most_within(self, increase: float, steps: list[Removal]) -> tuple[list[Removal], Draft]:
        """Finds by bisection how many steps of heads keep the loss within `increase`.

        Steps of other kinds are always taken. Returns the steps and their finished draft.
        """
        of_heads = [step for step in steps if of_kind(step, "z")]
        of_others = [step for step in steps if not of_kind(step, "z")]
        best = None
        n_within, n_beyond = 0, len(of_heads) + 1
        while n_beyond - n_within > 1:
            n_tried = (n_within + n_beyond) // 2
            tried = of_heads[:n_tried] + of_others
            draft = self.finished(tried)
            change = self.judge.loss(draft) - self.judge.intact_loss
            say(
                f"With {len(draft.removed_heads)} heads removed, the loss changes by {change:+.4f}."
            )
            if change <= increase:
                n_within, best = n_tried, (tried, draft)
            else:
                n_beyond = n_tried
        if best is None:
            raise HeadgaugeError(f"No head can go within {option('max_increase', increase)}.")
        return best

    def curve(self, steps: Sequence[Removal], final: Draft) -> tuple[CurvePoint, ...]:
        """Returns the held-out loss against the number of heads gone, beside random choices.

        Where only heads go, two points lie on the way, with heads zeroed and nothing repaired.
        """
        drafts = [final]
        if all(point.kind == "z" for point in final.gone):
            thirds = {math.ceil((len(steps) - 1) * share) for share in (1 / 3, 2 / 3)} - {0}
            drafts = [*(Draft(self.model, joined(*steps[:n])) for n in sorted(thirds)), final]
        intact = self.judge.intact_loss
        points = [CurvePoint(n_removed=0, loss=intact, random_loss=intact)]
        for draft in drafts:
            loss = self.judge.loss(draft)
            random_loss = self._loss_of_random_choice(like=draft.gone)
            n_removed = len(draft.removed_heads)
            points.append(CurvePoint(n_removed=n_removed, loss=loss, random_loss=random_loss))
        return tuple(points)

    def _loss_of_random_choice(self, like: Removal) -> float:
        """Returns the median loss when as many units of each kind are zeroed at random."""
        losses = []
        for draw in range(_N_RANDOM_CHOICES):
            removals = [
                random_removal(offer, n_units(of_kind(like, kind)), [self.seed, draw, 1])
                for kind, offer in self.offers.items()
            ]
            losses.append(self.judge.loss(Draft(self.model, joined(*removals))))
        return float(np.median(losses))
