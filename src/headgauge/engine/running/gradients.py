"""Activations with their gradients, at any points, from one forward and one backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Inputs
from headgauge.engine.variants.edits import Edit, applied
from headgauge.models.attached.capabilities import Origin
from headgauge.models.attached.model import Attached, Point
from headgauge.models.hooking.tap import Activations


@dataclass(frozen=True, eq=False)
class Gradient:
    """`activation` is what arrives at a point, and `gradient` is taken at what leaves it.

    The two places differ only where the point is edited.
    """

    activation: Activations
    gradient: Activations

    def times_activation(self) -> Float[Tensor, "batch seq unit"]:
        """To first order, how much the objective falls where a unit is zeroed."""
        wide = torch.promote_types(self.gradient.dtype, torch.float32)
        return (self.gradient.to(wide) * self.activation).sum(-1)


@contextmanager
def differentiating(model: Attached) -> Iterator[None]:
    """Gradients are recorded, but none for the weights, which need not ask for one either."""
    with model.evaluating(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if model.origin is not Origin.TABLE:  # Code written for inference may add in place.
            stack.enter_context(torch.autograd.graph.allow_mutation_on_saved_tensors())
        for weight in filter(lambda weight: weight.requires_grad, model.module.parameters()):
            # Otherwise the input of every layer would be kept, from the first on.
            stack.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


def gradients(
    model: Attached,
    inputs: Inputs,
    points: Sequence[Point],
    objective: Callable[[Any], Tensor],
    edits: Sequence[Edit] = (),
    run: Callable[[Inputs], Any] | None = None,
) -> dict[Point, Gradient]:
    """Of `objective(output)`, a scalar, at those of `points` that `inputs` reach.

    The output is the model's own, unless it is `run` in another way.
    """
    activations: dict[Point, Tensor] = {}
    offsets: dict[Point, Tensor] = {}
    n_rows = len(next(iter(inputs.values())))

    def keeping(point: Point) -> Callable[[Activations], None]:
        return lambda arriving: activations.update({point: arriving.detach().clone()})

    def offsetting(point: Point) -> Callable[[Activations], Activations]:
        def add_zero(leaving: Activations) -> Activations:
            offsets[point] = torch.zeros_like(leaving, requires_grad=True)
            return leaving + offsets[point]

        return add_zero

    with differentiating(model), ExitStack() as stack:
        for point in points:
            stack.enter_context(model.tap(point).showing(keeping(point), n_rows))
        stack.enter_context(applied(model, edits, n_rows))
        for point in points:
            stack.enter_context(model.tap(point).showing(offsetting(point), n_rows))
        # Copies, since tensors that were made in inference mode cannot be kept for a backward pass.
        value = objective(
            (run or model.run)({key: tensor.clone() for key, tensor in inputs.items()})
        )
        slopes = torch.autograd.grad(value, [*offsets.values()], materialize_grads=True)
    pairs = zip(offsets, slopes, strict=True)
    return {point: Gradient(activations[point], slope) for point, slope in pairs}
