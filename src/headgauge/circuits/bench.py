"""Runs the rows of a task on their prompts, on their counterfactuals, and with edges patched."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.running.run import Run
from headgauge.engine.scheduling.folding import folded
from headgauge.engine.scheduling.journal import digest
from headgauge.engine.scoring.metrics import METRICS
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.engine.scoring.scorer import Metric, Scorer
from headgauge.engine.variants.edges import CircuitPatch, EdgePatch, EdgeShares, SourceRecorder
from headgauge.engine.variants.edits import Edit, Shift
from headgauge.engine.variants.graph import Graph
from headgauge.engine.variants.rewiring import SourceValues
from headgauge.engine.variants.variant import Variant
from headgauge.errors import CheckFailed
from headgauge.tolerances import pass_tolerance, relative_error

T = TypeVar("T")
Step = TypeVar("Step")
Sums = Float[Tensor, " example"]
_BYTES_AT_ONCE = 1e9


class Bench:
    """Holds the run of one batch of a task, and the values of the graph's sources in it."""

    def __init__(self, run: Run, graph: Graph) -> None:
        self.run = run
        self.graph = graph
        self.counterfactuals = run.on_counterfactuals()
        self._kl_scorer = Scorer(run.batch, [METRICS["kl"]], run.model.device)

    @cached_property
    def on_prompts(self) -> SourceRecorder:
        """Returns the sources on the prompts, after proving that they add up to the stream."""
        recorded = self._recorded(self.run)
        error = relative_error(recorded.values.sum(0) + recorded.biases, recorded.read[None])
        if not error <= pass_tolerance(self.run.model.dtype):
            raise CheckFailed(f"The residual stream is {error:.1g} away from the sum of its parts.")
        return recorded

    @cached_property
    def donor(self) -> SourceRecorder:
        """Returns the sources on the counterfactuals."""
        return self._recorded(self.counterfactuals)

    @cached_property
    def differences(self) -> SourceValues:
        return self.donor.values - self.on_prompts.values

    @cached_property
    def changes_with_no_edge(self) -> Float[Tensor, "metric_and_kl example"]:
        return self.changes(self.counterfactuals.intact)

    @cached_property
    def intact_logits(self) -> Output:
        """Returns the intact output in full, so that it is unembedded only once."""
        return Output(self.run.intact.dense(ALL_ROWS))

    @cached_property
    def _intact_sums(self) -> Sums:
        return self.sums(self.run.intact)

    def sums(self, output: Output) -> Sums:
        return self.run.score(output)[0, 0]

    def changes(self, output: Output) -> Float[Tensor, "metric_and_kl example"]:
        """Returns the metric's change from the intact model's, and the KL divergence from it."""
        kl = self._kl_scorer.sums(output, self.intact_logits)[0, 0]
        return torch.stack([self.sums(output) - self._intact_sums, kl])

    def keeping(self, kept: EdgeShares) -> Variant:
        """Returns the variant in which every edge is patched, but for its share in `kept`."""
        return Variant(edges=CircuitPatch(self.graph, kept, self.donor))

    def with_one_patched(self, target: int, source: int) -> Output:
        """Returns the output with one edge patched, which changes nothing before its target."""
        shares = torch.zeros(self.graph.edges.shape)
        shares[target, source] = 1
        return self.run.output(Variant(edges=EdgePatch(self.graph, shares, self.differences)))

    def slopes_on_the_way(self, way: float) -> EdgeShares:
        """Returns the slope of the metric's sum as each edge is patched, at a mixed embedding.

        `way` goes from 0 at the counterfactual's embedding to 1 at the prompt's. The differences of
        the sources stay those between the two unpatched runs.
        """
        shares = torch.zeros(self.graph.edges.shape, requires_grad=True)
        shift = Shift((1 - way) * self.differences[0, :, :, None])
        variant = Variant(
            edits=[Edit(self.graph.blocks[0].input, source=shift)],
            edges=EdgePatch(self.graph, shares, self.differences),
        )

        def total(output: Output) -> Tensor:
            return self.sums(output).sum()

        return self.run.gradients(total, tensors=[shares], variant=variant).of_tensors[0].double()

    def _recorded(self, run: Run) -> SourceRecorder:
        recorder = SourceRecorder(self.graph)
        run.output(Variant(edges=recorder))
        return recorder


class Benches:
    """Goes through some rows of a task, in batches whose sources fit in memory."""

    def __init__(
        self, engine: Engine, graph: Graph, ids: Sequence[int], metric: Metric | None = None
    ) -> None:
        self.engine = engine
        self.graph = graph
        self.ids = ids
        self.metric = metric or engine.metrics[0]
        vectors_per_position = 4 * len(graph.sources) + 2 * len(graph.targets)
        n_positions = int(_BYTES_AT_ONCE / (4 * vectors_per_position * graph.blocks[0].width))
        self._budget = min(max(n_positions, 1), engine.budget)
        self._passes = engine.passes_over(ids, self._budget)

    def first(self, work: Callable[[Bench], T]) -> T:
        """Returns the result of `work` on the first batch alone."""
        return next(self.on(self._passes.plan[0], work))

    def on(
        self,
        ids: Sequence[int],
        work: Callable[[Bench], T],
        bench_of: Callable[[Batch], Bench] | None = None,
    ) -> Iterator[T]:
        """Yields the result of `work` on some of the rows, in as few batches as hold them."""

        def on_batch(batch: Batch) -> T:
            # What is made in inference mode cannot take part in a backward pass.
            with torch.inference_mode(False), self.engine.model.evaluating():
                return work((bench_of or self.bench_of)(batch))

        for batch_ids in self.engine.plan(ids, self._budget):
            yield from self._passes.parts(on_batch, batch_ids)

    def bench_of(self, batch: Batch) -> Bench:
        return Bench(self.engine.runner.on(batch, [self.metric]), self.graph)

    def folded(
        self,
        label: str,
        fold: Callable[[T, Step], T],
        steps: Sequence[Step],
        state: T,
        classes: Sequence[type] = (),
    ) -> T:
        """Folds steps of work on these rows into a state, which the journal keeps."""
        key = digest(self.engine.key(self.ids), self.metric.info.name, self._budget)
        return folded(
            fold, steps, state, label=label, journal=self.engine.journal, key=key, classes=classes
        )

    def map(self, label: str, work: Callable[[Bench], Tensor]) -> list[Tensor]:
        """Returns the result of `work` on each batch."""

        def with_batch(results: list[Tensor], ids: Sequence[int]) -> list[Tensor]:
            return [*results, *self.on(ids, work)]

        return self.folded(label, with_batch, self._passes.plan, [])

    def mean(self, label: str, work: Callable[[Bench], Tensor]) -> Tensor:
        """Returns what `work` sums over each batch, as a mean over all scored positions."""

        def sum_and_count(bench: Bench) -> tuple[Tensor, float]:
            return work(bench), float(bench.run.scorer.counts[0].sum())

        def with_batch(totals: tuple[Tensor, float], ids: Sequence[int]) -> tuple[Tensor, float]:
            for total, count in self.on(ids, sum_and_count):
                totals = totals[0] + total, totals[1] + count
            return totals

        total, count = self.folded(label, with_batch, self._passes.plan, (torch.zeros(()), 0.0))
        return total / count
