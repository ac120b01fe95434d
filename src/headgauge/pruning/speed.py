"""How fast a model is on this machine, and which removal reaches a wanted speed-up.

Speed is not proportional to parameters, so every width that matters is cut and timed.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from headgauge.batch import Inputs
from headgauge.data.dataset import Dataset
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.model import Attached
from headgauge.pruning.draft import Draft, Removal
from headgauge.pruning.shipping.surgery import cutting
from headgauge.spelling import option

_POSITIONS, _MOST_ROWS = 1024, 32  # Of the batch that is timed by default.
_LEAST_TIMINGS, _MOST_TIMINGS, _SECONDS = 3, 15, 3.0
_TRIALS = 5


def parse_shape(shape: str | tuple[int, int] | None) -> tuple[int, int] | None:
    parts = shape.lower().replace("×", "x").split("x") if isinstance(shape, str) else shape
    if parts is None:
        return None
    if len(parts) != 2 or not all(str(n).strip().isdecimal() and int(n) for n in parts):
        raise HeadgaugeError(
            f"{option('latency_shape')} is a batch size and a length, such as 8x128, not {shape!r}."
        )
    return int(parts[0]), int(parts[1])


@dataclass(frozen=True, eq=False)
class Stopwatch:
    """One batch without padding, on which models are timed in turns."""

    inputs: Inputs
    batch: int
    length: int  # In tokens; for pictures and sound, the data's own.

    @staticmethod
    def like(data: Dataset, shape: tuple[int, int] | None) -> "Stopwatch":
        """By default, of the data's median length and about a thousand positions in all."""
        typical = int(np.argsort(data.lengths, kind="stable")[data.size // 2])
        example = data.batch([typical]).inputs
        length = example["input_ids"].shape[1] if "input_ids" in example else data.lengths[typical]
        batch = min(max(_POSITIONS // data.lengths[typical], 1), _MOST_ROWS)
        if shape and "input_ids" in example:
            if shape[1] > (data.spec.max_length or shape[1]):
                raise HeadgaugeError(
                    f"{option('latency_shape')} asks for {shape[1]} tokens, and the model takes at "
                    f"most {data.spec.max_length}."
                )
            again, length = torch.arange(shape[1]) % length, shape[1]
            by_token = ("input_ids", "token_type_ids")
            example = {k: t[:, again] if k in by_token else t for k, t in example.items()}
        batch = shape[0] if shape else batch
        return Stopwatch(
            {k: t.repeat_interleave(batch, 0) for k, t in example.items()}, batch, length
        )

    def __str__(self) -> str:
        return f"a batch of {self.batch} with {self.length} positions each"

    def seconds(
        self, models: Sequence[Callable[[], AbstractContextManager[Attached]]]
    ) -> np.ndarray:
        """As (turn, model), after one turn to warm up. Each context yields the model to time."""

        def once(context: Callable[[], AbstractContextManager[Attached]]) -> float:
            with context() as model, model.evaluating():
                started = time.perf_counter()
                model.run(self.inputs).flatten()[0].item()  # Reading waits for the device.
                return time.perf_counter() - started

        turns = int(_SECONDS / sum(map(once, models)))
        turns = min(max(turns, _LEAST_TIMINGS), _MOST_TIMINGS)
        return np.array([[once(model) for model in models] for _ in range(turns)])

    def shares(self, model: Attached, removals: Sequence[Removal]) -> list[float]:
        """The time of the model with each removal cut out, over its own."""
        seconds = self.seconds([partial(cutting, Draft(model, r)) for r in ({}, *removals)])
        return np.median(seconds[:, 1:] / seconds[:, :1], axis=0).tolist()


def unit_savings(
    model: Attached, stopwatch: Stopwatch, most: Removal, speedup: float
) -> Mapping[str, float]:
    """The share of the time that one head ("z") and one neuron ("mlp") take.

    `most` is all that may be removed. A speed-up beyond that is refused.
    """
    kinds = {kind: {p: u for p, u in most.items() if p.kind == kind} for _, kind in most}
    least, *without = stopwatch.shares(model, [most, *kinds.values()])
    if least * speedup > 1:
        raise HeadgaugeError(
            f"{option('speedup', speedup)} cannot be reached: with all that can go removed, "
            f"{stopwatch} runs {1 / least:.2f} times as fast. The rest of "
            f"the time is outside the heads and neurons; ask for less than {1 / least:.1f}."
        )
    counts = (sum(map(len, removal.values())) for removal in kinds.values())
    return {k: max(1 - s, 0.01) / n for k, s, n in zip(kinds, without, counts, strict=True)}


def removal_for(
    model: Attached,
    stopwatch: Stopwatch,
    removals: Sequence[Removal],
    savings: Mapping[str, float],
    speedup: float,
) -> Removal:
    """The first of `removals`, which grow, that is `speedup` times as fast.

    `savings` predict the time of each. Every trial cuts and times one, and corrects the prediction.
    """
    hoped = np.array([sum(savings[p.kind] * len(u) for p, u in r.items()) for r in removals])
    ratios, at = [1.0], 0
    for _ in range(_TRIALS):
        # The first trial may be far from the goal, so the later ones count more.
        ratio = statistics.median(ratios[-3:]) if len(ratios) > 3 else ratios[-1]
        at = min(int(np.searchsorted(ratio * hoped, 1 - 1 / speedup)), len(removals) - 1)
        ratios.append(max(1 - stopwatch.shares(model, [removals[at]])[0], 1e-3) / hoped[at])
    needed = (1 - 1 / speedup) / statistics.median(ratios[-3:])
    return removals[min(int(np.searchsorted(hoped, needed)), len(removals) - 1)]
