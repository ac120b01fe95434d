"""Defines a table of text, which the terminal, the page and the model card can each draw."""

from collections.abc import Sequence
from dataclasses import dataclass

from headgauge.report.words import decimals, number

GAP = "…"


@dataclass(frozen=True)
class ReportTable:
    """Holds a table whose cells are already written as text."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    ranked_by: str | None = None  # The column of `heads.csv`, if the rows are part of a ranking.


def gap_row(n_left_out: int, width: int) -> tuple[str, ...]:
    """Returns the row that stands for the middle of a ranking."""
    return (f"{GAP} {n_left_out:,} more", *[""] * (width - 1))


def interval_cells(value: float | None, low: float | None, high: float | None) -> list[str]:
    """Writes a value and the ends of its interval, with signs and the same number of decimals."""
    places = decimals(low, high)
    return [number(amount, places, signed=True) for amount in (value, low, high)]
