"""Traces a task: the heads' direct shares, and the circuit of edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headgauge.ablation.estimate import estimate
from headgauge.batch import Batch
from headgauge.circuits import edges
from headgauge.circuits.bench import Benches
from headgauge.circuits.direct import direct_shares
from headgauge.circuits.learning import learned_order
from headgauge.circuits.paths import EdgeOrder, EdgeScores
from headgauge.data.dataset import Dataset
from headgauge.data.showing import spelled
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.graph import Graph
from headgauge.errors import HeadgaugeError, Unsupported, raise_if_out_of_memory
from headgauge.heads import all_heads, head_name
from headgauge.models.layout.residual import find_stream
from headgauge.progress import say
from headgauge.report.topics.circuits import unclear
from headgauge.results.circuits import BY_ESTIMATE, LEARNED, Circuit
from headgauge.results.layers import per_layer
from headgauge.spelling import option


@dataclass(frozen=True)
class TaskRows:
    """Names the rows of a task that serve one purpose, and the engine that runs them."""

    engine: Engine
    ids: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Tracer:
    """Fills in a `Circuit` part by part, and leaves out the parts that the model does not allow."""

    ranking_rows: TaskRows
    held_out: TaskRows  # They rank nothing, and judge the circuit.
    n_exact: int  # So many edges are also patched exactly.
    n_steps: int  # Of learning the order of the edges.
    seed: int
    note: Callable[[str], None]
    skip: Callable[[str, str], None]  # It is told a part that is left out, and why.
    export: Callable[[Graph, EdgeOrder, int], None]  # It gets all edges, and the circuit's size.

    def run(self) -> Circuit:
        engine = self.ranking_rows.engine
        ids = self.ranking_rows.ids
        _check_counterfactuals_differ(engine.data, ids)
        circuit = _measure_gap(engine, ids, len(self.held_out.ids))
        if not circuit.is_clear:
            say(f"Beware: {unclear(circuit)}")
        graph = self._find_graph()
        if graph is None:
            return circuit
        benches = Benches(engine, graph, ids)
        benches.first(edges.check_graph)
        return self._with_edges(self._with_direct_shares(circuit, benches), benches)

    def _find_graph(self) -> Graph | None:
        """Returns the graph of the residual stream, or None if the stream is not one sum."""
        engine = self.ranking_rows.engine
        first_row = engine.data.batch(self.ranking_rows.ids[:1])
        try:
            with engine.model.evaluating():
                return Graph(find_stream(engine.model, first_row.inputs))
        except Unsupported as reason:
            say(str(reason))
            self.skip("edges", str(reason))
            self.skip("direct", str(reason))
            return None

    def _with_direct_shares(self, circuit: Circuit, benches: Benches) -> Circuit:
        try:
            shares = direct_shares(benches)
        except Unsupported as reason:
            self.skip("direct", str(reason))
            return circuit
        layers = benches.engine.model.layers
        names = {head: head_name(layers, head) for head in all_heads(layers)}
        of_heads = {head: shares[name] for head, name in names.items()}
        of_others = {name: share for name, share in shares.items() if name not in names.values()}
        return replace(circuit, direct=per_layer(layers, of_heads), direct_other=of_others)

    def _with_edges(self, circuit: Circuit, benches: Benches) -> Circuit:
        """Adds the ranked edges, and the faithfulness of the circuits that they make."""
        graph = benches.graph
        for_ranking = benches
        estimates = _estimates_if_differentiable(benches)
        if estimates is None:
            default = choose_metrics(None, benches.engine.data)[0]
            for_ranking = Benches(benches.engine, graph, benches.ids, default)
            estimates = _estimates_if_differentiable(for_ranking)
            if estimates is None:
                self.skip("edges", "Edges are ranked by gradients, and none passes this model.")
                return circuit
            self.note(
                f"{circuit.metric.name} has no gradient, so {default.info.name} ranks the edges."
            )
        if self.n_steps:
            order = learned_order(for_ranking, estimates, self.n_steps, self.seed)
        else:
            order = edges.by_size_of_estimate(graph, estimates)
        circuit = replace(
            self._with_faithfulness(circuit, graph, order),
            edges=edges.measure_edges(benches, order, estimates, self.n_exact),
            total_edges=graph.n_edges,
            ranked_by=LEARNED if self.n_steps else BY_ESTIMATE,
            estimated_by=for_ranking.metric.info.name,
        )
        self.export(graph, order, circuit.n_main_edges)
        return circuit

    def _with_faithfulness(self, circuit: Circuit, graph: Graph, order: EdgeOrder) -> Circuit:
        if not self.held_out.ids:
            self.skip("faithfulness", f"It needs a second row, or {option('eval_data')}.")
            return circuit
        benches = Benches(self.held_out.engine, graph, self.held_out.ids)
        curve, counterfactual_kl = edges.faithfulness(benches, order)
        return replace(circuit, faithfulness=curve, counterfactual_kl=counterfactual_kl)


def check_task(data: Dataset) -> None:
    """Checks that every row has a counterfactual."""
    lacking = [i for i in range(data.size) if data.get(i).counterfactual is None]
    if lacking:
        where = data.source if len(lacking) == data.size else data.get(lacking[0]).where
        raise HeadgaugeError(
            f"There is no counterfactual in {where}. Pass a table with the columns prompt, "
            "counterfactual and answer, and if possible distractor."
        )


def _check_counterfactuals_differ(data: Dataset, ids: Sequence[int]) -> None:
    for i in ids:
        row = data.batch([i])
        for key, counterfactual in (row.counterfactual or {}).items():
            if not torch.equal(row.inputs[key], counterfactual):
                return
    raise HeadgaugeError(
        "Each counterfactual is the same as its prompt, so no patch would change anything. In the "
        "counterfactuals, change the words that decide the answer."
    )


def _measure_gap(engine: Engine, ids: Sequence[int], n_held_out: int) -> Circuit:
    """Returns a circuit that holds only the metric on the prompts and on their counterfactuals."""
    metric = engine.metrics[0]

    def batch_totals(batch: Batch) -> Tensor:
        run = engine.runner.on(batch, [metric])
        on_counterfactuals = run.score(run.on_counterfactuals().intact)[0, 0]
        on_prompts = run.sums()[0, 0]
        return reduce_examples(on_counterfactuals, on_prompts, run.scorer.counts[0]).cpu().double()

    with engine.model.evaluating():
        by_batch = list(engine.passes_over(ids).map(batch_totals))
    totals = Totals(torch.stack(by_batch).sum(0).numpy())
    gap = estimate(metric.info, totals)
    longest = max(ids, key=lambda i: engine.data.lengths[i])
    return Circuit(
        metric=metric.info,
        baseline=float(totals.baseline),
        counterfactual=float(totals.baseline + totals.change),
        gap_low=float(gap.low),
        gap_high=float(gap.high),
        n_examples=len(ids),
        n_held_out=n_held_out,
        tokens=spelled(engine.model.spec.tokenizer, engine.data.get(longest).inputs["input_ids"]),
    )


def _estimates_if_differentiable(benches: Benches) -> EdgeScores | None:
    """Returns the edges' estimated damages, or None if the gradient fails or is zero throughout."""
    try:
        estimates = edges.estimate_damages(benches)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        return None
    return estimates if estimates.any() else None
