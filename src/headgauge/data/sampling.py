"""Draws rows at random, with a seed. Every command takes and splits its rows through this file.

No row is chosen by its place, since tables are often sorted by class or list their classes in turn.
"""

import heapq
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Item = TypeVar("Item")
# A key for each row. Rows with equal keys belong together, and None ties a row to no other.
Keys = Sequence[Hashable]


def take(
    items: Iterable[Item],
    count: int | None,
    seed: int,
    group_of: Callable[[Item], str | None] = lambda _item: None,
) -> Iterable[Item]:
    """Returns `count` of the items in their own order, or all of them if `count` is None.

    Every item is read, and no more than `count` are held. Whole groups are taken, except for the
    last that is drawn. A larger count takes the same items and more.
    """
    if count is None:
        return items
    lots = random.Random(seed)

    def lot(numbered_item: tuple[int, Item]) -> tuple[float, float]:
        own_lot = lots.random()
        group = group_of(numbered_item[1])
        return own_lot if group is None else random.Random(f"{seed} {group!r}").random(), own_lot

    drawn = dict(heapq.nsmallest(count, enumerate(items), key=lot))
    return [drawn[number] for number in sorted(drawn)]


def take_ids(size: int, count: int | None, seed: int) -> list[int]:
    """Returns `count` of the numbers below `size` in order, or all if there are no more."""
    return list(take(range(size), count, seed))


def set_apart(ties: Sequence[Keys], count: int, seed: int) -> list[int]:
    """Returns about `count` rows that none of `ties` joins to a row that is left.

    They are never more than half of the rows, so there are too few if most rows hang together.
    """
    clusters = _clusters(ties)
    most = len(ties[0]) // 2
    apart: list[int] = []
    for cluster in np.random.default_rng([seed, 3]).permutation(len(clusters)):
        if len(apart) < count and len(apart) + len(clusters[cluster]) <= most:
            apart += clusters[cluster]
    return sorted(apart)


def _clusters(ties: Sequence[Keys]) -> list[list[int]]:
    """Returns the sets of rows that `ties` join, directly or through other rows."""
    size = len(ties[0])
    links = [(0, 0)]
    for keys in ties:
        first_row_with: dict[Hashable, int] = {}
        links += [
            (row, first_row_with.setdefault(key, row))
            for row, key in enumerate(keys)
            if key is not None
        ]
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(size, size))
    n_clusters, cluster_of_row = connected_components(graph, directed=False)
    clusters: list[list[int]] = [[] for _ in range(n_clusters)]
    for row, cluster in enumerate(cluster_of_row):
        clusters[cluster].append(row)
    return clusters
