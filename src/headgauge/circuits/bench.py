"""Runs the rows of a task on their prompts, on their counterfactuals, and with edges patched."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.running.run import Run
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.variants.edges import EdgePatch, EdgeShares, SourceValues
from headgauge.engine.variants.edits import Edit, Shift
from headgauge.engine.variants.graph import Graph
from headgauge.engine.variants.variant import Variant
from headgauge.errors import CheckFailed
from headgauge.progress import progress_bar
from headgauge.tolerances import pass_tolerance, relative_error

T = TypeVar("T")
Sums = Float[Tensor, " example"]
_BYTES_AT_ONCE = 1e9


class Bench:
    """Holds the run of one batch of a task, and the values of the graph's sources in it."""

    def __init__(self, run: Run, graph: Graph) -> None:
        self.run = run
        self.graph = graph
        self.counterfactuals = run.on_counterfactuals()

    @cached_property
    def on_prompts(self) -> EdgePatch:
        """Returns the sources on the prompts, after proving that they add up to the stream."""
        recorded = self._recorded(self.run)
        assert recorded.values is not None
        error = relative_error(recorded.values.sum(0) + recorded.biases, recorded.final)
        if not error <= pass_tolerance(self.run.model.dtype):
            raise CheckFailed(f"The residual stream is {error:.1g} away from the sum of its parts.")
        return recorded

    @cached_property
    def donor(self) -> SourceValues:
        """Returns the sources on the counterfactuals."""
        values = self._recorded(self.counterfactuals).values
        assert values is not None
        return values

    @cached_property
    def differences(self) -> SourceValues:
        assert self.on_prompts.values is not None
        return self.donor - self.on_prompts.values

    def sums(self, output: Output) -> Sums:
        return self.run.score(output)[0, 0]

    def with_patched(self, shares: EdgeShares) -> Output:
        """Returns the output when each edge carries that share of its counterfactual value."""
        return self.run.output(Variant(edges=EdgePatch(self.graph, shares, donor=self.donor)))

    def with_one_patched(self, target: int, source: int) -> Output:
        """Returns the output with one edge patched, which changes nothing before its target."""
        shares = torch.zeros(self.graph.edges.shape)
        shares[target, source] = 1
        patch = EdgePatch(self.graph, shares, differences=self.differences)
        return self.run.output(Variant(edges=patch))

    def slopes_at(self, shares: EdgeShares) -> EdgeShares:
        """Returns the slope of the metric's sum as each edge is patched further than `shares`."""
        shares = shares.clone().requires_grad_()
        return self._slopes(shares, Variant(edges=EdgePatch(self.graph, shares, donor=self.donor)))

    def slopes_on_the_way(self, way: float) -> EdgeShares:
        """Returns the slopes of the unpatched model at an embedding between the two inputs'.

        `way` goes from 0 at the counterfactual's embedding to 1 at the prompt's. The differences of
        the sources stay those between the two unpatched runs.
        """
        shares = torch.zeros(self.graph.edges.shape, requires_grad=True)
        shift = Shift((1 - way) * self.differences[0, :, :, None])
        variant = Variant(
            edits=[Edit(self.graph.blocks[0].input, source=shift)],
            edges=EdgePatch(self.graph, shares, differences=self.differences),
        )
        return self._slopes(shares, variant)

    def _slopes(self, shares: EdgeShares, variant: Variant) -> EdgeShares:
        def total(output: Output) -> Tensor:
            return self.sums(output).sum()

        return self.run.gradients(total, tensors=[shares], variant=variant).of_tensors[0].double()

    def _recorded(self, run: Run) -> EdgePatch:
        recorder = EdgePatch(self.graph)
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
        self.passes = engine.passes_over(ids, min(max(n_positions, 1), engine.budget))

    def first(self, work: Callable[[Bench], T]) -> T:
        """Returns the result of `work` on the first batch alone."""
        return next(self.passes.map(lambda batch: self._on(batch, work)))

    def map(self, label: str, work: Callable[[Bench], T]) -> list[T]:
        def on_batch(batch: Batch) -> T:
            result = self._on(batch, work)
            advance(len(batch))
            return result

        with progress_bar(label, len(self.ids)) as advance:
            return list(self.passes.map(on_batch))

    def mean(self, label: str, work: Callable[[Bench], Tensor]) -> Tensor:
        """Returns what `work` sums over each batch, as a mean over all scored positions."""

        def sum_and_count(bench: Bench) -> tuple[Tensor, float]:
            return work(bench), float(bench.run.scorer.counts[0].sum())

        sums, counts = zip(*self.map(label, sum_and_count), strict=True)
        return torch.stack(sums).sum(0) / sum(counts)

    def _on(self, batch: Batch, work: Callable[[Bench], T]) -> T:
        # What is made in inference mode cannot take part in a backward pass.
        with torch.inference_mode(False), self.engine.model.evaluating():
            return work(Bench(self.engine.runner.on(batch, [self.metric]), self.graph))
