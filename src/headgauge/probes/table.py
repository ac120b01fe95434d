"""Turns the sweeps over probes into the table of each head's damage on each probe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headgauge.batch import MAIN
from headgauge.engine.engine import Engine
from headgauge.results.ablation import Ablation
from headgauge.results.layers import PerLayer, measured
from headgauge.results.probes import Probe


@dataclass(frozen=True, eq=False)
class SweptProbe:
    """Holds every head's damage on one probe, which is one mask of the engine's data."""

    engine: Engine
    ablation: Ablation
    mask: str
    description: str


def probes_in_main_data(engine: Engine, by_mask: Mapping[str, Ablation]) -> dict[str, SweptProbe]:
    """Returns the probes that a sweep of the main data has scored too, such as markers."""
    description = f"chosen positions of {engine.data.source}"
    return {
        mask: SweptProbe(engine, ablation, mask, description)
        for mask, ablation in by_mask.items()
        if mask != MAIN
    }


def probe_table(swept: Mapping[str, SweptProbe], main: Ablation | None) -> dict[str, Probe]:
    """Returns each probe's result, set against the other probes and the `main` data."""
    ablations = [probe.ablation for probe in swept.values()]
    if main:
        ablations.append(main)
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
        )
    return table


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
