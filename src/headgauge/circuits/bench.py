"""One batch of a task, run on its prompts and its counterfactuals, and then with edges patched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch, Inputs
from headgauge.engine.engine import Engine
from headgauge.engine.running.gradients import differentiating
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Forward
from headgauge.engine.running.tape import Tape
from headgauge.engine.scoring.metrics import Metric, Scorer, is_distance
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.variants.edges import Graph, Patch, Values, Weights
from headgauge.errors import CheckFailed
from headgauge.models.attached.model import Point
from headgauge.progress import track
from headgauge.tolerances import pass_tolerance, relative_error

T = TypeVar("T")
Sums = Float[Tensor, " example"]
_BYTES_AT_ONCE = 1e9


class Bench:
    def __init__(self, engine: Engine, graph: Graph, scorer: Scorer, forward: Forward) -> None:
        self.model, self.graph, self.scorer, self._forward = engine.model, graph, scorer, forward
        self.batch = scorer.shown(self.model.device)
        self._is_distance = is_distance(scorer.metrics[0], engine.data)

    def run(self, patch: Patch | None, inputs: Inputs | None = None) -> Output:
        with patch.applied() if patch else nullcontext():
            return self._forward(inputs or self.batch.inputs)

    def patch(self, weights: Weights | None = None, **values: Values) -> Patch:
        return Patch(self.graph, len(self.batch), weights, **values)

    @cached_property
    def intact(self) -> Output:
        return self._forward(self.batch.inputs)

    @cached_property
    def own(self) -> Patch:
        """The sources on the prompts. That they add up to the stream is proved on every batch."""
        self.run(patch := self.patch())
        assert patch.values is not None
        error = relative_error(patch.values.sum(0) + patch.constant, patch.final)
        if not error <= pass_tolerance(self.model.dtype):
            raise CheckFailed(f"The residual stream is {error:.1g} away from the sum of its parts.")
        return patch

    @cached_property
    def donor(self) -> Values:
        """The sources on the counterfactuals."""
        self.run(patch := self.patch(), self.batch.counterfactual)
        assert patch.values is not None
        return patch.values

    @cached_property
    def differences(self) -> Values:
        assert self.own.values is not None
        return self.donor - self.own.values

    @cached_property
    def other(self) -> Output:
        """On the counterfactuals."""
        assert self.batch.counterfactual
        return self._forward(self.batch.counterfactual)

    def sums(self, output: Output) -> Sums:
        return self.scorer.sums(output, self.intact if self._is_distance else output)[0, 0]

    def with_patched(self, weights: Weights) -> Sums:
        return self.sums(self.run(self.patch(weights, donor=self.donor)))

    def each_patched(self, edges: Sequence[tuple[int, int]]) -> Iterator[Sums]:
        """One edge changes nothing before its target, so the pass resumes there."""
        tape, blocks = Tape(self.model, lambda: self._forward(self.batch.inputs)), self.graph.blocks
        layers = {site.block: layer for layer, site in enumerate(self.model.sites)}
        for target, source in edges:
            weights = torch.zeros(self.graph.edges.shape)
            weights[target, source] = 1
            patch = self.patch(weights, fixed=self.differences)
            earlier = [block.module for block in blocks[: self.graph.targets[target].block + 1]]
            if reached := [layers[module] for module in earlier if module in layers]:
                tape.wind_to(Point(reached[-1], "q"))
            with tape.playing():
                output = self.run(patch)
            yield self.sums(output)

    def slope(self, weights: Weights, *, way: float | None = None) -> Weights:
        """Of the metric's sum, as each edge is patched further.

        With `way`, the embedding lies that far from the counterfactual's towards the prompt's, and
        the sources' differences are those of the two unpatched runs.
        """
        values = {"donor": self.donor} if way is None else {"fixed": self.differences}
        entrance = self.graph.blocks[0].tap(at_input=True)
        shift = 0 if way is None else (1 - way) * self.differences[0, :, :, None]
        _ = self._is_distance and self.intact  # It must not be made under the hooks below.
        with differentiating(self.model), entrance.showing(lambda x: x + shift, len(self.batch)):
            weights = weights.clone().requires_grad_()
            total = self.sums(self.run(self.patch(weights, **values))).sum()
            return torch.autograd.grad(total, weights)[0].double()


class Benches:
    """Some rows of a task, in batches whose sources fit in memory."""

    def __init__(
        self, engine: Engine, graph: Graph, ids: Sequence[int], metric: Metric | None = None
    ) -> None:
        self.engine, self.graph, self.ids = engine, graph, ids
        self.metric = metric or engine.metrics[0]
        vectors = 4 * len(graph.sources) + 2 * len(graph.targets)
        budget = int(_BYTES_AT_ONCE / (4 * vectors * graph.blocks[0].width))
        self.passes = Passes(engine.data, engine.plan(ids, min(max(budget, 1), engine.budget)))

    def first(self, work: Callable[[Bench], T]) -> T:
        """On the first batch alone."""
        return next(self.passes.map(lambda batch: self._on(batch, work)))

    def map(self, label: str, work: Callable[[Bench], T]) -> list[T]:
        def on(batch: Batch) -> T:
            result = self._on(batch, work)
            advance(len(batch))
            return result

        with track(label, len(self.ids)) as advance:
            return [*self.passes.map(on)]

    def mean(self, label: str, work: Callable[[Bench], Tensor]) -> Tensor:
        """Of what `work` sums over each batch, for each scored position."""
        parts = self.map(label, lambda bench: (work(bench), float(bench.scorer.counts[0].sum())))
        sums, counts = zip(*parts, strict=True)
        return torch.stack(sums).sum(0) / sum(counts)

    def _on(self, batch: Batch, work: Callable[[Bench], T]) -> T:
        model = self.engine.model
        with torch.inference_mode(False), model.evaluating():
            batch = self.engine.data.batch(batch.ids)  # Anew, outside a caller's inference mode.
            scorer = Scorer(batch, [self.metric], model.device)
            with self.engine.checked.runner.unresumed(scorer) as forward:
                return work(Bench(self.engine, self.graph, scorer, forward))
