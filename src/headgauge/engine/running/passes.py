"""Passes over data, batch by batch, and the one place where work is halved to fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.errors import is_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.progress import say

T = TypeVar("T")


def position_budget(model: Attached) -> int:
    """Returns the positions in one batch: enough to fill the processor, and little memory."""
    return 1024 if model.device.type == "cpu" else 16384


def halved_to_fit(work: Callable[[int], T], size: int) -> tuple[T, int]:
    """Calls `work(size)`, and halves the size for as long as memory runs out.

    Returns the result, and the size that gave it.
    """
    while True:
        try:
            return work(size), size
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
        size //= 2


class Passes:
    """Goes through the batches of `plan` any number of times, and remembers what did not fit."""

    def __init__(self, data: Dataset, plan: Iterable[Sequence[int]]) -> None:
        self.data = data
        self.plan = list(plan)
        self._most_positions = float("inf")

    @staticmethod
    def over(model: Attached, data: Dataset) -> "Passes":
        return Passes(data, data.plan(position_budget(model)))

    def map(self, work: Callable[[Batch], T]) -> Iterator[T]:
        """Yields the result of `work` for every batch.

        `work` may be tried again on halves of a batch, so it should return all that it finds.
        """
        for ids in self.plan:
            yield from self.parts(work, ids)

    def each(self, work: Callable[[Batch], None]) -> None:
        """Calls `work` on every batch. It must do no harm if it is tried again on halves."""
        for _ in self.map(work):
            pass

    def parts(self, work: Callable[[Batch], T], ids: Sequence[int]) -> Iterator[T]:
        """Yields `work` on the examples `ids`, longest first, in as few parts as fit."""

        def on_first(count: int) -> T:
            return work(self.data.batch(ids[:count]))

        while ids:
            length = max(self.data.lengths[ids[0]], 1)
            wanted = max(int(min(len(ids), self._most_positions / length)), 1)
            result, fitted = halved_to_fit(on_first, wanted)
            if fitted < wanted:
                self._most_positions = fitted * length
                say(f"Out of memory; going on with {fitted} examples at a time.")
            yield result
            ids = ids[fitted:]
