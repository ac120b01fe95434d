"""Estimates from gradients what each head's vector does: its effect, and its side effect."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.engine import Engine
from headgauge.engine.running.run import Run
from headgauge.engine.scheduling.folding import folded
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.engine.variants.edits import head_units
from headgauge.engine.variants.variant import INTACT, Variant
from headgauge.progress import say
from headgauge.steering.trials import Trials, Vectors, scaled, shifting

PerHead = Float[np.ndarray, " head"]  # In the order of the vectors.
_N_DRAWS = 32  # Of a text's next tokens. A text of several examples gives one draw for each.


class Estimates(NamedTuple):
    """Holds what each head's vector does at a strength of 1."""

    effects: PerHead
    kls: PerHead


def estimate(trials: Trials, vectors: Vectors, rows: Sequence[int], seed: int) -> Estimates:
    say("Estimating each head's effect and side effect.")
    effects = trials.on_pairs.journal.stored("effects", lambda: _effects(trials, vectors, rows))
    return Estimates(effects.numpy(), _kls(trials.on_text, vectors, seed).numpy())


def _effects(trials: Trials, vectors: Vectors, rows: Sequence[int]) -> Float[Tensor, " head"]:
    """Takes the slopes half-way along all vectors, as a head may help alone and harm in a set."""

    def loss(run: Run, output: Output) -> Tensor:
        return run.score(output)[0].sum()

    half_way = shifting(trials.model, scaled(vectors, list(vectors), 0.5))
    slopes = _slopes(trials.on_pairs, trials.pairs.starts(rows), vectors, loss, half_way)
    return slopes.sum(0) / trials.gaps(rows).sum()


def _kls(engine: Engine, vectors: Vectors, seed: int) -> Float[Tensor, " head"]:
    """Returns half the Fisher information along each vector, which is its KL to second order.

    That is the mean square of the slope of the log-probability of tokens drawn from the model.
    """
    ids = range(engine.data.size)

    def with_draw(total: Tensor, number: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed * _N_DRAWS + number)

        def log_probability(_run: Run, output: Output) -> Tensor:
            log_p = output.dense(ALL_ROWS).log_softmax(1)
            drawn = torch.multinomial(log_p.detach().exp().cpu(), 1, generator=generator)
            return log_p.gather(1, drawn.to(log_p.device)).sum()

        return total + _slopes(engine, ids, vectors, log_probability, INTACT).square().sum(0)

    draws = range(math.ceil(_N_DRAWS / len(ids)))
    zeros = torch.zeros(len(vectors), dtype=torch.float64)
    total = folded(
        with_draw, draws, zeros, label="Estimating side effects", journal=engine.journal, key=""
    )
    return total / (2 * len(draws) * sum(engine.data.n_scored.values()))


def _slopes(
    engine: Engine,
    ids: Sequence[int],
    vectors: Vectors,
    objective: Callable[[Run, Output], Tensor],
    variant: Variant,
) -> Float[Tensor, "example head"]:
    """Returns each example's part in the slope of a sum over them, along each head's vector."""
    along = shifting(engine.model, vectors).edits
    points = list(head_units(engine.model, list(vectors)))

    def of_batch(batch: Batch) -> Tensor:
        run = engine.runner.on(batch)
        at = run.gradients(lambda output: objective(run, output), points=points, variant=variant).at
        slopes = []
        for edit in along:
            by_use = [use.effect_of(edit(use.activation)) for use in at[edit.point]]
            slopes.append(torch.stack(by_use).sum((0, 2)).cpu())
        return torch.cat(slopes, dim=1).double().nan_to_num(0, 0, 0)

    with engine.model.evaluating():
        return torch.cat(list(engine.passes_over(ids, engine.budget // 2).map(of_batch)))
