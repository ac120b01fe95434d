"""Writes gauges into a model for good, after trying each on the real forward pass."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from headgauge.errors import CheckFailed, Unsupported
from headgauge.gauge.applying import not_a_gauge, run_gauged, write
from headgauge.gauge.canonical import balancing, ordering
from headgauge.gauge.kinds import Gauge, Gauges
from headgauge.models.attached.model import Attached
from headgauge.models.loading.rewriting import reopened
from headgauge.models.loading.saving import saved
from headgauge.options import ModelOptions
from headgauge.results.gauge import Regauging
from headgauge.spelling import option
from headgauge.tolerances import pass_tolerance, relative_error

# The manual promises 1e-4 of a saved model. Its weights are never narrower than float32.
TOLERANCE = pass_tolerance(torch.float32) / 2


class Rewriter:
    """Writes one gauge after another into a model, and keeps the account of what they did."""

    def __init__(self, model: Attached, tolerance: float) -> None:
        self.model = model
        self.notes: list[str] = []
        self._tolerance = tolerance  # The output may move this far from the first one.
        self._intact_output = run_gauged(model, {}, model.dtype)
        self._kinds: list[str] = []
        self._strengths: dict[int, float] = {}  # For each position, the first that is known.
        self._ties: list[str] = []
        self._condition = 1.0

    def apply(self, kind: str, gauges: Gauges) -> None:
        """Writes the gauges, unless a trial shows that they change the output."""
        self._try(kind, gauges)
        for position, make_gauge in gauges.items():
            gauge = make_gauge()
            self._condition = max(self._condition, gauge.condition)
            if not math.isfinite(self._strengths.get(position, math.nan)):
                self._strengths[position] = gauge.strength
        write(self.model, gauges)
        self._kinds.append(kind)

    def _try(self, kind: str, gauges: Gauges) -> None:
        output = run_gauged(self.model, gauges, self.model.dtype)
        error = relative_error(output, self._intact_output)
        if error <= self._tolerance:
            return
        # The value gauge was proved when the model was attached, so it can only fail by rounding.
        is_unproved = kind in ("permutation", "norm", "query-key")
        if is_unproved and not error < 10 * self._tolerance:
            raise not_a_gauge(kind, error)
        raise CheckFailed(
            f"With the new weights the output would be off by {error:.2g}, over the limit of "
            f"{self._tolerance:g}; use a lower {option('max_condition')}."
        )

    def canonicalise(self, positions: Sequence[int]) -> None:
        """Sorts the heads of these sites where they may move, and then balances their circuits."""
        self.model.require("gauge")
        for site in (self.model.sites[position] for position in positions):
            if site.value_gauge != "full":
                raise Unsupported(
                    f"The canonical form needs the full value gauge, which {site.name} lacks."
                )
        tied_in_order = self._sort_heads(positions)
        tied_in_balance = self._balance_circuits(positions)
        for position in positions:
            site = self.model.sites[position]
            is_tied = tied_in_balance[position] | tied_in_order.get(position, False)
            self._ties += [f"{site.name}H{site.heads[place]}" for place in is_tied.nonzero()[:, 0]]

    def _sort_heads(self, positions: Sequence[int]) -> dict[int, Tensor]:
        """Returns which heads tie at each position, or nothing if heads must keep their places."""
        gauges = {}
        is_tied = {}
        for position in positions:
            gauges[position], is_tied[position] = ordering(self.model, position)
        try:
            self.apply("permutation", _ready_made(gauges))
        except Unsupported as reason:
            self.notes.append(f"The heads keep their order. {reason}")
            return {}
        return is_tied

    def _balance_circuits(self, positions: Sequence[int]) -> dict[int, Tensor]:
        """Returns which heads tie at each position."""
        gauges = {}
        is_tied = {}
        for position in positions:
            weights = self.model.weights(position).to(torch.float64, "cpu")
            gauges[position], is_tied[position] = balancing(weights)
        self.apply("canonical", _ready_made(gauges))
        return is_tied

    def result(self) -> Regauging:
        """Returns the account, with the error of the model as it stands in memory."""
        with self.model.evaluating():
            output = self.model.run_example()
        error = relative_error(output, self._intact_output)
        if not error <= 2 * self._tolerance:  # Each gauge has passed a trial, but not all together.
            raise CheckFailed(
                f"With the new weights the output is off by {error:.2g}, as happens where layers "
                "share a module."
            )
        positions = sorted(self._strengths)
        return Regauging(
            kinds=tuple(self._kinds),
            layers=tuple(self.model.sites[position].name for position in positions),
            strength=tuple(self._strengths[position] for position in positions),
            condition=self._condition,
            output_error=error,
            dtype=str(self.model.dtype).removeprefix("torch."),
            ties=tuple(self._ties),
        )

    def saved(self, folder: Path, options: ModelOptions, private: Collection[Path]) -> Regauging:
        """Saves the model, and returns the account with the error of the model that is read back.

        The folder appears only if that model computes the same function.
        """
        with saved(self.model, folder, dtype=self.model.dtype, private=private) as draft:
            read_back = reopened(self.model, draft, options)
            with read_back.evaluating():
                error = relative_error(read_back.run(self.model.example), self._intact_output)
            if not error <= TOLERANCE:
                raise CheckFailed(
                    f"The saved model's output is off by {error:.2g}, over the limit of "
                    f"{TOLERANCE:g}, so {folder} was not written."
                )
        return replace(self.result(), output_error=error, saved_to=str(folder))


def _ready_made(gauges: Mapping[int, Gauge]) -> Gauges:
    """Presents gauges that exist already as ones that are made on use."""
    return {position: lambda gauge=gauge: gauge for position, gauge in gauges.items()}
