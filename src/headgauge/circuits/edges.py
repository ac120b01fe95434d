"""Estimates the damage of each edge, and measures edges and circuits by exact patches.

A *circuit* is the first so many edges of an order. It is tried by patching all other edges.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.ablation.estimate import estimate
from headgauge.circuits.bench import Bench, Benches
from headgauge.circuits.paths import EdgeOrder, EdgeScores
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.edges import EdgeShares
from headgauge.engine.variants.graph import Graph
from headgauge.errors import CheckFailed
from headgauge.intervals import ratio_interval
from headgauge.results.circuits import Edge, Faithfulness
from headgauge.tolerances import pass_tolerance, relative_error

_TargetAndSource = tuple[int, int]

# Where gradients are taken, from the counterfactual's embedding at 0 to the prompt's at 1.
_INTEGRATION_POINTS = (0.1, 0.3, 0.5, 0.7, 0.9)
_SIZES = (5, 10, 25, 50, 75, 100, 150, 200, 300, 400, 800, 1600)
_LARGEST_SHARE = 0.05  # Of a graph's edges. Up to that, the sizes go on doubling.
_N_ROWS_CHECKED = 32  # Of an output, whose rows may each be as long as a vocabulary.


def check_graph(bench: Bench) -> None:
    """Checks that the edges carry all that the model computes, on both kinds of input."""

    def first_rows(output: Output) -> Tensor:
        return output.dense(slice(_N_ROWS_CHECKED)).nan_to_num(0, 0, 0)

    # With these, every head and MLP is computed, from inputs that are all patched.
    into_output = torch.zeros(bench.graph.edges.shape)
    into_output[-1, 1:] = 1
    cases = {
        "prompts": (bench.graph.edges.float(), bench.run),
        "counterfactuals": (into_output, bench.counterfactuals),
    }
    for inputs, (kept, plain_run) in cases.items():
        rebuilt = bench.run.output(bench.keeping(kept))
        error = relative_error(first_rows(rebuilt), first_rows(plain_run.intact))
        # Each target's input is rebuilt from many differences, which rounds more than a plain pass.
        if not error <= 5 * pass_tolerance(bench.run.model.dtype):
            raise CheckFailed(
                f"Built from its edges, the output on the {inputs} is {error:.1g} away from the "
                "model's own, so the edges do not carry all that the model computes."
            )


def estimate_damages(benches: Benches) -> EdgeScores:
    """Estimates the damage of patching each edge, by integrated gradients over the embedding."""

    def mean_slopes(bench: Bench) -> Tensor:
        return torch.stack([bench.slopes_on_the_way(way) for way in _INTEGRATION_POINTS]).mean(0)

    sign = -1 if benches.metric.info.higher_is_better else 1
    return sign * benches.mean("Estimating edges", mean_slopes) * benches.graph.edges


def by_size_of_estimate(graph: Graph, estimates: EdgeScores) -> EdgeOrder:
    """Returns all edges, those with the largest estimates first, whatever their sign."""
    sizes = estimates.abs().nan_to_num(0).where(graph.edges, -1)
    return sizes.flatten().argsort(descending=True, stable=True)[: graph.n_edges]


def circuit_sizes(graph: Graph) -> list[int]:
    """Returns the sizes to measure, up to a part of a large graph or the whole of a small one."""
    sizes = list(_SIZES)
    while 2 * sizes[-1] <= _LARGEST_SHARE * graph.n_edges:
        sizes.append(2 * sizes[-1])
    return sorted({min(size, graph.n_edges) for size in sizes})


def shares_of(graph: Graph, circuit: EdgeOrder) -> EdgeShares:
    """Returns 1 for each edge of `circuit`, and 0 for all others."""
    return torch.zeros(graph.edges.numel()).index_fill(0, circuit, 1).view_as(graph.edges)


def measure_edges(
    benches: Benches, order: EdgeOrder, estimates: EdgeScores, n_exact: int
) -> tuple[Edge, ...]:
    """Returns the edges of the largest circuit, the first `n_exact` with their exact damage."""
    graph = benches.graph
    listed = order[: max(circuit_sizes(graph)[-1], n_exact)].tolist()
    pairs = [divmod(index, len(graph.sources)) for index in listed]
    exact = _exact_damages(benches, pairs[:n_exact])
    edges = []
    for target, source in pairs:
        delta, low, high = exact.get((target, source), (None, None, None))
        edges.append(
            Edge(
                source=graph.sources[source],
                target=graph.targets[target].name,
                input=graph.targets[target].input,
                estimate=float(estimates[target, source]),
                delta=delta,
                low=low,
                high=high,
            )
        )
    return tuple(edges)


def faithfulness(benches: Benches, order: EdgeOrder) -> tuple[tuple[Faithfulness, ...], float]:
    """Measures how much each circuit recovers of the gap between counterfactuals and prompts.

    It also returns the KL divergence with no edge at all, which is that on the counterfactuals.
    """
    graph = benches.graph
    sizes = circuit_sizes(graph)

    def changes_by_size(bench: Bench) -> Float[Tensor, "size metric_and_kl example"]:
        changes = [bench.changes_with_no_edge]
        for size in sizes:
            output = bench.run.output(bench.keeping(shares_of(graph, order[:size])))
            changes.append(bench.changes(output))
        return torch.stack(changes).cpu()

    by_batch = benches.map("Faithfulness", changes_by_size)
    changes, kl_sums = torch.cat(by_batch, dim=2).double().numpy().swapaxes(0, 1)
    data, mask = benches.engine.data, benches.engine.masks[0]
    kls = kl_sums.sum(1) / sum(float(data.get(i).masks[mask].sum()) for i in benches.ids)
    curve = []
    for size, change, kl in zip(sizes, changes[1:], kls[1:].tolist(), strict=True):
        recovered, low, high = ratio_interval(change - changes[0], -changes[0])
        curve.append(Faithfulness(n_edges=size, recovered=recovered, low=low, high=high, kl=kl))
    return tuple(curve), float(kls[0])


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
