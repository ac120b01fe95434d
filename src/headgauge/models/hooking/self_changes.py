"""Undoes what a model does to itself in a forward pass.

BigBird, for one, replaces its sparse attention with full attention for good when it is given a
short input. That must reach neither the caller's model nor the next, longer input.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_ABSENT = object()
_Call = Callable[[dict[str, Tensor]], Tensor]


class _Change(NamedTuple):
    """Holds one entry of a dict that the model has set, added or removed."""

    table: dict[Any, Any]
    key: Any
    old: Any
    new: Any


class SelfChanges:
    """Notes how a model changes its attributes, submodules and buffers, and puts them back.

    Attributes:
        were_seen: Whether the model has changed itself in any block that was watched.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.were_seen = False
        self._changes: list[_Change] = []
        self._old_values: dict[Tensor, Tensor] = {}  # Of all tensors that are no weights.
        self._overwritten: set[Tensor] = set()
        self._last_shapes: list[torch.Size] | None = None
        self._depth = 0

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undoes the changes when the outermost such block ends.

        Until then they stand, so that a module's recorded call can be made again.
        """
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._undo()
                self._old_values.clear()

    def kept_from(self, run: _Call) -> _Call:
        """Returns `run`, such that an input of a new shape meets the model as the caller had it."""

        def guarded(inputs: dict[str, Tensor]) -> Tensor:
            with self.undone():
                shapes = [tensor.shape for tensor in inputs.values()]
                if shapes != self._last_shapes:
                    self._undo()
                self._last_shapes = shapes
                with self.watched():
                    return run(inputs)

        return guarded

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Notes what changes in the block, and silences the model's warnings about it."""
        tables = [(table, dict(table)) for table in _tables(self.model)]
        versions = _versions(tables)
        for tensor in versions.keys() - self._old_values.keys():
            self._old_values[tensor] = tensor.detach().clone()
        weights = _state_of_weights(self.model)
        silenced_up_to = logging.root.manager.disable
        logging.disable(max(silenced_up_to, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(silenced_up_to)
            # A model that converts its weights, as RWKV does, needs its record of having done so.
            if weights == _state_of_weights(self.model):
                for table, before in tables:
                    self._changes += _differences(table, before)
                self._overwritten.update(t for t in versions if t._version != versions[t])
                self.were_seen |= bool(self._changes or self._overwritten)

    def _undo(self) -> None:
        while self._changes:
            table, key, old, new = self._changes.pop()
            if table.get(key, _ABSENT) is not new:  # Somebody else has set it since.
                continue
            if old is _ABSENT:
                del table[key]
            else:
                table[key] = old
        while self._overwritten:
            tensor = self._overwritten.pop()
            tensor.detach().copy_(self._old_values[tensor])


def _tables(model: nn.Module) -> Iterator[dict[Any, Any]]:
    """Yields each module's attributes, and the dicts among them, such as its hooks and buffers."""
    for module in model.modules():
        yield vars(module)
        for name, value in vars(module).items():
            # Offloading puts in new parameters at every call, and takes them out again itself.
            if isinstance(value, dict) and name != "_parameters":
                yield value


def _versions(tables: list[tuple[dict[Any, Any], dict[Any, Any]]]) -> dict[Tensor, int]:
    """Returns torch's count of the writes to each plain tensor in the tables."""
    values = (value for table, _ in tables for value in table.values())
    return {x: x._version for x in values if type(x) is Tensor and not x.is_inference()}


def _state_of_weights(model: nn.Module) -> list[Any]:
    """Returns a value that differs once a weight has been written to, replaced or first built."""
    return [
        (weight._version, weight.data_ptr())
        for weight in model.parameters()
        if type(weight) is nn.Parameter and not weight.is_inference() and not weight.is_meta
    ]


def _differences(table: dict[Any, Any], before: Mapping[Any, Any]) -> Iterator[_Change]:
    for key in table.keys() | before.keys():
        old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
        if old is not new:
            yield _Change(table, key, old, new)
