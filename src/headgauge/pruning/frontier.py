"""Tries cuts of several sizes, and returns the largest that stays within `--max-drop`."""

from dataclasses import dataclass, replace

from headgauge.errors import HeadgaugeError
from headgauge.progress import say
from headgauge.pruning.choosing.best_value import BestValue, Cut
from headgauge.pruning.choosing.savings import Savings
from headgauge.pruning.choosing.searches import search_sizes
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.speedometer import Speedometer
from headgauge.pruning.shipping.surgery import pruned_copy
from headgauge.pruning.steering import Helm
from headgauge.pruning.units import Removal
from headgauge.pruning.workshop import Workshop
from headgauge.results.pruning import FrontierPoint
from headgauge.spelling import option

_FIRST_SPEEDUP = 2.0
# With training, a few sizes are only repaired, to say where the first training should be spent.
N_AIMING, N_TRAINED = 2, 3
_LEFT_AFTER_TRAINING = 0.3  # A guess at the share of a drop. It only aims the search.


@dataclass(frozen=True, eq=False)
class _Trial:
    cut: Cut
    draft: Draft
    point: FrontierPoint


def fastest_within(
    workshop: Workshop, savings: Savings, speedometer: Speedometer, helm: Helm
) -> tuple[list[Removal], Draft, tuple[FrontierPoint, ...]]:
    """Returns the chosen steps, their finished draft, and every size that was tried."""
    trials = _Trials(workshop, workshop.best_value(savings), speedometer, helm)
    if workshop.goal.distill:
        aim = search_sizes(
            trials.likely_share, _FIRST_SPEEDUP, lambda: len(trials.points) >= N_AIMING
        )
        search_sizes(trials.trained_share, aim, lambda: trials.n_trained >= N_TRAINED)
        if trials.best and not trials.best.point.distilled:
            trials.score(trials.best.cut, workshop.distilled(trials.best.draft))
    else:
        search_sizes(trials.repaired_share, _FIRST_SPEEDUP)

    best, last = trials.best, trials.points[-1]
    if best is None:
        raise HeadgaugeError(
            f"No cut is within {option('max_drop', workshop.goal.max_drop)}, so nothing is saved. "
            f"With the smallest that was tried, the drop is {last.drop:z.4f} and may be up to "
            f"{last.drop_bound:z.4f}. More evaluation data would narrow that gap."
        )
    frontier = tuple(replace(point, chosen=point is best.point) for point in trials.points)
    return best.cut.steps, best.draft, frontier


class _Trials:
    """Holds the figures of all sizes so far, and the largest cut that was within the budget.

    Its *shares* are the most that the drop at a speed-up is likely to be, over the budget.
    """

    def __init__(
        self, workshop: Workshop, best_value: BestValue, speedometer: Speedometer, helm: Helm
    ) -> None:
        self.points: list[FrontierPoint] = []
        self.best: _Trial | None = None
        self._workshop = workshop
        self._best_value = best_value
        self._speedometer = speedometer
        self._helm = helm
        self._max_drop = workshop.goal.max_drop or 0
        self._latest: _Trial | None = None  # Where steps are large, two sizes give one cut.

    @property
    def n_trained(self) -> int:
        return sum(point.distilled for point in self.points)

    def repaired_share(self, speedup: float) -> float:
        return self._trial_at(speedup).point.drop_bound / self._max_drop

    def likely_share(self, speedup: float) -> float:
        """Guesses the share after training."""
        return _LEFT_AFTER_TRAINING * self.repaired_share(speedup)

    def trained_share(self, speedup: float) -> float:
        """Trains only a cut that the repair leaves beyond the budget, and guesses for any other."""
        trial = self._trial_at(speedup)
        if not (trial.point.distilled or trial.point.drop_bound <= self._max_drop):
            trial = self.score(trial.cut, self._workshop.distilled(trial.draft))
        share = trial.point.drop_bound / self._max_drop
        return share if trial.point.distilled else _LEFT_AFTER_TRAINING * share

    def _trial_at(self, speedup: float) -> _Trial:
        cut = self._best_value.best_cut_to(1 / speedup)
        if self._latest and self._latest.cut == cut:
            return self._latest
        return self.score(cut, self._workshop.repaired(cut.steps))

    def score(self, cut: Cut, draft: Draft) -> _Trial:
        kinds_cut, stock = self._workshop.constraints.kinds_cut, self._workshop.goal.stock
        with self._speedometer.serving(pruned_copy(draft, kinds_cut, stock=stock)[0]) as served:
            figure, drop = self._helm.score(served)
            point = FrontierPoint(
                speedup=1 / self._speedometer.time_of(served),
                figure=figure,
                drop=drop.value,
                drop_bound=drop.high,
                distilled=draft.training is not None,
            )
        self.points.append(point)
        is_within = drop.high <= self._max_drop
        say(
            f"{'Distilled' if point.distilled else 'Cut'} to {point.speedup:.2f} times the speed, "
            f"the drop is {drop.value:z.4f}, and may be up to {drop.high:z.4f}: "
            f"{'within' if is_within else 'beyond'} {self._max_drop:g}."
        )
        self._latest = _Trial(cut, draft, point)
        if is_within and (not self.best or cut.predicted_time <= self.best.cut.predicted_time):
            self.best = self._latest
        return self._latest
