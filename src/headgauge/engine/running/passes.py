"""Passes over data, batch by batch. This is the one place where a batch is halved to fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.errors import is_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.progress import say

T = TypeVar("T")


def position_budget(model: Attached) -> int:
    """Positions in one batch: enough to fill the processor, and little memory."""
    return 1024 if model.device.type == "cpu" else 16384


class Passes:
    """The batches of `plan`, for any number of passes. It remembers what did not fit."""

    def __init__(self, data: Dataset, plan: Iterable[Sequence[int]]) -> None:
        self.data, self.plan = data, list(plan)
        self._most_positions = float("inf")

    @staticmethod
    def over(model: Attached, data: Dataset) -> "Passes":
        return Passes(data, data.plan(position_budget(model)))

    def map(self, work: Callable[[Batch], T]) -> Iterator[T]:
        """`work` on every batch. It may be tried again on halves, so it returns all it finds."""
        for ids in self.plan:
            yield from self.parts(work, ids)

    def parts(self, work: Callable[[Batch], T], ids: Sequence[int]) -> Iterator[T]:
        """`work` on the examples `ids`, in as few parts as fit. The longest must come first."""
        while ids:
            length = max(self.data.lengths[ids[0]], 1)
            size = max(int(min(len(ids), self._most_positions / length)), 1)
            try:
                result = work(self.data.batch(ids[:size]))
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._most_positions = size // 2 * length
                say(f"Out of memory; going on with {size // 2} examples at a time.")
                continue
            yield result
            ids = ids[size:]
