"""Sweeps every mask, either exactly or with the gradient's help on as few exact passes as asked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headgauge.ablation.budget import least_budget, spend_budget
from headgauge.ablation.estimate import estimate_from_means
from headgauge.ablation.estimator import Means, Table
from headgauge.ablation.scouting import few_examples_may_matter
from headgauge.ablation.slopes import Slopes, slopes, why_no_gradient
from headgauge.ablation.sweep import by_layer, check_reached, summarise
from headgauge.batch import MAIN
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.totals import Totals
from headgauge.heads import Head
from headgauge.results.ablation import Ablation, with_beyond_mean
from headgauge.spelling import option

_Ids = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Effort:
    """Says how many exact passes a sweep may make, and where it reports a change of plan."""

    exact: float | None  # Examples on which a head is measured exactly, on average. None for all.
    exact_for_work: float | None = None  # For the sweep with the means, if that gets fewer.
    seed: int
    note: Callable[[str], None]

    def note_all_exact(self, why: str) -> None:
        self.note(f"Every example is measured exactly, despite {option('exact')}, since {why}.")


def ablations(
    engine: Engine,
    heads: Sequence[Head],
    effort: Effort,
    label: str = "Ablation",
    *,
    with_work: bool = False,
) -> dict[str, Ablation]:
    """Ablates each head alone, and returns the result for each mask.

    `with_work` adds `beyond_mean` to that of the main mask, if the engine zeroes heads.
    """
    check_reached(engine, heads)
    if effort.exact is not None and effort.exact < least_budget(len(heads)):
        fewest = math.ceil(least_budget(len(heads)))
        effort.note(f"An interval needs {fewest} exact examples, so heads get as many.")
        effort = replace(effort, exact=fewest)
    work_engine = engine.keeping_constants() if with_work and MAIN in engine.masks else engine
    sweeps = _Sweeps(engine, None if work_engine is engine else work_engine, heads, effort, label)

    masks_by_ids: dict[_Ids, list[str]] = {}  # Masks of the same examples share exact passes.
    for mask in engine.masks if effort.exact else ():
        masks_by_ids.setdefault(tuple(engine.data.ids_scored_by(mask)), []).append(mask)
    if not sweeps.gradient_helps(masks_by_ids):
        return sweeps.exact(engine.masks)
    by_mask: dict[str, Ablation] = {}
    for ids, masks in masks_by_ids.items():
        by_mask |= sweeps.assisted(masks, ids)
    return {mask: by_mask[mask] for mask in engine.masks}


@dataclass(frozen=True)
class _Sweeps:
    """Sweeps the masks of an engine, and the main mask also with the `work_engine`."""

    engine: Engine
    work_engine: Engine | None
    heads: Sequence[Head]
    effort: Effort
    label: str

    def gradient_helps(self, masks_by_ids: dict[_Ids, list[str]]) -> bool:
        """Tells whether there is a gradient, and whether using it saves any passes."""
        n_exact = self.effort.exact
        if n_exact is None:
            return False
        # Each set of examples needs exact passes of its own, while one exact sweep scores all.
        if sum(min(len(ids), n_exact) for ids in masks_by_ids) >= self.engine.data.size:
            return False
        ids = max(masks_by_ids, key=len)
        if len(ids) <= n_exact:
            return False
        obstacle = why_no_gradient(self.engine, self.heads, masks_by_ids[ids][0], ids[0])
        if obstacle:
            self.effort.note_all_exact(obstacle)
        return not obstacle

    def exact(self, masks: Sequence[str], ids: _Ids | None = None) -> dict[str, Ablation]:
        """Ablates every head on the examples `ids`, or on all."""

        def swept(engine: Engine) -> dict[str, Ablation]:
            totals = engine.measure([(head,) for head in self.heads], self.label, ids)
            by_mask = {}
            for mask in masks:
                ablation = summarise(engine, self.heads, totals[:, :, engine.masks.index(mask)])
                by_mask[mask] = replace(ablation, n_exact=ablation.n if self.effort.exact else None)
            return by_mask

        by_mask = swept(self.engine)
        if self.work_engine and MAIN in masks:
            by_mask[MAIN] = with_beyond_mean(by_mask[MAIN], swept(self.work_engine)[MAIN])
        return by_mask

    def assisted(self, masks: Sequence[str], ids: _Ids) -> dict[str, Ablation]:
        """Sweeps masks that score the examples `ids`. It is exact if that saves nothing."""
        engine, effort = self.engine, self.effort
        assert effort.exact
        if len(ids) <= effort.exact * (3 if few_examples_may_matter(engine.data) else 1):
            return self.exact(masks, ids)
        gradients = {
            mask: slopes(engine, self.heads, mask, ids, self.work_engine if mask == MAIN else None)
            for mask in masks
        }
        if not all(gradient.changes.any() for gradient in gradients.values()):
            effort.note_all_exact(f"the gradient of {engine.metrics[0].info.name} is zero")
            return self.exact(masks, ids)

        guide = np.sum([gradient.changes for gradient in gradients.values()], axis=0)
        zeroed = _ExactChanges(engine, self.heads, ids, self.label)
        by_mask = {
            mask: self._corrected(zeroed, mask, gradient, effort.exact, guide)
            for mask, gradient in gradients.items()
        }
        if self.work_engine and MAIN in masks:
            by_mean = _ExactChanges(self.work_engine, self.heads, ids, "Work")
            gradient = gradients[MAIN].of_work()
            n_exact = max(effort.exact_for_work or effort.exact, least_budget(len(self.heads)))
            work = self._corrected(by_mean, MAIN, gradient, n_exact, gradient.changes)
            by_mask[MAIN] = with_beyond_mean(by_mask[MAIN], work)
        return by_mask

    def _corrected(
        self, exact: "_ExactChanges", mask: str, gradient: Slopes, n_exact: float, guide: Table
    ) -> Ablation:
        engine, heads = exact.engine, self.heads
        corrected = spend_budget(
            gradient.changes,
            gradient.counts,
            lambda items, columns: exact.of(items, columns)[..., engine.masks.index(mask)],
            n_exact,
            np.random.default_rng([self.effort.seed, len(gradient.counts)]),
            costs=np.array([engine.cost_of((head,)) for head in heads]),
            guide=guide,
            scouting=few_examples_may_matter(engine.data),
        )
        return replace(
            summarise_means(engine, heads, corrected, gradient.intact_totals),
            n_exact=by_layer(engine, heads, corrected.n_exact),
        )


class _ExactChanges:
    """Makes each exact pass at most once, and keeps what it changed on every mask."""

    def __init__(self, engine: Engine, heads: Sequence[Head], ids: _Ids, label: str) -> None:
        self.engine = engine
        self._heads = heads
        self._ids = ids
        self._label = label
        self._known: dict[tuple[int, int], np.ndarray] = {}

    def of(self, items: list[int], columns: list[int]) -> np.ndarray:
        """Returns the changes of some heads on some examples, as (head, example, mask)."""
        items_lacking: dict[_Ids, list[int]] = {}
        for item in items:
            if lacking := tuple(column for column in columns if (item, column) not in self._known):
                items_lacking.setdefault(lacking, []).append(item)
        for lacking, new_items in items_lacking.items():
            groups = [(self._heads[item],) for item in new_items]
            ids = [self._ids[column] for column in lacking]
            changes = self.engine.changes(groups, self._label, ids, sampled=True)[:, :, 0]
            for item, by_column in zip(new_items, changes, strict=True):
                self._known |= {(item, c): x for c, x in zip(lacking, by_column, strict=True)}
        return np.array([[self._known[item, column] for column in columns] for item in items])


def summarise_means(
    engine: Engine, heads: Sequence[Head], corrected: Means, intact: Totals
) -> Ablation:
    """Builds the result from an estimator's means, and the intact model's totals by metric."""
    damages = estimate_from_means(engine.metrics[0].info, corrected, intact[0])
    for_each_head = Totals(np.broadcast_to(intact.sums, (len(heads), *intact.sums.shape)))
    # Accuracy has no gradient, and a few examples would say nothing of its change.
    return replace(summarise(engine, heads, for_each_head, damages), accuracy_delta=None)
