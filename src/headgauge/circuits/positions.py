"""Measures the damage of patching each head at each position, as exactly as each patch needs.

Most patches change next to nothing, and their gradient says how little. So on a large task only a
sample of the smallest is run, to see how far off the gradient is there. Each of the others is run
on as many rows as `run_until_settled` finds necessary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headgauge.ablation.estimate import as_damage
from headgauge.ablation.estimator import Estimator, PerItem, Table, margin_over_examples, means
from headgauge.ablation.slopes import scored_counts, why_no_gradient
from headgauge.circuits.position_patches import Patches, Place
from headgauge.data.showing import spelled
from headgauge.engine.engine import Engine
from headgauge.heads import Head, head_name
from headgauge.intervals import student_margin
from headgauge.results.circuits import Circuit

_Items = Int[np.ndarray, " item"]  # Places, by their numbers.
_MUCH_WORK = 1e11  # In weights times positions times heads. Below it, every patch is exact.
_FIRST_ROWS = 4
# These two are shares of the gap between the prompts and their counterfactuals.
_CLOSE_ENOUGH = 0.01
_SMALL = 0.005
# The largest error of so many exceeds 95% of all errors, with 95% confidence.
_N_SMALL_SAMPLED = 59


class _Measured(NamedTuple):
    """Holds what is known of the patches at some places."""

    changes: Table  # Exact where they were run, and elsewhere corrected estimates.
    margins: PerItem  # Of their means.
    is_exact: Bool[np.ndarray, "item example"]


def with_positions(circuit: Circuit, engine: Engine, ids: Sequence[int]) -> Circuit:
    """Returns `circuit` with the patches of each head at each position of the rows `ids`."""
    counts = scored_counts(engine, engine.masks[0], ids)
    with engine.model.evaluating():
        use_gradient = _is_large(engine, ids) and not why_no_gradient(
            engine, engine.heads, engine.masks[0], ids[0]
        )
        patches = Patches(engine, ids, use_gradient=use_gradient)
        gap = abs(circuit.baseline - circuit.counterfactual) if use_gradient else 0
        changes, margins, is_exact = _Effort(patches, counts, gap).measure_all()
    mean_changes = changes.sum(1) / counts.sum()
    damages = as_damage(engine.metrics[0].info, mean_changes)
    n_exact = (is_exact | ~patches.differs).sum(1)
    changes = np.where(patches.differs, changes, 0)
    lengths = set().union(*patches.lengths.values())
    return replace(
        circuit,
        by_position=_by_layer(engine, patches, damages, otherwise=0),
        by_position_low=_by_layer(engine, patches, damages - margins, otherwise=0),
        by_position_high=_by_layer(engine, patches, damages + margins, otherwise=0),
        by_position_n_exact=_by_layer(engine, patches, n_exact, otherwise=len(ids)),
        patched_tokens=_tokens_of_largest(engine, patches.places, mean_changes, changes, ids),
        rows_align=len(lengths) == 1 and not engine.data.spec.task.has_decoder,
    )


@dataclass(frozen=True, eq=False)
class _Effort:
    """Decides which patches are run on which rows. With a `gap` of zero, all are run on all."""

    patches: Patches
    counts: Float[np.ndarray, " example"]
    gap: float

    def measure_all(self) -> _Measured:
        estimates = self.patches.first_order
        is_small = abs(estimates).sum(1) / self.counts.sum() < _SMALL * self.gap
        error = self._error_of(np.flatnonzero(is_small))
        is_run = ~is_small | (not error < _CLOSE_ENOUGH * self.gap)
        margins = margin_over_examples(estimates, self.counts) + error
        whole = _Measured(estimates.copy(), margins, np.zeros(estimates.shape, bool))
        if is_run.any():
            for table, part in zip(whole, self._settled(np.flatnonzero(is_run)), strict=True):
                table[is_run] = part
        return whole

    def _error_of(self, small: _Items) -> float:
        """Returns the most by which exact rows move the mean of any in a sample of places."""
        if len(small) <= _N_SMALL_SAMPLED:  # Sampling would save nothing.
            return np.inf
        sample = np.sort(np.random.default_rng(0).choice(small, _N_SMALL_SAMPLED, replace=False))
        estimator = self._estimator(sample)
        estimator.measure_up_to(_FIRST_ROWS)
        return float(abs(estimator.correction().total).max() / self.counts.sum())

    def _settled(self, items: _Items) -> _Measured:
        estimator = self._estimator(items)
        if self.gap:
            differs = self.patches.differs[items][:, estimator.order]
            run_until_settled(estimator, differs, _CLOSE_ENOUGH * self.gap)
        else:
            estimator.measure_up_to(estimator.n_examples)
        as_given = np.argsort(estimator.order)
        changes, is_exact = estimator.changes()[:, as_given], estimator.is_measured[:, as_given]
        return _Measured(changes, means(estimator).margin, is_exact)

    def _estimator(self, items: _Items) -> Estimator:
        def measure(some: list[int], columns: list[int]) -> Table:
            return self.patches.measure(items[some].tolist(), columns)

        random = np.random.default_rng(0)
        return Estimator(self.patches.first_order[items], self.counts, measure, random)


def run_until_settled(
    estimator: Estimator, differs: Bool[np.ndarray, "item example"], tolerance: float
) -> None:
    """Doubles the exact rows of each patch until its mean is known to within `tolerance`.

    `differs` tells on which rows, in the estimator's order, a patch replaces anything. The other
    rows say nothing of how good its estimates are.
    """
    n_rows = _FIRST_ROWS
    unsettled = np.ones(estimator.n_items, bool)
    while unsettled.any():
        estimator.measure_up_to(np.where(unsettled, n_rows, 0))
        correction = estimator.correction()
        margin = student_margin(np.sqrt(correction.variance), correction.degrees_of_freedom)
        is_close = margin < tolerance * estimator.counts.sum()
        was_tried = (differs & estimator.is_measured).sum(1) >= _FIRST_ROWS
        unsettled = ~(is_close & was_tried) & (estimator.n_exact < estimator.n_examples)
        n_rows *= 2


def _by_layer(
    engine: Engine, patches: Patches, values: np.ndarray, *, otherwise: float
) -> tuple[Float[np.ndarray, "head seq"], ...]:
    """Lays the places' values out by head and position. A head that the model has lost gets NaN."""
    sites = engine.model.sites
    tables = []
    for layer, site in enumerate(sites):
        table = np.full((site.layer.n_heads, max(patches.lengths[layer], default=0)), np.nan)
        table[list(site.heads)] = otherwise
        tables.append(table)
    for (layer, unit, position), value in zip(patches.places, values, strict=True):
        tables[layer][sites[layer].heads[unit], position] = value
    return tuple(tables)


def _tokens_of_largest(
    engine: Engine,
    places: Sequence[Place],
    mean_changes: Float[np.ndarray, " item"],
    changes: Table,
    ids: Sequence[int],
) -> dict[str, str]:
    """Returns for each head the token at its largest patch, in the row that adds most to that.

    Rows differ in their tokens and their lengths, so no one row can name the patches of all.
    """
    model = engine.model
    largest: dict[Head, int] = {}
    for item in np.argsort(-abs(mean_changes), kind="stable").tolist():
        layer, unit, _ = places[item]
        largest.setdefault(Head(layer, model.sites[layer].heads[unit]), item)
    tokens = {}
    for head, item in largest.items():
        if abs(mean_changes[item]) > 0:
            example = ids[int((changes[item] * np.sign(mean_changes[item])).argmax())]
            token_ids = _tokens_at(engine, head.layer, example)[places[item].position :][:1]
            for token in spelled(model.spec.tokenizer, token_ids):
                tokens[head_name(model.layers, head)] = token
    return tokens


def _tokens_at(engine: Engine, layer: int, example: int) -> Tensor:
    """Returns the ids of the tokens that are a layer's positions in one row."""
    inputs = engine.data.batch([example]).inputs
    stack = engine.model.sites[layer].architecture.stack
    if stack in ("dec", "cross") and "decoder_input_ids" in inputs:
        return inputs["decoder_input_ids"][0]
    return torch.empty(0) if stack == "vision" else inputs["input_ids"][0]


def _is_large(engine: Engine, ids: Sequence[int]) -> bool:
    n_weights = sum(weight.numel() for weight in engine.model.module.parameters())
    n_positions = sum(engine.data.lengths[i] for i in ids)
    return n_weights * n_positions * len(engine.heads) > _MUCH_WORK
