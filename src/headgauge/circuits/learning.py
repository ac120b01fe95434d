"""Learns one order of the edges, in which the circuit of each size behaves like the whole model.

Every edge has a score. A step keeps some number of the best edges, patches all others, and measures
on a few rows how far that circuit is from the intact model. The scores get the gradient that they
would have if each edge were kept by a share: the sigmoid of its distance from the last score that
is kept. Learning all sizes in one run is the idea of arXiv 2609.25518.

Edges near that last score really are kept in part. The slope at a whole edge may ask for a little
less of it, however much it is needed, and by that slope alone whole paths would be lost. That ramp
narrows as the run goes on. Otherwise a large edge would settle where half of it is kept, and no
real circuit can have that.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.circuits.bench import Bench, Benches
from headgauge.circuits.edges import circuit_sizes
from headgauge.circuits.paths import EdgeOrder, EdgeScores, connected_order
from headgauge.engine.running.memory import spare_bytes
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.variants.edges import EdgeShares

PerEdge = Float[Tensor, " edge"]

# These were chosen on GPT-2 with the built-in task, and the ramp on a planted circuit. They suit
# scores that start as natural logarithms.
_ROWS_IN_A_STEP = 4
_RATE = 0.3
_ADAM_DECAYS = (0.6, 0.99)
_SIGMOID_WIDTH = 2.0
_ADAM_EPSILON = 1e-20  # The gradient of an edge that is far from any circuit is tiny.
_NOISE = 0.5
_RAMP_WIDTH = 2.0
_LATE = 0.7  # After this share of the steps, the noise and the ramp are at their least.
_LATE_BLUR = 0.15  # That least, as a share of what they start at.
_RANGE_OF_SIZES = 40  # The largest circuit that is tried has so many times the edges of the least.
_LEAST_ESTIMATE = 1e-9  # As a share of the largest.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples fill the unit interval evenly at all times.


class _State(NamedTuple):
    """Holds all that one step hands to the next, so that a run can go on from it."""

    scores: PerEdge
    late_scores: PerEdge  # Their sum over the late steps.
    adam: dict[str, Any] | None = None


def learned_order(benches: Benches, estimates: EdgeScores, n_steps: int, seed: int) -> EdgeOrder:
    """Returns all edges, best first, after starting from the sizes of their `estimates`.

    Edges near the end of a circuit keep changing places, so the late scores are averaged.
    """
    graph = benches.graph
    strengths = estimates[graph.edges].float().abs().nan_to_num(0, 0)
    first_scores = (strengths / strengths.max()).clamp_min(_LEAST_ESTIMATE).log()
    start = _State(first_scores, torch.zeros_like(first_scores))
    learner = _Learner(benches, n_steps, seed)
    state = benches.folded("Learning the order", learner.step, range(n_steps), start, [_State])
    sizes = circuit_sizes(graph)
    # No step tries a smaller circuit than this, so its own edges follow their estimates.
    n_leading = next(size for size in sizes if size >= sizes[-1] / _RANGE_OF_SIZES)
    leading = state.late_scores.topk(n_leading)
    by_estimate = leading.indices[first_scores[leading.indices].argsort(descending=True)]
    scores = state.late_scores.index_put((by_estimate,), leading.values)
    table = torch.zeros(graph.edges.shape).masked_scatter(graph.edges, scores)
    return connected_order(graph, table, sizes)


class _Learner:
    """Makes the steps. What each draws depends on its number alone."""

    def __init__(self, benches: Benches, n_steps: int, seed: int) -> None:
        self._benches = benches
        self._n_steps = n_steps
        self._seed = seed
        rows = np.random.default_rng(seed).permutation(benches.ids)
        n_groups = math.ceil(len(rows) / _ROWS_IN_A_STEP)
        self._groups = [group.tolist() for group in np.array_split(rows, n_groups)]
        self._held: dict[tuple[int, ...], Bench] = {}  # Their counterfactuals need not run again.
        self._room = spare_bytes(benches.engine.model)

    def step(self, state: _State, number: int) -> _State:
        random = np.random.default_rng([self._seed, number])
        noise = torch.from_numpy(random.standard_normal(len(state.scores), np.float32))
        n_early = int(_LATE * self._n_steps)
        is_late = number >= n_early
        blur = _LATE_BLUR ** (1 if is_late else number / n_early)
        scores = state.scores.clone()
        scores.grad = self._gradient(scores + blur * _NOISE * noise, blur * _RAMP_WIDTH, number)
        adam = torch.optim.Adam([scores], _RATE, _ADAM_DECAYS, _ADAM_EPSILON)
        if state.adam:
            adam.load_state_dict(state.adam)
        adam.step()
        return _State(scores, state.late_scores + is_late * scores, adam.state_dict())

    def _gradient(self, scores: PerEdge, ramp_width: float, number: int) -> PerEdge:
        """Returns the gradient for the scores, from one circuit on one group of rows."""
        graph = self._benches.graph
        size = circuit_sizes(graph)[-1] / _RANGE_OF_SIZES ** (number * _GOLDEN_RATIO % 1)
        last_kept = scores.topk(math.ceil(size)).values[-1]
        ramp = ((scores - last_kept) / ramp_width + 0.5).clamp(0, 1)
        kept = torch.zeros(graph.edges.shape).masked_scatter(graph.edges, ramp)
        n_rounds, turn = divmod(number, len(self._groups))
        turns = np.random.default_rng([self._seed, n_rounds, 1]).permutation(len(self._groups))
        by_batch = self._benches.on(
            self._groups[turns[turn]], partial(_slopes_of_distance, kept), self._bench_of
        )
        slopes = torch.stack(list(by_batch)).mean(0)[graph.edges]
        share = ((scores - last_kept) / _SIGMOID_WIDTH).sigmoid()
        weights = share * (1 - share)
        # The size is fixed, so an edge that comes in pushes out an average one near the end.
        return weights * (slopes - (weights * slopes).sum() / weights.sum())

    def _bench_of(self, batch: Batch) -> Bench:
        if batch.ids in self._held:
            return self._held[batch.ids]
        bench = self._benches.bench_of(batch)
        self._room -= bench.donor.n_bytes + bench.intact_logits.rows.nbytes
        if self._room > 0:
            self._held[batch.ids] = bench
        return bench


def _slopes_of_distance(kept: EdgeShares, bench: Bench) -> EdgeShares:
    """Returns how a circuit's distance from the intact model changes as each edge is kept more.

    The distance adds the KL divergence and each row's miss of the metric in either direction, both
    as shares of what they are with no edge. The metric alone could be met by a circuit that
    predicts quite other tokens, and the divergence alone lets the metric overshoot.
    """
    weights = (1 / bench.changes_with_no_edge.abs().sum(1)).nan_to_num(0, 0, 0)

    def distance(output: Output) -> Tensor:
        return bench.changes(output).abs().sum(1) @ weights

    kept = kept.clone().requires_grad_()
    gradients = bench.run.gradients(distance, tensors=[kept], variant=bench.keeping(kept))
    return gradients.of_tensors[0].nan_to_num(0, 0, 0)
