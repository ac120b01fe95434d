"""Joins the processes of a run that `torchrun` or `accelerate launch` started, if any."""

import datetime
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist

from headgauge.errors import CheckFailed, HeadgaugeError, first_line
from headgauge.progress import say

T = TypeVar("T")
_JOIN_SECONDS = 45
_group: ContextVar[Any] = ContextVar("group", default=None)


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


@contextmanager
def joined(enabled: bool) -> Iterator[None]:
    """Shares work with the other processes. Only small sums travel, so gloo always serves."""
    if not enabled or not (launched() or dist.is_initialized()):
        yield
        return
    starts_the_group = not dist.is_initialized()
    if starts_the_group:
        _meet()
    patience = datetime.timedelta(days=7)  # A dead worker is noticed by its closed socket.
    group = dist.new_group(backend="gloo", timeout=patience)
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)
        dist.destroy_process_group(None if starts_the_group else group)


def _meet() -> None:
    """Waits a limited time, since a launcher's variables may be left over from another job."""
    seconds = float(os.environ.get("HEADGAUGE_JOIN_SECONDS", _JOIN_SECONDS))
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    say(f"RANK is {rank} and WORLD_SIZE {size}: waiting {seconds:g} s at most for the others.")
    try:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=seconds))
    except (RuntimeError, ValueError) as error:
        raise HeadgaugeError(
            f"RANK={rank} and WORLD_SIZE={size} announce other processes, which did not join "
            f"({first_line(error)}). To run alone, unset both; to wait longer, set "
            "HEADGAUGE_JOIN_SECONDS."
        ) from error


def rank() -> int:
    return 0 if _group.get() is None else dist.get_rank(_group.get())


def count() -> int:
    return 1 if _group.get() is None else dist.get_world_size(_group.get())


def gather(value: T) -> list[T]:
    """Returns every process's `value`, in order of rank."""
    values: list[Any] = [value] * count()
    if count() > 1:
        try:
            dist.all_gather_object(values, value, group=_group.get())
        except RuntimeError as error:
            raise CheckFailed(
                f"Another worker has died ({first_line(error)}); the same command goes on from the "
                "journal."
            ) from error
    return values
