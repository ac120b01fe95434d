"""Holds what all drafts of one run share, and makes a finished draft of any steps."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from headgauge.data.sampling import take
from headgauge.engine.engine import Engine
from headgauge.engine.scheduling.journal import Journal, digest
from headgauge.models.attached.points import Point
from headgauge.pruning.calibrating.splits import Calibration, hold_out
from headgauge.pruning.choosing.baselines import baseline_orders
from headgauge.pruning.choosing.best_value import BestValue
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.choosing.depth import BlockOrder
from headgauge.pruning.choosing.orders import Order, Survey, survey
from headgauge.pruning.choosing.savings import Savings
from headgauge.pruning.choosing.statistics import Weighting
from headgauge.pruning.constraints import Constraints
from headgauge.pruning.distilling.student import Student
from headgauge.pruning.distilling.training import Course
from headgauge.pruning.draft import Draft
from headgauge.pruning.goal import Goal
from headgauge.pruning.repairing.judge import Judge
from headgauge.pruning.repairing.repair import repair
from headgauge.pruning.units import Removal, joined

# Depths are compared after a *quick* repair. That takes this share of the examples to fit on, and
# of the held-out ones, unless that would leave it with fewer positions than these.
_QUICK_SHARE, _LEAST_FITTED, _LEAST_HELD_OUT = 0.25, 4096, 1024


class Workshop:
    """Splits the calibration data into examples to fit on and held-out ones, and works on those."""

    def __init__(
        self,
        engine: Engine,
        goal: Goal,
        constraints: Constraints,
        calibration: Calibration,
        seed: int,
    ) -> None:
        self.engine = engine
        self.goal = goal
        self.constraints = constraints
        self.seed = seed
        self._calibration = calibration
        self.fitting_ids, self.held_out_ids = hold_out(engine.data, seed)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.engine, self.held_out_ids)

    @cached_property
    def _surveys(self) -> Mapping[Point, Survey]:
        if not self.goal.needs_statistics:
            return {}
        all_units, repair = self.constraints.refitted, self.goal.refit
        return survey(self.engine, self.fitting_ids, all_units, repair=repair, seed=self.seed)

    @property
    def _weightings(self) -> Mapping[Point, Weighting]:
        return {point: surveyed.weighting for point, surveyed in self._surveys.items()}

    def orders(self, offer: Offer) -> Mapping[Point, Order]:
        """Returns the order at each point of `offer`."""
        if self.goal.method == "least-squares":
            return {units.point: self._surveys[units.point].order for units in offer.units}
        return baseline_orders(self.goal.method, self.engine, self.fitting_ids, offer, self.seed)

    def best_value(self, savings: Savings) -> BestValue:
        """Returns what chooses among all kinds of unit and whole blocks, by cost for time saved."""
        offers = list(self.constraints.offers.values())
        orders = {point: order for offer in offers for point, order in self.orders(offer).items()}
        block_order = BlockOrder(self.constraints.blocks, partial(self._distance, refit=False))
        distance_after = partial(self._distance, refit=self.goal.refit)
        return BestValue(offers, orders, block_order, savings, distance_after)

    def _distance(self, removal: Removal, *, refit: bool) -> float:
        """Returns how far from the intact model `removal` is, if need be after a quick repair."""

        def measure() -> float:
            draft = Draft(self.engine.model, removal)
            if refit:
                ids, judge = self._quick_share(self.fitting_ids, _LEAST_FITTED), self._quick_judge
                draft = repair(self.engine, ids, removal, self._weightings, judge, Journal())
            return self.judge.distance(draft)

        key = f"distance {digest(sorted(removal.items()), refit)}"
        return self.engine.journal.stored(key, measure)

    @cached_property
    def _quick_judge(self) -> Judge:
        return Judge(self.engine, self._quick_share(self.held_out_ids, _LEAST_HELD_OUT))

    def _quick_share(self, ids: Sequence[int], least_positions: int) -> list[int]:
        share = max(_QUICK_SHARE, least_positions / sum(self.engine.data.lengths[i] for i in ids))
        return list(take(ids, math.ceil(share * len(ids)), self.seed))

    def repaired(self, steps: Sequence[Removal]) -> Draft:
        """Returns the model with `steps` taken and, unless the goal forbids that, repaired."""
        removal = joined(*steps)
        if not self.goal.refit:
            return Draft(self.engine.model, removal)
        engine = self.engine
        return repair(
            engine, self.fitting_ids, removal, self._weightings, self.judge, engine.journal
        )

    def distilled(self, draft: Draft) -> Draft:
        """Returns the draft trained, if the goal asks for that."""
        if not self.goal.distill:
            return draft
        sources = [(self.engine.data, i) for i in self.fitting_ids]
        if more := self._calibration.more_text:
            sources += [(more, i) for i in range(more.size)]
        course = Course(
            engine=self.engine,
            sources=sources,
            judge=self.judge,
            n_steps=self.goal.distill,
            seed=self.seed,
            stored_dtype=self.constraints.final_dtype,
        )
        student = Student(draft, self.constraints.kinds_cut, self.engine.runner, self._weightings)
        return course.train(draft, student) if student.parameters else draft
