"""Holds the results of checking that the intact model does its task on the data."""

from dataclasses import dataclass

from headgauge.results.codec import FrozenResult


@dataclass(frozen=True, kw_only=True, eq=False)
class Doubt(FrozenResult):
    """Gives a reason not to trust a run: what was seen, and its likely causes."""

    kind: str  # chance, constant, swapped, answers or spacing.
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Sanity(FrozenResult):
    """Holds the intact model's `value` of `metric` on a sample, beside that of two guesses."""

    n_examples: int
    metric: str
    value: float
    chance: float | None = None  # The metric of a guess that finds all outcomes equally likely.
    constant: float | None = None  # The metric of guessing the targets' frequencies or their mean.
    accuracy: float | None = None
    n_right: int | None = None  # The number of prompts that get their whole answer right.
    doubts: tuple[Doubt, ...] = ()
