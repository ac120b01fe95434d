"""The goal holds what a user asks of pruning, and refuses requests that contradict themselves."""

import typing
from dataclasses import dataclass

from headgauge.errors import HeadgaugeError, check_choice, check_positive
from headgauge.heads import Head, parse_heads
from headgauge.models.attached.model import Attached
from headgauge.options import HeadNames, Method
from headgauge.spelling import option


@dataclass(frozen=True, kw_only=True)
class Goal:
    """Holds the arguments of `prune` that say how much goes, and in what way."""

    fraction: float | None = None
    max_increase: float | None = None
    heads: HeadNames | None = None
    mlp_fraction: float | None = None
    speedup: float | None = None
    max_drop: float | None = None
    distill: int | None = None
    latency_shape: tuple[int, int] | None = None
    method: str = "least-squares"
    refit: bool = True
    keep_shape: bool = False
    stock: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.method, typing.get_args(Method))
        check_positive(max_increase=self.max_increase, max_drop=self.max_drop)
        if self.distill is not None and (type(self.distill) is not int or self.distill < 0):
            raise HeadgaugeError(
                f"{option('distill')} is a number of steps, such as 1000, not {self.distill!r}."
            )
        if self.max_drop and self.max_drop >= 1:
            raise HeadgaugeError(
                f"{option('max_drop')} must be below 1, not {self.max_drop:g}; one point is 0.01."
            )
        budgets = [name for name in _BUDGETS if getattr(self, name) is not None]
        if len(budgets) > 1 or not (budgets or self.mlp_fraction is not None):
            raise HeadgaugeError(
                f"Give exactly one of {', '.join(map(option, _BUDGETS))}; "
                f"{option('mlp_fraction')} may stand beside the first three, or alone."
            )
        for name in ("fraction", "mlp_fraction"):
            share = getattr(self, name)
            if share is not None and not 0 < share < 1:
                raise HeadgaugeError(f"{option(name)} must lie between 0 and 1, not {share:g}.")
        if self.speedup is not None and not 1 < self.speedup < float("inf"):
            raise HeadgaugeError(f"{option('speedup')} must be above 1, not {self.speedup:g}.")
        for first, second, why in _CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                raise HeadgaugeError(f"{_named(first)} cannot go with {_named(second)}: {why}.")
        if needs := self._needs_least_squares():
            raise HeadgaugeError(f"{option('method', self.method)} cannot choose for {needs}.")

    def _needs_least_squares(self) -> str | None:
        """Returns the part of the goal that the chosen baseline method cannot serve, if any."""
        if self.method == "least-squares":
            return None
        if self.goes_by_time:
            return option("speedup" if self.speedup else "max_drop")
        if self.stock and self.fraction:
            return _named("stock")
        return "neurons" if self.mlp_fraction and self.method not in ("norm", "random") else None

    @property
    def goes_by_time(self) -> bool:
        """Says whether units of all kinds, and whole blocks, compete by the time that they save."""
        return bool(self.speedup or self.max_drop)

    @property
    def takes_heads(self) -> bool:
        return any(getattr(self, name) is not None for name in _BUDGETS)

    @property
    def takes_neurons(self) -> bool:
        return bool(self.mlp_fraction or self.goes_by_time)

    @property
    def needs_data(self) -> bool:
        return self.heads is None or self.refit or self.takes_neurons or bool(self.distill)

    @property
    def needs_statistics(self) -> bool:
        """Says whether a repair, or a choice by least squares, will be made."""
        chooses = self.heads is None or self.takes_neurons
        return self.refit or (chooses and self.method == "least-squares")

    def listed(self, model: Attached) -> list[Head]:
        """Returns the heads that the user named, if any."""
        return [] if self.heads is None else parse_heads(model.layers, self.heads)


def _named(name: str) -> str:
    return option(name, True if name in ("stock", "keep_shape") else None)


_BUDGETS = ("fraction", "max_increase", "heads", "speedup", "max_drop")
_CONFLICTS = (
    ("speedup", "mlp_fraction", "the speed-up decides how many neurons go"),
    ("speedup", "keep_shape", "a model that keeps its shape is no faster"),
    ("max_drop", "mlp_fraction", "the drop decides how many neurons go"),
    ("max_drop", "keep_shape", "a model that keeps its shape is no faster"),
    ("stock", "keep_shape", "a model that keeps its shape is an ordinary checkpoint already"),
    ("stock", "max_increase", "an ordinary config states only a few numbers of heads"),
)
