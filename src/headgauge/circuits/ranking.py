"""Ranks the edges of a graph by gradients, and checks the ranking by exact patches.

A *circuit* is the first so many edges of a ranking. It is tried by patching all other edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.ablation.estimate import estimate
from headgauge.circuits.bench import Bench, Benches
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.edges import EdgeShares
from headgauge.engine.variants.graph import Graph
from headgauge.errors import CheckFailed
from headgauge.intervals import ratio_interval
from headgauge.results.circuits import Edge, Faithfulness
from headgauge.tolerances import pass_tolerance, relative_error

EdgeScores = Float[Tensor, "target source"]
EdgeOrder = Int[Tensor, " edge"]  # Indices into the flattened table of targets by sources.
_TargetAndSource = tuple[int, int]

# Where gradients are taken, from the counterfactual's embedding at 0 to the prompt's at 1.
_INTEGRATION_POINTS = (0.1, 0.3, 0.5, 0.7, 0.9)
_N_RANKED_BY_ESTIMATE = 200
_SMALLEST_CIRCUIT = 25
# The largest circuit may have this many edges, or this share of the graph's if that is more.
_LARGEST_CIRCUIT = 1600
_LARGEST_SHARE = 0.05
_N_ROWS_CHECKED = 32  # Of an output, whose rows may each be as long as a vocabulary.


@dataclass(frozen=True, eq=False)
class Ranking:
    """Holds the edges of the largest circuit in order, and every edge's estimated damage."""

    order: EdgeOrder
    estimates: EdgeScores


def check_graph(bench: Bench) -> None:
    """Checks that with every edge patched, the model gives its output on the counterfactuals."""

    def first_rows(output: Output) -> Tensor:
        return output.dense(slice(_N_ROWS_CHECKED)).nan_to_num(0, 0, 0)

    patched = bench.with_patched(bench.graph.edges.float())
    error = relative_error(first_rows(patched), first_rows(bench.counterfactuals.intact))
    # Each target's input is rebuilt from many differences, which rounds more than a plain pass.
    if not error <= 5 * pass_tolerance(bench.run.model.dtype):
        raise CheckFailed(
            f"With every edge patched, the output is {error:.1g} away from that on the "
            "counterfactuals, so the edges do not carry all that the model computes."
        )


def estimate_damages(benches: Benches) -> EdgeScores:
    """Estimates the damage of patching each edge, by integrated gradients over the embedding."""

    def mean_slopes(bench: Bench) -> Tensor:
        return torch.stack([bench.slopes_on_the_way(way) for way in _INTEGRATION_POINTS]).mean(0)

    sign = -1 if benches.metric.info.higher_is_better else 1
    return sign * benches.mean("Estimating edges", mean_slopes) * benches.graph.edges


def rank_edges(benches: Benches, estimates: EdgeScores, n_first: int) -> Ranking:
    """Grows a circuit, from at least the `n_first` edges with the largest estimates.

    The circuit then doubles. A new edge is chosen by its slope with everything outside the circuit
    patched, plus half its estimate. The estimate alone would take edges that are large in the whole
    model, but do nothing in a circuit that lacks their inputs. The slope alone would miss every
    path that still lacks two edges.
    """
    graph = benches.graph
    n_first = min(max(n_first, _N_RANKED_BY_ESTIMATE), int(graph.edges.sum()))
    order = _extended(graph, torch.empty(0, dtype=torch.long), estimates.abs(), n_first)
    for size in _circuit_sizes(graph):
        if size > n_first:
            slopes_in_circuit = partial(Bench.slopes_at, shares=_all_but(graph, order))
            slopes = benches.mean(f"Growing to {size:,} edges", slopes_in_circuit)
            order = _extended(graph, order, slopes.abs() + estimates.abs() / 2, size)
    return Ranking(order, estimates)


def measure_edges(benches: Benches, ranking: Ranking, n_exact: int) -> tuple[Edge, ...]:
    """Returns all ranked edges in order, the first `n_exact` with their exact damage."""
    graph = benches.graph
    pairs = [divmod(index, len(graph.sources)) for index in ranking.order.tolist()]
    exact = _exact_damages(benches, pairs[:n_exact])
    edges = []
    for target, source in pairs:
        delta, low, high = exact.get((target, source), (None, None, None))
        edges.append(
            Edge(
                source=graph.sources[source],
                target=graph.targets[target].name,
                input=graph.targets[target].input,
                estimate=float(ranking.estimates[target, source]),
                delta=delta,
                low=low,
                high=high,
            )
        )
    return tuple(edges)


def faithfulness(benches: Benches, order: EdgeOrder) -> tuple[Faithfulness, ...]:
    """Measures how much each circuit recovers of the gap between counterfactuals and prompts."""
    graph = benches.graph
    sizes = _circuit_sizes(graph)

    def gains_over_counterfactuals(bench: Bench) -> Float[Tensor, "variant example"]:
        """Returns those of the intact model, and then those of each circuit."""
        sums = [bench.sums(bench.run.intact)]
        sums += [bench.sums(bench.with_patched(_all_but(graph, order[:size]))) for size in sizes]
        return (torch.stack(sums) - bench.sums(bench.counterfactuals.intact)).cpu()

    by_batch = benches.map("Faithfulness", gains_over_counterfactuals)
    gaps, *gains_by_circuit = torch.cat(by_batch, dim=1).double().numpy()
    curve = []
    for size, gains in zip(sizes, gains_by_circuit, strict=True):
        recovered, low, high = ratio_interval(gains, gaps)
        curve.append(Faithfulness(n_edges=size, recovered=recovered, low=low, high=high))
    return tuple(curve)


def _circuit_sizes(graph: Graph) -> list[int]:
    """Returns sizes that double, up to a part of a large graph or to the whole of a small one."""
    n_edges = int(graph.edges.sum())
    sizes = set()
    size = _SMALLEST_CIRCUIT
    while size <= max(_LARGEST_CIRCUIT, _LARGEST_SHARE * n_edges):
        sizes.add(min(size, n_edges))
        size *= 2
    return sorted(sizes)


def _extended(graph: Graph, circuit: EdgeOrder, scores: EdgeScores, size: int) -> EdgeOrder:
    """Fills `circuit` up to `size` with the edges of highest score. No score may be negative."""
    candidates = scores.nan_to_num(0).where(graph.edges, -1).flatten().index_fill(0, circuit, -1)
    best_first = candidates.argsort(descending=True, stable=True)
    return torch.cat([circuit, best_first[: size - len(circuit)]])


def _all_but(graph: Graph, circuit: EdgeOrder) -> EdgeShares:
    """Returns the shares that patch every edge outside `circuit`."""
    return graph.edges.float().flatten().index_fill(0, circuit, 0).view_as(graph.edges)


def _exact_damages(
    benches: Benches, pairs: Sequence[_TargetAndSource]
) -> dict[_TargetAndSource, tuple[float, float, float]]:
    """Patches each edge alone, and returns its damage with the ends of its interval."""
    if not pairs:
        return {}
    pairs = sorted(pairs)  # By target, so that each pass resumes no earlier than the last.

    def batch_totals(bench: Bench) -> Tensor:
        sums = torch.stack([bench.sums(bench.with_one_patched(*pair)) for pair in pairs])
        intact = bench.sums(bench.run.intact).expand_as(sums)
        return reduce_examples(sums, intact, bench.run.scorer.counts[0]).cpu()

    by_batch = torch.stack(benches.map("Measuring edges", batch_totals))
    damage = estimate(benches.metric.info, Totals(by_batch.double().sum(0).numpy()))
    return {
        pair: (float(damage.delta[i]), float(damage.low[i]), float(damage.high[i]))
        for i, pair in enumerate(pairs)
    }
