"""Says how far two results may lie apart and still count as equal.

Every check of the form "these two routes give the same output" compares `relative_error` with one
of the two tolerances here. A fault, such as a wrong slice, gives an error of order one.
"""

import torch
from torch import Tensor


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the Frobenius distance between the two, over the size of `expected`."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))


def step_tolerance(dtype: torch.dtype) -> float:
    """Returns the rounding error to allow where two routes differ in one operation."""
    return max(1e-5, 4 * torch.finfo(dtype).eps)


def pass_tolerance(dtype: torch.dtype) -> float:
    """Returns the rounding error to allow where two routes differ throughout a forward pass.

    Other kernels, padding or narrower matrices round differently in every layer.
    """
    return max(2e-4, 8 * torch.finfo(dtype).eps)
