"""Writes numbers, lists and names in the form in which the report shows them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from headgauge import errors, tasks
from headgauge.tasks import Task

_METRIC_NAMES = {
    "kl": "KL divergence",
    "cosine": "cosine distance",
    "logit_diff": "logit difference",
    "prob_diff": "probability difference",
    "squared_error": "squared error",
    "output_change": "change of output",
}
# On the page, the names that a list leaves out follow it between these, so that it can be opened.
REST_OPENS, REST_CLOSES = "\ufdd0", "\ufdd1"  # Unicode keeps these out of all text.
_keeps_the_rest: ContextVar[bool] = ContextVar("keeps_the_rest", default=False)


class Detail(str):
    """Marks a finding that the short summary leaves out. The full report has it."""


def task_named(name: str) -> Task:
    """Returns the task that results store as `name`.

    A later release may store a name that this one lacks. Its results are drawn like those of a task
    of which nothing is known.
    """
    return tasks.TASKS.get(name) or replace(tasks.OTHER, name=name, description=name)


def metric_name(metric: str, task: Task) -> str:
    """Returns what the metric with the key `metric` is called, for a model that does `task`."""
    if metric == "loss":
        return task.loss_name
    return _METRIC_NAMES.get(metric, metric)


def decimals(low: float | None, high: float | None) -> int | None:
    """Returns the number of decimals that an interval justifies, or None if there is no interval.

    They reach the first digit of half the interval's width, and the second if the first is 1 or 2.
    """
    if low is None or high is None:
        return None
    margin = (high - low) / 2
    if not 0 < margin < math.inf:
        return None
    return max(-math.floor(math.log10(margin / 3)), 0)


def number(value: float | None, places: int | None = None, *, signed: bool = False) -> str:
    """Writes `value` to `places` decimals but at most six digits, or by default to three digits."""
    if value is None or not math.isfinite(value):
        return "n/a"
    sign = "+" if signed and value else ""
    exponent = math.floor(math.log10(abs(value))) if value else 2  # By default, zero is just "0".
    if places is None:
        places = max(2 - exponent, 0)
    places = min(places, max(5 - exponent, 0))
    if places > 6 or exponent > 5:
        return f"{value:{sign}.1e}"
    return f"{value:{sign}z,.{places}f}"


def interval(low: float, high: float, unit: str = "") -> str:
    """Writes "95% interval 1.75 to 1.85", to the precision that the interval justifies."""
    if not math.isfinite(low) or not math.isfinite(high):
        return "no interval from one example"
    places = decimals(low, high)
    return f"95% interval {number(low, places)} to {with_unit(number(high, places), unit)}"


def an_interval(low: float, high: float) -> str:
    """Writes "a 95% interval of 1.75 to 1.85", to follow words such as "the change has"."""
    return interval(low, high).replace("95% interval", "a 95% interval of")


def measurement(value: float, low: float, high: float, unit: str = "") -> str:
    """Writes "1.80 nats (95% interval 1.75 to 1.85)"."""
    return f"{with_unit(number(value, decimals(low, high)), unit)} ({interval(low, high)})"


def at_most(error: float) -> str:
    """Writes an error to one digit, rounded up so that it can follow the word "within"."""
    nearest = float(f"{error:.0e}")
    if nearest < error:
        nearest += 10 ** math.floor(math.log10(nearest))
    return f"{nearest:.0e}"


def removing(heads: str, mode: str, n_heads: int = 1) -> str:
    """Writes "zeroing L0H1", "replacing L0H1 and L0H2 by their means" and the like."""
    if mode == "mean":
        return f"replacing {heads} by {'its mean' if n_heads == 1 else 'their means'}"
    return f"{'zeroing' if mode == 'zero' else 'resampling'} {heads}"


def with_unit(amount: str, unit: str) -> str:
    return f"{amount} {unit}" if unit else amount


def from_to(lowest: str, highest: str) -> str:
    """Writes "4 to 6", or just "4" if both ends read the same."""
    return lowest if lowest == highest else f"{lowest} to {highest}"


def percent(value: float | None, digits: int = 0) -> str:
    return "n/a" if value is None or not math.isfinite(value) else f"{value:z.{digits}%}"


def byte_size(n_bytes: int | None) -> str:
    if n_bytes is None:
        return "not saved"
    if n_bytes < 1e3:
        return count(n_bytes, "byte")
    return f"{n_bytes / 1e6:,.1f} MB" if n_bytes >= 1e6 else f"{n_bytes / 1e3:,.1f} kB"


def count(n: int, noun: str) -> str:
    """Writes "1 head" or "1,200 heads"."""
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


@contextmanager
def lists_kept_whole() -> Iterator[None]:
    """Makes every shortened list carry the names that it leaves out, within a `with` block."""
    token = _keeps_the_rest.set(True)
    try:
        yield
    finally:
        _keeps_the_rest.reset(token)


def short_list(names: Sequence[str], limit: int = 6) -> str:
    """Writes "a, b and 3 more"."""
    text = errors.short_list(names, limit)
    if len(names) > limit and _keeps_the_rest.get():
        text += f"{REST_OPENS}{', '.join(names[limit:])}{REST_CLOSES}"
    return text


def listed(names: Sequence[str], limit: int = 6, conjunction: str = "and") -> str:
    """Writes "a, b and c". Beyond `limit` names, it says how many more there are."""
    if 1 < len(names) <= limit:
        return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
    return short_list(names, limit)


def paragraph(sentences: Iterable[str]) -> str:
    """Joins sentences into one finding, and skips the empty ones."""
    return " ".join(sentence for sentence in sentences if sentence)


def capitalised(text: str) -> str:
    """Returns `text` with a capital first letter. Unlike `str.capitalize`, it lowers no others."""
    return text[:1].upper() + text[1:]


def quoted(text: str) -> str:
    """Returns a user's text in quotation marks, and on one line."""
    return "“" + text.replace("\n", "⏎") + "”"


def last_characters(text: str, limit: int) -> str:
    """Returns the last `limit` characters of `text`, after an ellipsis if any were cut."""
    return f"…{text[-limit:]}" if len(text) > limit else text
