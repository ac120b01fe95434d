"""Measures how far the damages of a 16-bit run are from those of float32."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.heads import Head
from headgauge.models.attached.precision import widened

_N_HEADS = 6


def noise_floor(engine: Engine, heads: Sequence[Head]) -> float | None:
    """Returns the largest gap from float32's damage, over a few heads on one batch.

    The float32 passes use the same rounded weights, so this is the noise of the arithmetic. It is
    None for a wider model, and for one that a script's own function ablates.
    """
    model = engine.model
    if model.dtype.itemsize > 2 or model.switch:
        return None
    evenly_spaced = np.unique(np.linspace(0, len(heads) - 1, _N_HEADS).astype(int))
    sampled_heads = [heads[i] for i in evenly_spaced]
    first_batch = Passes(engine.data, engine.plan(budget=engine.budget // 2)[:1])

    def mean_changes(runner: Runner) -> Tensor:
        def sums_and_count(batch: Batch) -> tuple[Tensor, float]:
            run = runner.on(batch)
            intact = run.sums()
            ablate = engine.replacement.on(run)
            changes = [(run.sums(ablate((head,))) - intact)[0, 0].sum() for head in sampled_heads]
            return torch.stack(changes).cpu(), float(run.scorer.counts[0].sum())

        # The batch comes in several parts if it does not fit in memory.
        sums, counts = zip(*first_batch.map(sums_and_count), strict=True)
        return torch.stack(sums).sum(0) / max(sum(counts), 1)

    with model.evaluating():
        in_16_bits = mean_changes(engine.runner)
        with widened(model, torch.float32):
            in_32_bits = mean_changes(Runner(model, engine.metrics))
    return float((in_16_bits - in_32_bits).abs().nan_to_num(0).max())
