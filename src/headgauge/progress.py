"""Prints progress and notices to standard error, but only inside a `with shown():` block."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_console: ContextVar[Console | None] = ContextVar("console", default=None)
_notices: ContextVar[bool] = ContextVar("notices", default=True)
_SECONDS_BETWEEN_LOG_LINES = 20


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """Switches progress and notices on, or off, for the length of a `with` block."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    token = _console.set(console if enabled else None)
    try:
        yield
    finally:
        _console.reset(token)


def printable(text: str) -> str:
    """Returns `text` with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return repr(character)[1:-1]  # The escape sequence, without the quotes around it.


@contextmanager
def without_notices() -> Iterator[None]:
    """Silences notices but not bars, for repeated work that would say the same each time."""
    token = _notices.set(False)
    try:
        yield
    finally:
        _notices.reset(token)


def is_shown() -> bool:
    """Returns whether `say` would print, so that a caller can skip preparing a costly notice."""
    return _console.get() is not None and _notices.get()


def say(message: str, *, bold: bool = False) -> None:
    """Prints a notice, if notices are switched on."""
    console = _console.get()
    if console and _notices.get():
        console.print(printable(message), style="bold" if bold else None)


def duration(seconds: float) -> str:
    """Returns a time in the unit that suits it, as in "40 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Shows the progress of `total` units of work, and yields `advance(amount)` to report them.

    A terminal gets a bar, and a log gets a line now and then.
    """
    console = _console.get()
    if console is None or total <= 0:
        yield lambda amount: None
        return
    started_at = logged_at = time.monotonic()
    done = 0.0
    bar = Progress(
        TextColumn(label),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[time_left]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    bar_id = bar.add_task(label, total=total, time_left="")

    def advance(amount: float) -> None:
        nonlocal done, logged_at
        done += amount
        now = time.monotonic()
        seconds_left = (now - started_at) * (total - done) / max(done, 1e-9)
        time_left = f"{duration(seconds_left)} left"
        bar.update(bar_id, completed=done, time_left=time_left)
        line_is_due = now - logged_at > _SECONDS_BETWEEN_LOG_LINES and done < 0.99 * total
        if line_is_due and not console.is_terminal:
            logged_at = now
            say(f"{label}: {done / total:.0%}, {time_left}")

    with bar:
        yield advance
