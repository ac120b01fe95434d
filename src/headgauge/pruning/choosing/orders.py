"""For each layer and MLP, the order in which its units would go and what each step would cost.

A ladder is small, so the statistics behind it can be let go before the next are gathered.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from headgauge.data.dataset import Dataset
from headgauge.engine.scheduling.journal import Journal
from headgauge.models.attached.model import Attached, Point
from headgauge.progress import track
from headgauge.pruning.choosing.costs import Grouping, LeastSquaresCosts, valid_moves
from headgauge.pruning.choosing.neurons import neuron_steps
from headgauge.pruning.choosing.statistics import Sensitivity, Weighting, accumulate
from headgauge.pruning.draft import Draft
from headgauge.pruning.units import Units

STATISTICS_BYTES = 1 << 30  # Held at once, unless those of one point take more.
Step = tuple[float, tuple[int, ...]]  # The cost of removing these units, after all before them.


@dataclass(frozen=True, eq=False)
class Ladder:
    steps: Sequence[Step]
    weighting: Weighting


def statistics_bytes(model: Attached, point: Point) -> int:
    """Of the sums for one point, and for heads also of their costs, which are held together."""
    reader = Units.at(model, point).reader
    if point.kind == "mlp":
        return 4 * reader.n_in**2 + 8 * reader.n_out**2
    return 8 * (4 * reader.n_in**2 + 3 * reader.n_in * reader.n_out + reader.n_out**2)


def _groups(model: Attached, points: Sequence[Point]) -> Iterator[list[Point]]:
    group: list[Point] = []
    for point in sorted(points, key=model.moment):
        if group and sum(statistics_bytes(model, p) for p in (*group, point)) > STATISTICS_BYTES:
            yield group
            group = []
        group.append(point)
    yield from [group] * bool(group)


def survey(
    model: Attached,
    data: Dataset,
    depths: Mapping[Point, float],
    *,
    repair: bool,
    grouping: Grouping,
    seed: int,
    journal: Journal,
) -> dict[Point, Ladder]:
    """A ladder for each point, down to this share of its units. Each group takes one pass."""
    intact, groups, ladders = (
        Draft(model),
        list(_groups(model, list(depths))),
        dict[Point, Ladder](),
    )

    def climb(point: Point, statistics: Sensitivity) -> Ladder:
        if point.kind == "mlp":
            steps = neuron_steps(intact, point, statistics, depths[point], repair=repair)
            return Ladder(steps, statistics.weighting())
        site, steps = model.sites[point.layer], []
        costs = LeastSquaresCosts(intact, point.layer, statistics, repair=repair)
        while moves := list(valid_moves(site, costs, grouping)):
            each, heads = min(moves)
            costs.remove(heads)
            steps.append((each * len(heads), tuple(heads)))
        return Ladder(steps, statistics.weighting(costs.shrinkage))

    with track("Scoring", len(groups) * data.size) as advance:
        for group in groups:

            def climb_all(group: list[Point] = group) -> dict[Point, Ladder]:
                gathered = {point: Sensitivity.of(point) for point in group}
                accumulate(intact, data, range(data.size), gathered, seed=(seed,), advance=advance)
                return {point: climb(point, gathered.pop(point)) for point in group}

            key = f"ladders {group[0]} {grouping}"
            ladders |= journal.stored(key, climb_all, [Point, Ladder, Weighting])
    return ladders
