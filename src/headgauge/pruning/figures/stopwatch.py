"""Times forward passes of several models in turns, so that a busy moment slows them all alike."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch
from jaxtyping import Float
from torch import nn

from headgauge.batch import Inputs
from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import head_points
from headgauge.engine.running.runner import Runner
from headgauge.errors import HeadgaugeError, is_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import cast_floats, upcast
from headgauge.spelling import option

_POSITIONS, _MOST_ROWS = 1024, 32  # Of the batch that is timed by default.
_LEAST_TURNS, _MOST_TURNS, _SECONDS = 3, 15, 3.0
_MOST_SLOWING = 2
# It opens a context that yields the model to time, as one whose units are cut out for a moment.
ModelToTime = Callable[[], AbstractContextManager[Attached]]


def parse_shape(shape: str | tuple[int, int] | None) -> tuple[int, int] | None:
    """Returns the batch size and the length that a user gave, as in "8x128"."""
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
    """Holds one batch without padding, on which models are timed."""

    inputs: Inputs
    batch: int
    length: int  # In tokens; for pictures and sound, the positions of the widest layer.
    dtype: torch.dtype | None = None  # In which the models run, if that is not their own.

    @staticmethod
    def like(data: Dataset, shape: tuple[int, int] | None) -> "Stopwatch":
        """Repeats an example of median length, to `shape` or else to about a thousand positions."""
        typical = int(np.argsort(data.lengths, kind="stable")[data.size // 2])
        example = data.batch([typical]).inputs
        n_rows = shape[0] if shape else min(max(_POSITIONS // data.lengths[typical], 1), _MOST_ROWS)
        length = data.lengths[typical]
        if "input_ids" in example:
            if shape:
                example = _repeated_to(shape[1], example)
            length = example["input_ids"].shape[1]
        inputs = {key: tensor.repeat_interleave(n_rows, 0) for key, tensor in example.items()}
        return Stopwatch(inputs, n_rows, length)

    @staticmethod
    def that_fits(model: Attached, data: Dataset, shape: tuple[int, int] | None) -> "Stopwatch":
        """Returns `like(data, shape)`, but refuses a shape that the model has no memory for."""
        stopwatch = Stopwatch._checked(model, data, shape) if shape else Stopwatch.like(data, None)
        if "input_ids" in stopwatch.inputs:
            return stopwatch
        lengths: list[int] = []  # The data's own count of positions is only a rough one.
        with model.evaluating():
            run = Runner(model).on_inputs(stopwatch.with_batch(1).inputs)
            run.watch(head_points(model), lambda _point, z: lengths.append(z.shape[1]))
        return replace(stopwatch, length=max(lengths))

    @staticmethod
    def _checked(model: Attached, data: Dataset, shape: tuple[int, int]) -> "Stopwatch":
        example = Stopwatch.like(data, None).with_batch(1)
        n_rows, length = shape
        growth = n_rows
        if "input_ids" in example.inputs:
            _check_length(length, data.spec.max_length)
            growth = n_rows * length // example.length
        too_large = HeadgaugeError(
            f"A batch of {option('latency_shape', f'{n_rows}x{length}')} does not fit in memory; "
            "choose a smaller one."
        )
        # Where a CPU lacks memory, the operating system may end the process without an error.
        least_bytes = growth * _bytes_at_widest_layer(model, example.inputs)
        if model.device.type == "cpu" and least_bytes > psutil.virtual_memory().available:
            raise too_large
        try:
            stopwatch = Stopwatch.like(data, shape)
            with model.evaluating():
                model.run(stopwatch.inputs)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise too_large from error
            raise
        return stopwatch

    def in_dtype(self, model: Attached, dtype: torch.dtype) -> "Stopwatch":
        """Returns the stopwatch for models in `dtype`, unless nobody could use `model` in that.

        Its code may not run in 16 bits, and a processor that lacks them may crawl.
        """
        if dtype == model.dtype:
            return self
        converted = replace(self, dtype=dtype)
        try:
            own, other = (
                min(watch.with_batch(1)._time_once(lambda: nullcontext(model)) for _ in range(2))
                for watch in (self, converted)
            )
        except (RuntimeError, NotImplementedError):
            return self
        crawls = other > _MOST_SLOWING * own and other * self.batch > _SECONDS
        return self if crawls else converted

    def with_batch(self, n_rows: int) -> "Stopwatch":
        inputs = {key: tensor[:n_rows] for key, tensor in self.inputs.items()}
        return replace(self, inputs=inputs, batch=n_rows)

    def __str__(self) -> str:
        return f"a batch of {self.batch} with {self.length} positions each"

    def seconds(self, models: Sequence[ModelToTime]) -> Float[np.ndarray, "turn model"]:
        """Returns the time of each pass. A first turn warms up, and sets how many follow."""
        first_turn = sum(map(self._time_once, models))
        n_turns = min(max(int(_SECONDS / first_turn), _LEAST_TURNS), _MOST_TURNS)
        return np.array([[*map(self._time_once, models)] for _ in range(n_turns)])

    def seconds_of(self, *models: Attached) -> Float[np.ndarray, "turn model"]:
        """Does the same for models that are ready to run."""

        def as_it_is(model: Attached) -> ModelToTime:
            return lambda: nullcontext(model)

        return self.seconds([as_it_is(model) for model in models])

    def _time_once(self, opened: ModelToTime) -> float:
        with opened() as model, model.evaluating(), ExitStack() as stack:
            if self.dtype:
                stack.enter_context(upcast(model.module, self.dtype))
            inputs = {key: tensor.to(model.device) for key, tensor in self.inputs.items()}
            inputs = cast_floats(inputs, model.dtype)
            devices = {p.device for p in model.module.parameters() if not p.is_meta}
            _wait_for(devices)
            started = time.perf_counter()
            model.run(inputs)
            _wait_for(devices)
            return time.perf_counter() - started


def _wait_for(devices: Collection[torch.device]) -> None:
    """Returns once all queued work is done, since a value cannot be read before that."""
    for device in devices:
        torch.zeros(1, device=device).item()


def _bytes_at_widest_layer(model: Attached, one_example: Inputs) -> int:
    """Returns the most bytes that any layer's input and output take together."""
    sizes = [0]

    def measure(_layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        tensors = {value for value in (*arguments, output) if isinstance(value, torch.Tensor)}
        sizes.append(sum(tensor.nbytes for tensor in tensors if tensor.shape[:1] == (1,)))

    with model.evaluating(), ExitStack() as hooks:
        for layer in model.module.modules():
            if not list(layer.children()):
                hooks.enter_context(layer.register_forward_hook(measure))
        model.run(one_example)
    return max(sizes)


def _check_length(length: int, max_length: int | None) -> None:
    if max_length and length > max_length:
        raise HeadgaugeError(
            f"{option('latency_shape')} asks for {length} tokens, and the model takes at "
            f"most {max_length}."
        )


def _repeated_to(length: int, example: Inputs) -> Inputs:
    places = torch.arange(length) % example["input_ids"].shape[1]
    by_token = example.keys() & {"input_ids", "token_type_ids"}
    return example | {key: example[key][:, places] for key in by_token}
