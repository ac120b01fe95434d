"""Writing gauges into a model. Each is tried on the real forward pass first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from headgauge.errors import CheckFailed, Unsupported
from headgauge.gauge.canonical import balancing, ordering
from headgauge.gauge.kinds import Gauge, Gauges, not_a_gauge, run_gauged, write
from headgauge.models.attached.model import Attached
from headgauge.models.loading.rewriting import reopened
from headgauge.models.loading.saving import saved
from headgauge.options import ModelOptions
from headgauge.results.gauge import Regauging
from headgauge.spelling import option
from headgauge.tolerances import relative_error

TOLERANCE = 1e-4


@dataclass
class Rewriter:
    model: Attached
    tolerance: float
    kinds: list[str] = field(default_factory=list)
    strengths: dict[int, float] = field(default_factory=dict)
    ties: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    condition: float = 1.0

    def __post_init__(self) -> None:
        self.intact = run_gauged(self.model, {}, self.model.dtype)

    def apply(self, kind: str, gauges: Gauges) -> None:
        error = relative_error(run_gauged(self.model, gauges, self.model.dtype), self.intact)
        if not error <= self.tolerance:
            if kind in ("permutation", "norm", "query-key") and not error < 10 * self.tolerance:
                raise not_a_gauge(kind, error)
            raise CheckFailed(
                f"With the new weights the output would be off by {error:.2g}, over the limit of "
                f"{self.tolerance:g}; use a lower {option('max_condition')}."
            )
        for position, make in gauges.items():
            gauge = make()
            self.condition = max(self.condition, gauge.condition)
            if not math.isfinite(self.strengths.get(position, math.nan)):
                self.strengths[position] = gauge.strength
        write(self.model, gauges)
        self.kinds.append(kind)

    def canonicalise(self, positions: Sequence[int]) -> None:
        model = self.model
        model.require("gauge")
        if narrowed := [i for i in positions if model.sites[i].value_gauge != "full"]:
            name = model.sites[narrowed[0]].name
            raise Unsupported(f"The canonical form needs the full value gauge, which {name} lacks.")
        found = {i: ordering(model, i) for i in positions}
        tied = {i: flags[list(gauge.order or ())] for i, (gauge, flags) in found.items()}
        try:
            self.apply("permutation", _ready({i: gauge for i, (gauge, _) in found.items()}))
        except Unsupported as reason:
            self.notes.append(f"The heads keep their order. {reason}")
            tied = {i: torch.zeros_like(flags) for i, flags in tied.items()}
        found = {i: balancing(model.weights(i).to(torch.float64, "cpu")) for i in positions}
        self.apply("canonical", _ready({i: gauge for i, (gauge, _) in found.items()}))
        for i, (_, flags) in found.items():
            site = model.sites[i]
            self.ties += [f"{site.name}H{site.heads[h]}" for h in (flags | tied[i]).nonzero()[:, 0]]

    def result(self) -> Regauging:
        with self.model.evaluating():
            output = self.model.run_example()
        positions = sorted(self.strengths)
        return Regauging(
            kinds=tuple(self.kinds),
            layers=tuple(self.model.sites[i].name for i in positions),
            strength=tuple(self.strengths[i] for i in positions),
            condition=self.condition,
            output_error=relative_error(output, self.intact),
            dtype=str(self.model.dtype).removeprefix("torch."),
            ties=tuple(self.ties),
        )

    def saved(self, folder: Path, options: ModelOptions) -> Regauging:
        """The result, measured on the files. They appear only if they keep the function."""
        with saved(self.model.module, self.model.spec, folder) as draft:
            again = reopened(self.model, draft, options)
            with again.evaluating():
                error = relative_error(again.run(self.model.example), self.intact)
            if not error <= TOLERANCE:
                raise CheckFailed(f"The saved model's output is off by {error:.2g}.")
        return replace(self.result(), output_error=error, saved_to=str(folder))


def _ready(gauges: Mapping[int, Gauge]) -> Gauges:
    return {position: lambda gauge=gauge: gauge for position, gauge in gauges.items()}
