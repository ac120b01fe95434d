"""Draws random gauge matrices, in float64."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.models.attached.site import ValueGauge


def generator_for(seed: int, position: int, draw: int) -> np.random.Generator:
    """Returns a generator for one site and draw, so that choosing layers changes no draw."""
    return np.random.default_rng((seed, position, draw))


def rotations(
    random: np.random.Generator, count: int, size: int, allowed: ValueGauge
) -> Float[Tensor, "count size size"]:
    """Returns orthogonal matrices, which only flip signs unless full ones are `allowed`."""
    noise = torch.from_numpy(random.standard_normal((count, size, size)))
    if allowed in ("sign", "diagonal"):
        return torch.diag_embed(noise.diagonal(dim1=1, dim2=2).sign())
    return torch.linalg.qr(noise).Q


def noisy_identities(
    random: np.random.Generator,
    count: int,
    size: int,
    allowed: ValueGauge,
    scale: float,
    max_condition: float | None,
) -> Float[Tensor, "count size size"]:
    """Returns Gaussian noise + `scale`·I, narrowed to what is `allowed`.

    Small singular values are raised until no condition number exceeds `max_condition`.
    """
    if allowed == "sign":
        return rotations(random, count, size, allowed)
    noise = torch.from_numpy(random.standard_normal((count, size, size)))
    if allowed == "diagonal":  # It is made as strong as the full matrix would be.
        noise = torch.diag_embed(noise.diagonal(dim1=1, dim2=2) * size**0.5)
    r = noise + scale * torch.eye(size)
    if max_condition is None:
        return r
    if allowed == "diagonal":
        entries = r.diagonal(dim1=1, dim2=2)
        floor = entries.abs().amax(1, keepdim=True) / max_condition
        return torch.diag_embed(entries.abs().maximum(floor).copysign(entries))
    u, sigma, vh = torch.linalg.svd(r)
    return u * sigma.maximum(sigma[:, :1] / max_condition)[:, None] @ vh


def strength_of(r: Float[Tensor, "count size size"]) -> float:
    """Returns `‖R − mI‖ / (|m| √size)`, with m the diagonal's mean. A mere rescaling gives 0."""
    size = r.shape[1]
    mean = r.diagonal(dim1=1, dim2=2).mean(1)
    distance = (r - mean[:, None, None] * torch.eye(size)).flatten(1).norm(dim=1)
    return float((distance / (mean.abs() * size**0.5)).mean())
