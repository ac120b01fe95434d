"""Tries cuts of several sizes, and returns the largest that stays within `--max-drop`."""

from dataclasses import dataclass, replace

from headgauge.errors import HeadgaugeError
from headgauge.progress import say
from headgauge.pruning.choosing.best_value import Cut
from headgauge.pruning.choosing.savings import Savings
from headgauge.pruning.choosing.searches import Outcome, search_sizes
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.speedometer import Speedometer
from headgauge.pruning.shipping.surgery import pruned_copy
from headgauge.pruning.steering import Helm
from headgauge.pruning.units import Removal
from headgauge.pruning.workshop import Workshop
from headgauge.results.pruning import FrontierPoint
from headgauge.spelling import option

# A guess at the share of a drop that training leaves. It only aims the search.
_LEFT_AFTER_TRAINING = 0.25


@dataclass(frozen=True, eq=False)
class _Trial:
    cut: Cut
    draft: Draft
    point: FrontierPoint


def fastest_within(
    workshop: Workshop, savings: Savings, speedometer: Speedometer, helm: Helm
) -> tuple[list[Removal], Draft, tuple[FrontierPoint, ...]]:
    """Returns the chosen steps, their finished draft, and every size that was tried.

    A size that is within the budget once it is repaired is trained only if it is chosen.
    """
    goal = workshop.goal
    max_drop = goal.max_drop or 0
    points: list[FrontierPoint] = []
    best: _Trial | None = None

    def scored(cut: Cut, draft: Draft) -> FrontierPoint:
        nonlocal best
        pruned, _ = pruned_copy(draft, workshop.constraints.kinds_cut, stock=goal.stock)
        with speedometer.serving(pruned) as served:
            figure, drop = helm.score(served)
            point = FrontierPoint(
                speedup=1 / speedometer.time_of(served),
                figure=figure,
                drop=drop.value,
                drop_bound=drop.high,
                distilled=draft.training is not None,
            )
        points.append(point)
        is_within = drop.high <= max_drop
        say(
            f"{'Distilled' if point.distilled else 'Cut'} to {point.speedup:.2f} times the speed, "
            f"the drop is {drop.value:z.4f}, and may be up to {drop.high:z.4f}: "
            f"{'within' if is_within else 'beyond'} {max_drop:g}."
        )
        if is_within and (best is None or cut.predicted_time <= best.cut.predicted_time):
            best = _Trial(cut, draft, point)
        return point

    def attempt(cut: Cut) -> Outcome:
        draft = workshop.repaired(cut.steps)
        point = scored(cut, draft)
        if goal.distill and not point.drop_bound <= max_drop:
            point = scored(cut, workshop.distilled(draft))
        could_be_trained = goal.distill and not point.distilled
        drop = point.drop_bound * (_LEFT_AFTER_TRAINING if could_be_trained else 1)
        return Outcome(drop / max_drop, point.distilled)

    search_sizes(workshop.best_value(savings), attempt)
    if best is None:
        raise HeadgaugeError(
            f"No cut is within {option('max_drop', max_drop)}, so nothing is saved. With the "
            f"smallest that was tried, the drop is {points[-1].drop:z.4f} and may be up to "
            f"{points[-1].drop_bound:z.4f}. More evaluation data would narrow that gap."
        )
    if goal.distill and not best.point.distilled:
        scored(best.cut, workshop.distilled(best.draft))
    frontier = tuple(replace(point, chosen=point is best.point) for point in points)
    return best.cut.steps, best.draft, frontier
