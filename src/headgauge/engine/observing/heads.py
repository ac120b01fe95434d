"""The heads' output on data, gathered without holding it."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headgauge.batch import Batch, Inputs
from headgauge.engine.running.passes import Passes
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.hooking.patching import StopForward
from headgauge.models.hooking.tap import Activations
from headgauge.models.hooking.tracing import Call, record_calls


def real_positions(site: Site, inputs: Inputs, z: Activations) -> Bool[Tensor, "batch seq"]:
    """Which of `z`'s (batch, seq) are not padding."""
    stack = site.architecture.stack
    decoding = stack in ("dec", "cross") and "decoder_input_ids" in inputs
    real = inputs.get("decoder_attention_mask" if decoding else "attention_mask")
    if real is None or stack == "vision" or real.shape != z.shape[:2]:
        return torch.ones(z.shape[:2], dtype=torch.bool, device=z.device)
    return real.to(z.device).bool()


def watch_heads(
    model: Attached,
    inputs: Inputs,
    see: Callable[[int, Activations], None],
    layers: Sequence[int] | None = None,
) -> None:
    """Run the model as far as needed, and call `see(layer, z)` at each chosen layer."""
    live = [i for i, site in enumerate(model.sites) if site.heads]
    waiting = set(live if layers is None else layers)
    n_rows = len(next(iter(inputs.values())))

    def tap(layer: int) -> Callable[[Tensor], None]:
        def look(z: Tensor) -> None:
            see(layer, z)
            waiting.discard(layer)
            if not waiting:
                raise StopForward

        return look

    with ExitStack() as stack, suppress(StopForward):
        for layer in waiting:
            stack.enter_context(model.sites[layer].tap().showing(tap(layer), n_rows))
        model.run(inputs)


def attention_calls(
    model: Attached, inputs: Inputs, layers: Sequence[int] | None = None
) -> dict[int, Call]:
    """What each chosen layer's attention receives. The model runs no further than the last."""
    chosen = {layer: model.sites[layer].attention for layer in layers or range(len(model.sites))}
    run = partial(watch_heads, model, inputs, lambda *_: None, layers)
    calls = record_calls(chosen.values(), run)
    return {layer: calls[attention] for layer, attention in chosen.items() if attention in calls}


def reached_layers(model: Attached, inputs: Inputs) -> list[int]:
    reached: set[int] = set()
    with model.evaluating():
        watch_heads(model, inputs, lambda layer, _: reached.add(layer))
    return sorted(reached)


def _average(
    model: Attached, passes: Passes, total: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    def totals(batch: Batch) -> list[tuple[int, Tensor, int]]:
        seen = []

        def add(layer: int, z: Activations) -> None:
            real = z[real_positions(model.sites[layer], batch.inputs, z)]
            seen.append((layer, total(real.cpu().double()), len(real)))

        watch_heads(model, batch.inputs, add)
        return seen

    sums: dict[int, Tensor] = {}
    counts: Counter[int] = Counter()
    with model.evaluating():
        for layer, part, count in itertools.chain.from_iterable(passes.map(totals)):
            sums[layer] = sums.get(layer, 0) + part
            counts[layer] += count
    return {layer: sums[layer] / counts[layer] for layer in sums}


def head_means(model: Attached, passes: Passes) -> dict[int, Float[Tensor, "head d_head"]]:
    """For each layer that the data reaches, the mean of `z`."""
    return _average(model, passes, lambda z: z.sum(0))


def head_moments(model: Attached, passes: Passes) -> dict[int, Float[Tensor, "head d_head d_head"]]:
    """For each layer that the data reaches, the mean of `zᵀz`."""
    return _average(model, passes, lambda z: torch.einsum("nhd,nhe->hde", z, z))
