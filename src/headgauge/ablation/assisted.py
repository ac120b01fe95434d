"""A sweep of every mask: exact, or with the gradient's help on as few exact passes as asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from headgauge.ablation.control import FEWEST, Corrected, corrected
from headgauge.ablation.estimate import Estimate
from headgauge.ablation.slopes import Slopes, slopes, why_no_gradient
from headgauge.ablation.sweep import check_reached, summarise, sweep
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.heads import Head
from headgauge.results.ablation import Ablation
from headgauge.results.layers import per_layer
from headgauge.spelling import option


@dataclass(frozen=True, kw_only=True)
class Effort:
    exact: int | None  # Examples on which a head is measured exactly, on average. None for all.
    seed: int
    note: Callable[[str], None]

    def all_exact(self, why: str) -> None:
        self.note(f"Every example is measured exactly, despite {option('exact')}, since {why}.")


def ablations(
    engine: Engine, heads: Sequence[Head], effort: Effort, label: str = "Ablation"
) -> dict[str, Ablation]:
    """By mask."""
    check_reached(engine, heads)
    if effort.exact is not None:
        if effort.exact < FEWEST:
            effort.note(f"An interval needs {FEWEST} exact examples, so each head gets as many.")
            effort = replace(effort, exact=FEWEST)
        ids = {mask: engine.data.scoring(mask) for mask in engine.masks}
        if _gradient_helps(engine, heads, ids, effort):
            return {mask: _assisted(engine, heads, mask, ids[mask], effort, label) for mask in ids}
    totals = sweep(engine, heads, label)
    return {mask: _exact(engine, heads, totals, mask, effort) for mask in engine.masks}


def _gradient_helps(
    engine: Engine, heads: Sequence[Head], ids: dict[str, list[int]], effort: Effort
) -> bool:
    """Each mask needs exact passes of its own, while one exact sweep scores all masks."""
    if sum(min(len(own), effort.exact or 0) for own in ids.values()) >= engine.data.size:
        return False
    mask = max(ids, key=lambda mask: len(ids[mask]))
    if len(ids[mask]) <= (effort.exact or 0):
        return False
    if why := why_no_gradient(engine, heads, mask, ids[mask][0]):
        effort.all_exact(why)
    return not why


def _exact(
    engine: Engine, heads: Sequence[Head], totals: Totals, mask: str, effort: Effort
) -> Ablation:
    ablation = summarise(engine, heads, totals[:, :, engine.masks.index(mask)])
    return replace(ablation, n_exact=ablation.n) if effort.exact else ablation


def _assisted(
    engine: Engine, heads: Sequence[Head], mask: str, ids: list[int], effort: Effort, label: str
) -> Ablation:
    groups, place = [(head,) for head in heads], engine.masks.index(mask)
    assert effort.exact
    first = slopes(engine, heads, mask, ids) if len(ids) > effort.exact else None
    if first is None or not first.changes.any():
        if first:
            effort.all_exact(f"the gradient of {engine.metrics[0].info.name} is zero")
        return _exact(engine, heads, engine.measure(groups, label, ids), mask, effort)

    def measure(slots: Sequence[int], places: Sequence[int]) -> np.ndarray:
        chosen = [groups[slot] for slot in slots]
        return engine.changes(chosen, label, [ids[at] for at in places])[:, :, 0, place]

    random = np.random.default_rng([effort.seed, len(ids)])
    found = corrected(first.changes, first.counts, measure, effort.exact, random)
    return summarise_corrected(engine, heads, first, found)


def summarise_corrected(
    engine: Engine, heads: Sequence[Head], first: Slopes, found: Corrected
) -> Ablation:
    delta = 0.0 + (-found.change if engine.metrics[0].info.higher_is_better else found.change)
    intact, counts = torch.from_numpy(first.intact), torch.from_numpy(first.counts)
    unchanged = reduce_examples(intact, intact, counts).expand(len(heads), -1, -1).numpy()
    damage = Estimate(delta, delta - found.margin, delta + found.margin, found.standard_error)
    return replace(
        summarise(engine, heads, Totals(unchanged), damage),
        n_exact=per_layer(engine.model.layers, dict(zip(heads, found.n_exact, strict=True))),
        accuracy_delta=None,  # It has no gradient, and a few examples would say nothing of it.
    )
