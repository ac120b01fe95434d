"""Orders edges by their scores, so that the circuit of each size is made of whole paths.

An edge carries nothing in a circuit unless a path of that circuit leads through it from the
embedding to the output. So an edge is worth no more than the weakest edge on its best path, and it
joins a circuit together with the rest of that path.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.engine.variants.graph import Graph

EdgeScores = Float[Tensor, "target source"]
EdgeOrder = Int[Tensor, " edge"]  # Indices into the flattened table of targets by sources.


def connected_order(graph: Graph, scores: EdgeScores, sizes: Sequence[int]) -> EdgeOrder:
    """Returns all edges, best first. At each of `sizes`, those so far all lie on whole paths.

    A path that is too long for the room that is left waits for the next size.
    """
    paths = _BestPaths(graph, scores)
    waiting = paths.edges_by_worth()
    order: dict[int, None] = {}  # An ordered set.
    parts = {0, paths.output}  # Those that the circuit has joined to both ends.
    for size in sizes:
        while len(order) < size:
            n_before = len(order)
            for edge in waiting:
                path = [] if edge in order else paths.through(edge, parts)
                if len(order) + len(path) <= size:
                    order |= dict.fromkeys(path)
                    parts.update(*map(paths.ends, path))
                if len(order) == size:
                    break
            if len(order) == n_before:  # All parts are fully joined, and no further one fits.
                break
    return torch.tensor([*order, *(edge for edge in waiting if edge not in order)])


class _BestPaths:
    """Finds each part's path from the embedding, and to the output, whose weakest edge is best.

    A *part* is a source, by its place, or the output, which comes after them.
    """

    def __init__(self, graph: Graph, scores: EdgeScores) -> None:
        self.output = n_sources = len(graph.sources)
        self._part_of = np.append(graph.owners.numpy(), self.output)  # For each target.
        self._is_edge = graph.edges.numpy()
        self._scores = np.where(self._is_edge, scores.numpy(), -np.inf)
        # For each part: the score of the weakest edge on the path, and the edge next to the part.
        self._from_start = np.full(n_sources + 1, np.inf)
        self._to_end = np.full(n_sources + 1, np.inf)
        self._edge_in: dict[int, int] = {}
        self._edge_out: dict[int, int] = {}
        for part in range(1, n_sources + 1):
            targets = np.flatnonzero(self._part_of == part)
            weakest = np.minimum(self._scores[targets], self._from_start[:-1])
            row, source = divmod(int(weakest.argmax()), n_sources)
            self._from_start[part] = weakest[row, source]
            self._edge_in[part] = int(targets[row]) * n_sources + source
        for part in reversed(range(n_sources)):
            weakest = np.minimum(self._scores[:, part], self._to_end[self._part_of])
            self._to_end[part] = weakest.max()
            self._edge_out[part] = int(weakest.argmax()) * n_sources + part

    def edges_by_worth(self) -> list[int]:
        """Sorts the edges by the weakest edge on their best path, and then by their own score."""
        around = np.minimum(self._to_end[self._part_of, None], self._from_start[:-1])
        worth = np.minimum(self._scores, around).ravel()
        best_first = np.lexsort((-self._scores.ravel(), -worth))
        return best_first[self._is_edge.ravel()[best_first]].tolist()

    def ends(self, edge: int) -> tuple[int, int]:
        target, source = divmod(edge, self.output)
        return source, int(self._part_of[target])

    def through(self, edge: int, parts: set[int]) -> list[int]:
        """Returns the best path through `edge`, as far as it runs outside of `parts`."""
        path = [edge]
        while (first := self.ends(path[0])[0]) not in parts:
            path.insert(0, self._edge_in[first])
        while (last := self.ends(path[-1])[1]) not in parts:
            path.append(self._edge_out[last])
        return path
