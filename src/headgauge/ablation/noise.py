"""How far a 16-bit run is from float32."""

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
    """The largest gap, over a few heads on one batch, between this run's damage and float32's.

    The float32 passes use the same rounded weights, so this is the noise of the arithmetic.
    """
    model = engine.model
    if model.dtype.itemsize > 2 or model.switch:
        return None
    sample = [heads[i] for i in np.unique(np.linspace(0, len(heads) - 1, _N_HEADS).astype(int))]
    passes = Passes(engine.data, engine.plan(budget=engine.budget // 2)[:1])

    def damages(runner: Runner) -> Tensor:
        def changes(batch: Batch) -> tuple[Tensor, float]:
            run = runner.on(batch)
            intact, ablating = run.sums(), engine.replacement.on(run)
            each = [(run.sums(ablating((head,))) - intact)[0, 0].sum() for head in sample]
            return torch.stack(each).cpu(), float(run.scorer.counts[0].sum())

        sums, counts = zip(*passes.map(changes), strict=True)
        return torch.stack(sums).sum(0) / max(sum(counts), 1)

    with model.evaluating():
        narrow = damages(engine.runner)
        with widened(model, torch.float32):
            wide = damages(Runner(model, engine.metrics))
    return float((narrow - wide).abs().nan_to_num(0).max())
