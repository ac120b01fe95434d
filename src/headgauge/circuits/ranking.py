"""Ranking every edge by gradients, and checking the ranking by exact patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.ablation.estimate import estimate
from headgauge.circuits.bench import Bench, Benches
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.edges import EdgeShares
from headgauge.engine.variants.graph import Graph
from headgauge.errors import CheckFailed
from headgauge.intervals import ratio_interval
from headgauge.results.circuits import Edge, Faithfulness
from headgauge.tolerances import pass_tolerance

_WAYS = (0.1, 0.3, 0.5, 0.7, 0.9)  # From the counterfactual's embedding to the prompt's.
_BY_ESTIMATE = 200  # So many edges are ranked by their estimates alone.
_SMALLEST, _ALWAYS_UP_TO, _LARGEST_SHARE = 25, 1600, 0.05
Order = Int[Tensor, " edge"]  # Places in the flattened table of targets by sources.


@dataclass(frozen=True, eq=False)
class Ranking:
    order: Order
    estimates: Float[Tensor, "target source"]


def circuit_sizes(graph: Graph) -> list[int]:
    """They double, up to a twentieth of a large graph, or to the whole of a small one."""
    total = int(graph.edges.sum())
    most = max(_ALWAYS_UP_TO, _LARGEST_SHARE * total)
    return sorted({min(_SMALLEST << i, total) for i in range(16) if _SMALLEST << i <= most})


def integrated(benches: Benches) -> Float[Tensor, "target source"]:
    """The damage of patching each edge, by integrated gradients over the embedding."""
    graph = benches.graph

    def work(bench: Bench) -> Tensor:
        return torch.stack([bench.slopes_on_the_way(way) for way in _WAYS]).mean(0)

    sign = -1 if benches.metric.info.higher_is_better else 1
    return sign * benches.mean("Estimating edges", work) * graph.edges


def grown(benches: Benches, estimates: Tensor, n_first: int) -> Ranking:
    """The first edges are the largest by their estimates. The circuit then doubles, by each edge's
    slope in the circuit as it stands, with everything outside it patched, and half its estimate.

    An edge that is large in the whole model does nothing in a circuit that lacks its inputs. The
    slope alone would miss every path that still lacks two edges.
    """
    graph = benches.graph

    def largest(scores: Tensor, taken: Order, count: int) -> Order:
        sizes = scores.abs().nan_to_num(0).where(graph.edges, -1).flatten().index_fill(0, taken, -1)
        return torch.cat([taken, sizes.argsort(descending=True, stable=True)[: count - len(taken)]])

    n_first = min(max(n_first, _BY_ESTIMATE), int(graph.edges.sum()))
    order = largest(estimates, torch.empty(0, dtype=torch.long), n_first)
    for size in (size for size in circuit_sizes(graph) if size > n_first):
        slope = partial(Bench.slopes_at, shares=_outside(graph, order))
        slopes = benches.mean(f"Growing to {size:,} edges", slope)
        order = largest(slopes.abs() + estimates.abs() / 2, order, size)
    return Ranking(order, estimates)


def _outside(graph: Graph, circuit: Order) -> EdgeShares:
    return graph.edges.float().flatten().index_fill(0, circuit, 0).view_as(graph.edges)


def measured(benches: Benches, ranking: Ranking, n_exact: int) -> tuple[Edge, ...]:
    """All ranked edges, the first `n_exact` with their exact damage."""
    graph = benches.graph
    places = [divmod(at, len(graph.sources)) for at in ranking.order.tolist()]
    in_turn = sorted(places[:n_exact])

    def work(bench: Bench) -> Tensor:
        sums = torch.stack([bench.sums(bench.with_one_patched(*edge)) for edge in in_turn])
        counts = bench.run.scorer.counts[0]
        return reduce_examples(sums, bench.sums(bench.run.intact).expand_as(sums), counts).cpu()

    exact = {}
    if in_turn:
        totals = Totals(torch.stack(benches.map("Measuring edges", work)).double().sum(0).numpy())
        found = estimate(benches.metric.info, totals)
        for place, *values in zip(in_turn, found.delta, found.low, found.high, strict=True):
            exact[place] = dict(zip(("delta", "low", "high"), map(float, values), strict=True))
    return tuple(
        Edge(
            source=graph.sources[source],
            target=graph.targets[target].name,
            input=graph.targets[target].input,
            estimate=float(ranking.estimates[target, source]),
            **exact.get((target, source), {}),
        )
        for target, source in places
    )


def check_graph(bench: Bench) -> None:
    """With every edge patched, the model must give what it gives on the counterfactuals."""
    patched = bench.with_patched(bench.graph.edges.float())
    seen, expected = (
        output.dense(slice(32)).nan_to_num(0, 0, 0)
        for output in (patched, bench.counterfactuals.intact)
    )
    error = float((seen - expected).norm() / expected.norm())
    if not error <= 5 * pass_tolerance(bench.run.model.dtype):
        raise CheckFailed(
            f"With every edge patched, the output is {error:.1g} away from that on the "
            "counterfactuals, so the edges do not carry all that the model computes."
        )


def faithfulness(benches: Benches, order: Order) -> tuple[Faithfulness, ...]:
    sizes: Sequence[int] = circuit_sizes(benches.graph)

    def work(bench: Bench) -> Tensor:
        each = [
            bench.sums(bench.with_patched(_outside(benches.graph, order[:size]))) for size in sizes
        ]
        return (
            torch.stack([bench.sums(bench.run.intact), *each])
            - bench.sums(bench.counterfactuals.intact)
        ).cpu()

    gaps, *gains = torch.cat(benches.map("Faithfulness", work), dim=1).double().numpy()
    curve = []
    for size, gain in zip(sizes, gains, strict=True):
        recovered, low, high = ratio_interval(gain, gaps)
        curve.append(Faithfulness(n_edges=size, recovered=recovered, low=low, high=high))
    return tuple(curve)
