"""Takes steps of AdamW on the student, at a rate that the student's own gradients set.

A *rate* is a share of a tensor's typical entry, and a step of Adam changes every entry by about
that. Models differ many times over in the rate that they bear, so it is measured. The *slope* is
the share of a batch's error that a step would remove, to first order, for each unit of the rate.
Most of that share fits the batch alone, and is noise on any other. So the rate is a constant over
the slope, which is Polyak's step size, and leaves the noise at a fixed share of the error.
"""

import statistics
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.engine.running.passes import Passes
from headgauge.pruning.distilling.student import Student

_SHARE_OF_ERROR = 0.6  # What a step at the peak rate would remove of its own batch's error.
_MOST_RATE = 0.0125
_MEMORY = 0.98  # Of the recent errors and slope, from one step to the next.


class Trainer:
    """Holds the optimiser, the recent slope, and the recent errors, which balance the loss."""

    def __init__(self, student: Student) -> None:
        self._student = student
        self._parameters = list(student.parameters.values())
        groups = [
            {"params": [parameter], "size": size}
            for parameter, size in zip(self._parameters, _sizes(self._parameters), strict=True)
        ]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        self._scales: Tensor | None = None
        self._slope: Tensor | None = None

    def learn(self, lesson: Passes, share_of_peak_rate: float) -> None:
        """Takes one step. A lesson whose gradient is not finite teaches nothing."""
        errors = self._backward(lesson)
        slope = self._summed_slope() / len(errors)
        if not nn.utils.clip_grad_norm_(self._parameters, 1.0).isfinite():
            return
        self._scales = _recent(torch.stack(errors).mean(0), self._scales)
        self._slope = _recent(slope, self._slope)
        peak_rate = min(float(_SHARE_OF_ERROR / self._slope), _MOST_RATE)
        for group in self._optimiser.param_groups:
            group["lr"] = share_of_peak_rate * peak_rate * group["size"]
        self._optimiser.step()

    def _backward(self, lesson: Passes) -> list[Tensor]:
        """Sums the gradients of the lesson's batches, and returns the errors of each batch."""
        self._optimiser.zero_grad()
        all_errors = []
        for errors, gradients in lesson.map(lambda b: self._student.gradients(b, self._scales)):
            all_errors.append(torch.stack(errors))
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                gradient = gradient.contiguous()
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return all_errors

    def _summed_slope(self) -> Tensor:
        device = self._parameters[0].device
        slopes = [
            group["size"] * group["params"][0].grad.abs().sum().to(device)
            for group in self._optimiser.param_groups
        ]
        return torch.stack(slopes).sum().cpu()

    def state(self) -> dict[str, Any]:
        return {
            "weights": self._student.weights_in(self._student.model.dtype),
            "optimiser": self._optimiser.state_dict(),
            "scales": self._scales,
            "slope": self._slope,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._student.load(state["weights"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._scales, self._slope = state["scales"], state["slope"]


def _recent(latest: Tensor, before: Tensor | None) -> Tensor:
    return latest if before is None else latest.lerp(before, _MEMORY)


def _sizes(parameters: list[nn.Parameter]) -> list[float]:
    """Returns each tensor's root mean square, but at least that of the median matrix."""
    sizes = [float(parameter.detach().square().mean().sqrt()) for parameter in parameters]
    of_matrices = [size for size, p in zip(sizes, parameters, strict=True) if p.ndim > 1]
    least = statistics.median_high(of_matrices or sizes)
    return [max(size, least) for size in sizes]
