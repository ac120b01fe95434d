"""Tracing a task: direct shares, patches by position, and the circuit of edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headgauge.ablation.estimate import estimate
from headgauge.batch import Batch
from headgauge.circuits import ranking
from headgauge.circuits.bench import Benches
from headgauge.circuits.direct import direct_shares
from headgauge.circuits.positions import by_position
from headgauge.data.dataset import Dataset
from headgauge.data.showing import spelled
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.engine.variants.graph import Graph
from headgauge.errors import HeadgaugeError, Unsupported, is_out_of_memory
from headgauge.heads import all_heads, head_name
from headgauge.models.layout.residual import find_stream
from headgauge.progress import say
from headgauge.report.topics.circuits import unclear
from headgauge.results.circuits import Circuit
from headgauge.results.layers import per_layer
from headgauge.spelling import option


@dataclass(frozen=True)
class Rows:
    engine: Engine
    ids: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Tracer:
    ranking_rows: Rows
    held_out: Rows  # They rank nothing, and judge the circuit.
    n_exact: int
    note: Callable[[str], None]
    skip: Callable[[str, str], None]  # Told a part that is left out, and why.

    def run(self) -> Circuit:
        engine, ids = self.ranking_rows.engine, self.ranking_rows.ids
        circuit = _ends(engine, ids, len(self.held_out.ids))
        if not circuit.is_clear:
            say(f"Beware: {unclear(circuit)}")
        try:
            with engine.model.evaluating():
                graph = Graph(find_stream(engine.model, engine.data.batch(ids[:1]).inputs))
        except Unsupported as reason:
            say(str(reason))
            for part in ("edges", "direct"):
                self.skip(part, str(reason))
        else:
            benches = Benches(engine, graph, ids)
            benches.first(ranking.check_graph)
            circuit = self._with_edges(self._with_direct(circuit, benches), benches)
        damages, n_exact = by_position(engine, ids, circuit.baseline - circuit.counterfactual)
        return replace(circuit, by_position=damages, by_position_n_exact=n_exact)

    def _with_direct(self, circuit: Circuit, benches: Benches) -> Circuit:
        try:
            shares, layers = direct_shares(benches), benches.engine.model.layers
        except Unsupported as reason:
            self.skip("direct", str(reason))
            return circuit
        of_heads = {head: shares.pop(head_name(layers, head)) for head in all_heads(layers)}
        return replace(circuit, direct=per_layer(layers, of_heads), direct_other=shares)

    def _with_edges(self, circuit: Circuit, benches: Benches) -> Circuit:
        graph, by = benches.graph, benches
        if (estimates := _estimates(benches)) is None:
            usual = choose_metrics(None, benches.engine.data)[0]
            by = Benches(benches.engine, graph, benches.ids, usual)
            if (estimates := _estimates(by)) is None:
                self.skip("edges", "Edges are ranked by gradients, and none passes this model.")
                return circuit
            self.note(
                f"{circuit.metric.name} has no gradient, so {usual.info.name} ranks the edges."
            )
        ranked, curve = ranking.grown(by, estimates, self.n_exact), circuit.faithfulness
        if self.held_out.ids:
            judges = Benches(self.held_out.engine, graph, self.held_out.ids)
            curve = ranking.faithfulness(judges, ranked.order)
        else:
            self.skip("faithfulness", f"It needs a second row, or {option('eval_data')}.")
        return replace(
            circuit,
            edges=ranking.measured(benches, ranked, self.n_exact),
            total_edges=int(graph.edges.sum()),
            ranked_by=by.metric.info.name,
            faithfulness=curve,
        )


def check_task(data: Dataset) -> None:
    if lacking := [i for i in range(data.size) if data.get(i).counterfactual is None]:
        where = data.source if len(lacking) == data.size else data.get(lacking[0]).where
        raise HeadgaugeError(
            f"There is no counterfactual in {where}. A task is a table with the columns prompt, "
            "counterfactual and answer, and best also distractor."
        )


def _estimates(benches: Benches) -> Tensor | None:
    try:
        estimates = ranking.integrated(benches)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return None
    return estimates if estimates.any() else None


def _ends(engine: Engine, ids: Sequence[int], n_held_out: int) -> Circuit:
    """The metric on the prompts and on their counterfactuals."""
    model, metric = engine.model, engine.metrics[0]

    def work(batch: Batch) -> Tensor:
        run = engine.runner.on(batch, [metric])
        on_counterfactuals = run.score(run.on_counterfactuals().intact)[0, 0]
        sums = reduce_examples(on_counterfactuals, run.sums()[0, 0], run.scorer.counts[0])
        return sums.cpu().double()

    if all(_same(engine.data.batch([i])) for i in ids):
        raise HeadgaugeError("Each counterfactual is the same as its prompt, so nothing differs.")
    with model.evaluating():
        totals = Totals(
            torch.stack([*Passes(engine.data, engine.plan(ids)).map(work)]).sum(0).numpy()
        )
    gap, longest = estimate(metric.info, totals), max(ids, key=engine.data.lengths.__getitem__)
    return Circuit(
        metric=metric.info,
        baseline=float(totals.baseline),
        counterfactual=float(totals.baseline + totals.change),
        gap_low=float(gap.low),
        gap_high=float(gap.high),
        n_examples=len(ids),
        n_held_out=n_held_out,
        tokens=spelled(model.spec.tokenizer, engine.data.get(longest).inputs["input_ids"]),
        by_position=(),
    )


def _same(row: Batch) -> bool:
    return all(torch.equal(row.inputs[key], own) for key, own in (row.counterfactual or {}).items())
