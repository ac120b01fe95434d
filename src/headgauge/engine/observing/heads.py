"""Gathers the heads' output over data without holding it, and finds where heads are reached."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headgauge.batch import Batch, Inputs
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.run import Run, Watcher
from headgauge.engine.running.runner import Runner
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.attached.site import Site
from headgauge.models.hooking.tap import Activations
from headgauge.models.hooking.tracing import Call, record_calls


def head_points(model: Attached) -> list[Point]:
    """Returns the point at the heads' output of every layer that has heads."""
    return [Point(layer) for layer, site in enumerate(model.sites) if site.heads]


def real_positions(site: Site, inputs: Inputs, z: Activations) -> Bool[Tensor, "batch seq"]:
    """Returns which positions of `z`, the activations at `site`, are not padding."""
    stack = site.architecture.stack
    decoding = stack in ("dec", "cross") and "decoder_input_ids" in inputs
    real = inputs.get("decoder_attention_mask" if decoding else "attention_mask")
    if real is None or stack == "vision" or real.shape != z.shape[:2]:
        return torch.ones(z.shape[:2], dtype=torch.bool, device=z.device)
    return real.to(z.device).bool()


def attention_calls(
    run: Run, layers: Sequence[int] | None = None, see: Watcher = lambda _point, _z: None
) -> dict[int, Call]:
    """Returns what each chosen layer's attention receives, on its first use.

    `see` is shown the heads' output in the same pass, which runs no further than the last layer.
    """
    sites = run.model.sites
    layers = layers or [point.layer for point in head_points(run.model)]
    points = [Point(layer, use=0) for layer in layers]
    calls = record_calls([sites[i].attention for i in layers], lambda: run.watch(points, see))
    return {i: calls[sites[i].attention] for i in layers if sites[i].attention in calls}


def reached_layers(model: Attached, inputs: Inputs) -> list[int]:
    """Returns the layers whose heads `inputs` pass through."""
    reached: set[int] = set()
    with model.evaluating():
        run = Runner(model).on_inputs(inputs)
        run.watch(head_points(model), lambda point, _z: reached.add(point.layer))
    return sorted(reached)


def head_means(runner: Runner, passes: Passes) -> dict[int, Float[Tensor, "head d_head"]]:
    """Returns the mean of `z` for each layer that the data reaches."""
    return _mean_over_positions(runner, passes, lambda z: z.sum(0))


def head_moments(runner: Runner, passes: Passes) -> dict[int, Float[Tensor, "head d_head d_head"]]:
    """Returns the mean of `zᵀz` for each layer that the data reaches."""
    return _mean_over_positions(runner, passes, lambda z: torch.einsum("nhd,nhe->hde", z, z))


def _mean_over_positions(
    runner: Runner, passes: Passes, total: Callable[[Float[Tensor, "n head d_head"]], Tensor]
) -> dict[int, Tensor]:
    model = runner.model

    def totals_of(batch: Batch) -> list[tuple[int, Tensor, int]]:
        totals = []

        def add(point: Point, z: Activations) -> None:
            real = z[real_positions(model.sites[point.layer], batch.inputs, z)]
            totals.append((point.layer, total(real.cpu().double()), len(real)))

        runner.on(batch).watch(head_points(model), add)
        return totals

    sums: dict[int, Tensor] = {}
    counts: Counter[int] = Counter()
    with model.evaluating():
        for totals in passes.map(totals_of):
            for layer, batch_sum, count in totals:
                sums[layer] = sums.get(layer, 0) + batch_sum
                counts[layer] += count
    return {layer: sums[layer] / counts[layer] for layer in sums}
