"""Turns the sweeps over probes into the table of each head's damage on each probe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headgauge.ablation.sweep import summarise
from headgauge.batch import MAIN
from headgauge.engine.engine import Engine
from headgauge.heads import Head
from headgauge.results.ablation import Ablation, BeyondMean, with_beyond_mean
from headgauge.results.layers import PerLayer, measured, ranked
from headgauge.results.probes import Probe

_N_LEADERS = 3  # The report names so many heads for each probe.


@dataclass(frozen=True, eq=False)
class SweptProbe:
    """Holds every head's damage on one probe, which is one mask of the engine's data."""

    engine: Engine
    ablation: Ablation
    mask: str
    description: str
    ids: Sequence[int]  # The examples on which a few heads are looked at further.

    def work_of(self, heads: Sequence[Head]) -> Ablation:
        """Ablates each of `heads` on this probe in a way that keeps its constant output."""
        engine = self.engine.keeping_constants()
        totals = engine.measure([(head,) for head in heads], "Work", self.ids)
        return summarise(engine, heads, totals[:, :, engine.masks.index(self.mask)])


def probes_in_main_data(engine: Engine, by_mask: Mapping[str, Ablation]) -> dict[str, SweptProbe]:
    """Returns the probes that a sweep of the main data has scored too, such as markers."""
    description = f"chosen positions of {engine.data.source}"
    return {
        mask: SweptProbe(engine, ablation, mask, description, engine.data.ids_scored_by(mask))
        for mask, ablation in by_mask.items()
        if mask != MAIN
    }


def probe_table(swept: Mapping[str, SweptProbe], main: Ablation | None) -> dict[str, Probe]:
    """Returns each probe's result, set against the other probes and the `main` data."""
    ablations = [probe.ablation for probe in swept.values()]
    if main:
        ablations.append(main)
    work_of_leaders = _work_of_leaders(swept)
    table = {}
    for name, probe in swept.items():
        ablation = probe.ablation
        table[name] = Probe(
            description=probe.description,
            metric=ablation.metric,
            mode=ablation.mode,
            baseline=ablation.baseline,
            delta=ablation.delta,
            low=ablation.low,
            high=ablation.high,
            selectivity=_selectivity(ablation, ablations),
            n_scored=ablation.n_scored,
            n_examples=int(max(measured(ablation.n).values(), default=0)),
            n_exact=ablation.n_exact,
            ranking=ablation.ranking,
            beyond_mean=ablation.beyond_mean or work_of_leaders.get(name),
        )
    return table


def _work_of_leaders(swept: Mapping[str, SweptProbe]) -> dict[str, BeyondMean | None]:
    """Returns for each probe what the heads that cost most when zeroed cost by their means."""
    sharing_passes: dict[tuple[Engine, tuple[int, ...]], dict[str, SweptProbe]] = {}
    for name, probe in swept.items():
        is_lacking = probe.ablation.ranking and not probe.ablation.beyond_mean
        if is_lacking and probe.engine.keeping_constants() is not probe.engine:
            sharing_passes.setdefault((probe.engine, tuple(probe.ids)), {})[name] = probe
    by_name = {}
    for (zeroing, ids), probes in sharing_passes.items():
        engine = zeroing.keeping_constants()
        leaders = {h for p in probes.values() for h in ranked(p.ablation.delta)[:_N_LEADERS]}
        heads = sorted(leaders)
        totals = engine.measure([(head,) for head in heads], "Work", ids)
        for name, probe in probes.items():
            work = summarise(engine, heads, totals[:, :, engine.masks.index(probe.mask)])
            by_name[name] = with_beyond_mean(probe.ablation, work).beyond_mean
    return by_name


def _selectivity(ablation: Ablation, ablations: Sequence[Ablation]) -> PerLayer:
    """Returns each head's damage, less its largest in any other ablation with the same metric."""
    others = [
        other
        for other in ablations
        if other is not ablation and other.metric.name == ablation.metric.name
    ]
    by_layer = []
    for layer, damages in enumerate(ablation.delta):
        largest_elsewhere = np.full_like(damages, np.nan)
        for other in others:
            largest_elsewhere = np.fmax(largest_elsewhere, other.delta[layer])
        by_layer.append(damages - largest_elsewhere)
    return tuple(by_layer)
