"""Numbers as the report writes them."""

import math


def number(value: float | None, *, signed: bool = False) -> str:
    if value is None or not math.isfinite(value):
        return "n/a"
    sign = "+" if signed else ""
    if value == 0 or 1e-3 <= abs(value) < 10:
        return f"{value:{sign}.4f}"
    return f"{value:{sign},.1f}" if 10 <= abs(value) < 1e6 else f"{value:{sign}.1e}"


def interval(low: float, high: float) -> str:
    if not math.isfinite(low) or not math.isfinite(high):
        return "no interval from one example"
    return f"95% interval {number(low)} to {number(high)}"


def percent(value: float | None, digits: int = 0) -> str:
    return "n/a" if value is None or not math.isfinite(value) else f"{value:.{digits}%}"


def size(n_bytes: int | None) -> str:
    if n_bytes is None:
        return "not saved"
    return f"{n_bytes / 1e6:,.1f} MB" if n_bytes >= 1e6 else f"{n_bytes / 1e3:,.1f} kB"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"
