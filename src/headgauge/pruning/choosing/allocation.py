"""How many heads and neurons go from where. All ladders of a kind draw on one budget."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from headgauge.models.attached.model import Point
from headgauge.pruning.choosing.orders import Ladder
from headgauge.pruning.draft import Removal

Rung = tuple[float, Removal]  # A cost, and the units that go for it.


def size(removal: Removal, kind: str | None = None) -> int:
    return sum(len(units) for point, units in removal.items() if kind in (None, point.kind))


def of_kind(removal: Removal, kind: str) -> Removal:
    return {point: units for point, units in removal.items() if point.kind == kind}


def joined(first: Removal, second: Removal) -> Removal:
    return {**first, **{point: (*first.get(point, ()), *more) for point, more in second.items()}}


def apart(ladders: Mapping[Point, Ladder]) -> list[list[Rung]]:
    """Each ladder is climbed on its own, so layers may end up uneven."""
    return [[(cost, {p: units}) for cost, units in ladder.steps] for p, ladder in ladders.items()]


def in_step(ladders: Mapping[Point, Ladder], stops: Iterable[int] | None = None) -> list[Rung]:
    """All ladders are climbed together, halting only where each has lost one of `stops` units."""
    rungs: list[Rung] = []
    removal: Mapping[Point, Sequence[int]] = {}
    cost, total = 0.0, 0
    for steps in zip(*(ladder.steps for ladder in ladders.values()), strict=True):
        cost, total = cost + sum(own for own, _ in steps), total + len(steps[0][1])
        removal = joined(removal, {p: units for p, (_, units) in zip(ladders, steps, strict=True)})
        if stops is None or total in stops:
            rungs.append((cost, removal))
            cost, removal = 0.0, {}
    return rungs


def cheapest_first(
    tracks: Sequence[Sequence[Rung]], worth: Mapping[str, float] | None = None
) -> list[Removal]:
    """The rungs of all tracks in one order, by their cost for what removing a unit is `worth`."""

    def priced(track: Sequence[Rung]) -> Iterator[tuple[float, Removal]]:
        for cost, removal in track:
            gain = sum(len(u) * (worth[p.kind] if worth else 1) for p, u in removal.items())
            yield cost / gain, removal

    return [removal for _, removal in heapq.merge(*map(priced, tracks), key=lambda rung: rung[0])]


def growing(order: Sequence[Removal]) -> list[Removal]:
    """What is gone after each rung."""
    return list(itertools.accumulate(order, joined))


def nearest(order: Sequence[Removal], count: int) -> Removal:
    """The first rungs that come closest to `count` units, and at least one."""
    return min(growing(order), key=lambda removal: abs(size(removal) - count), default={})
