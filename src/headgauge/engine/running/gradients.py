"""Holds what a run needs to take gradients at points and for tensors, in one backward pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headgauge.models.attached.capabilities import Origin
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.hooking.tap import Activations


@dataclass(frozen=True, eq=False)
class PointGradient:
    """Holds the `activation` that arrives at a point, and the `gradient` at what leaves it.

    The two places differ only where the point is edited.
    """

    activation: Activations
    gradient: Activations

    def effect_of(self, new: Activations | float) -> Float[Tensor, "batch seq unit"]:
        """Returns how the objective changes, to first order, where a unit takes its `new` value."""
        wide = torch.promote_types(self.gradient.dtype, torch.float32)
        return (self.gradient.to(wide) * (new - self.activation)).sum(-1)


@dataclass(frozen=True, eq=False)
class Gradients:
    """Holds the result of one backward pass."""

    at: dict[Point, list[PointGradient]]  # For each point that was reached, one for each use.
    of_tensors: Sequence[Tensor]  # In the order in which they were asked for.


@contextmanager
def differentiating(model: Attached, tensors: Sequence[Tensor] = ()) -> Iterator[None]:
    """Records a graph for `tensors` and for no other weight, whatever the caller has set."""
    wanted = set(tensors)
    with model.evaluating(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if model.origin is not Origin.TABLE:  # Code written for inference may add in place.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_kept_safe, lambda x: x))
        # A weight that asks for a gradient makes every layer from there on keep its input.
        for tensor in {*model.module.parameters(), *wanted}:
            if tensor.requires_grad != (tensor in wanted):
                stack.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_(tensor in wanted)
        yield


def _kept_safe(tensor: Tensor) -> Tensor:
    """Copies what the backward pass will need, with the strides that its kernel may rely on.

    torch's `allow_mutation_on_saved_tensors` would copy less. But it knows a tensor by its address,
    so it misses a change to a slice, and takes a new tensor for one that was freed.
    """
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    tensor = tensor.detach()
    if is_weight or not tensor.numel():
        return tensor
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class GradientTaps:
    """Keeps what arrives at some points, and adds a zero to what leaves them.

    The gradient for that zero is the gradient at the point, and no weight has to ask for one.
    """

    def __init__(self, model: Attached, points: Sequence[Point], n_rows: int) -> None:
        self._model = model
        self._points = points
        self._n_rows = n_rows
        self._activations: dict[Point, list[Tensor]] = defaultdict(list)
        self._zeros: dict[Point, list[Tensor]] = defaultdict(list)

    def arriving(self) -> AbstractContextManager[None]:
        """Returns the taps that must be opened before any edit."""

        def keep(point: Point, activations: Activations) -> None:
            self._activations[point].append(activations.detach().clone())

        return self._showing(keep)

    def leaving(self) -> AbstractContextManager[None]:
        """Returns the taps that must be opened after all edits."""

        def add_zero(point: Point, activations: Activations) -> Activations:
            self._zeros[point].append(torch.zeros_like(activations, requires_grad=True))
            return activations + self._zeros[point][-1]

        return self._showing(add_zero)

    def gradients(self, objective: Tensor, tensors: Sequence[Tensor]) -> Gradients:
        """Makes the backward pass."""
        zeros = [zero for uses in self._zeros.values() for zero in uses]
        gradients = torch.autograd.grad(objective, [*zeros, *tensors], materialize_grads=True)
        gradient_of = dict(zip(zeros, gradients, strict=False))
        at = {
            point: [
                PointGradient(activation, gradient_of[zero])
                for activation, zero in zip(self._activations[point], uses, strict=True)
            ]
            for point, uses in self._zeros.items()
        }
        return Gradients(at, gradients[len(zeros) :])

    @contextmanager
    def _showing(self, see: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for point in self._points:
                tap = self._model.tap(point)
                stack.enter_context(tap.showing(partial(see, point), self._n_rows))
            yield
