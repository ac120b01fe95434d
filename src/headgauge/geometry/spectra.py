"""Finds the singular values and top directions of heads and their circuits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

FLOAT64_PRECISION = 1e-12  # What is left of float64's digits after the algebra here.
HEADS_AT_ONCE = 4  # It bounds the memory of intermediate results.
_MIN_GRAM_RATIO = 1e-7  # Below this ratio of eigenvalues, a Gram matrix has lost too many digits.
_MIN_WIDTH_FOR_FLOAT32 = 1024  # In narrower layers, float64 costs nothing.
_MAX_CONDITION_FOR_FLOAT32 = 30  # Up to this, float32 can make rows orthonormal.


def storage_precision(weight: Tensor) -> float:
    """Returns the spacing of the narrowest float format that holds `weight` exactly.

    16-bit checkpoints are usually loaded as float32, and their rounding is still in them.
    """
    first_rows = weight[..., :1, :] if weight.ndim > 1 else weight  # They rule most formats out.
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if _is_exact_in(first_rows, dtype) and _is_exact_in(weight, dtype):
            return torch.finfo(dtype).eps
    return FLOAT64_PRECISION


def _is_exact_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def working_rows(weight: Tensor, precision: float) -> Tensor:
    """Returns the weight on the CPU, in float32 if it is wide and was stored so, else float64."""
    fits_float32 = precision >= torch.finfo(torch.float32).eps
    is_wide = weight.shape[2] >= _MIN_WIDTH_FOR_FLOAT32
    dtype = torch.float32 if fits_float32 and is_wide else torch.float64
    return weight.cpu().to(dtype).contiguous()


def _float64_chunks(rows: Tensor) -> Iterator[Tensor]:
    return (chunk.double() for chunk in rows.split(HEADS_AT_ONCE))


@dataclass(frozen=True, eq=False)
class Factors:
    """Holds the singular value decomposition `rows = left @ diag(sigma) @ basis` of each head.

    `sigma` is zero past the rank. It and `left` are in float64, whatever the rows are in. The basis
    is as large as the rows, so it is made only when it is asked for.
    """

    rows: Float[Tensor, "head d d_model"]
    left: Float[Tensor, "head d d"]
    sigma: Float[Tensor, "head d"]
    precision: float  # The relative rounding error in the rows.

    @property
    def rank(self) -> Tensor:
        return (self.sigma > 0).sum(1)

    def combined(self, mix: Float[Tensor, "head k d"]) -> Float[Tensor, "head k d_model"]:
        """Returns `mix @ rows`, in float64."""
        chunks = zip(mix.split(HEADS_AT_ONCE), _float64_chunks(self.rows), strict=True)
        return torch.cat([mix_chunk @ rows_chunk for mix_chunk, rows_chunk in chunks])

    def whitening(self) -> Float[Tensor, "head d d"]:
        """Returns the mix of rows that gives the basis, with rows of zeros past the rank."""
        return (self.left * self.sigma.reciprocal().where(self.sigma > 0, 0)[:, None]).mT

    def basis(self) -> Tensor:
        """Returns orthonormal rows that span each head's space, in the dtype of the rows."""
        if (self.sigma[:, 0] <= _MAX_CONDITION_FOR_FLOAT32 * self.sigma[:, -1]).all():
            return self.whitening().to(self.rows) @ self.rows
        return self.combined(self.whitening()).to(self.rows)

    def root(self) -> Tensor:
        """Returns for each head a square matrix with the same Gram matrix as its rows."""
        return self.left * self.sigma[:, None]

    def direction(self) -> Tensor:
        """Returns each head's top right singular vector, or NaN where there is no single one."""
        top = (self.left[:, None, :, 0].to(self.rows) @ self.rows)[:, 0].double()
        return unit(top).where(self.has_direction()[:, None], torch.nan)

    def has_direction(self) -> Bool[Tensor, " head"]:
        """Says of each head whether its top singular value stands clear of the second."""
        second = self.sigma[:, 1:2].sum(1)  # It is zero for a head of size one.
        return self.sigma[:, 0] - second > max(self.precision, 1e-6) * self.sigma[:, 0]


def factor(rows: Float[Tensor, "head d d_model"], precision: float) -> Factors:
    """Decomposes each head through its small Gram matrix, or by a real SVD where that is unsafe."""
    grams = torch.cat([chunk @ chunk.mT for chunk in _float64_chunks(rows)])
    sigma, left = _spectrum_of(grams)
    needs_svd = sigma[:, -1].square() < _MIN_GRAM_RATIO * sigma[:, 0].square()
    if needs_svd.any():
        _, d, d_model = rows.shape
        padded = torch.nn.functional.pad(rows[needs_svd].double(), (0, max(d - d_model, 0)))
        triangular = torch.linalg.qr(padded.mT, "r").R.mT
        left[needs_svd], sigma[needs_svd], _ = torch.linalg.svd(triangular)
    # Rounding every entry adds singular values of up to about this size.
    floor = 0.5 * precision * sigma.square().mean(1, keepdim=True).sqrt()
    return Factors(rows, left, sigma.where(sigma > floor, 0), precision)


def _spectrum_of(grams: Float[Tensor, "head d d"]) -> tuple[Tensor, Tensor]:
    """Returns the singular values and left vectors of `A`, largest first, from each `A Aᵀ`."""
    squares, vectors = torch.linalg.eigh(grams)
    return squares.flip(1).clamp_min(0).sqrt(), vectors.flip(2)


def unit(vectors: Float[Tensor, "head n"]) -> Float[Tensor, "head n"]:
    return vectors / vectors.norm(dim=1, keepdim=True)


def effective_rank(sigma: Float[Tensor, "head d"]) -> Float[Tensor, " head"]:
    """Returns the exponential of the entropy of the squared singular values. NaN if all are 0."""
    shares = sigma.square() / sigma.square().sum(1, keepdim=True)
    return torch.special.entr(shares).sum(1).exp()


@dataclass(frozen=True, eq=False)
class CircuitSpectrum:
    """Holds the singular values of each head's circuit, and its top direction on either side."""

    sigma: Float[Tensor, "head d"]
    reads: Float[Tensor, "head d_in"]
    writes: Float[Tensor, "head d_out"]


def circuit(first: Float[Tensor, "head d_in d"], second: Factors) -> CircuitSpectrum:
    """Returns the spectrum of each head's `first @ second.rows`, without forming that product."""
    d = first.shape[2]
    # An orthonormal basis on the right changes no singular value, so the square root suffices.
    reduced = (first @ second.root()).mT
    sigma, left = _spectrum_of(reduced @ reduced.mT)
    # Where the two factors miss each other, no more than this is left, and it is rounding.
    floor = second.precision / d * first.flatten(1).norm(dim=1) * second.sigma[:, 0] / d**0.5
    is_alive = sigma[:, 0] > floor
    sigma = sigma.where(is_alive[:, None], 0)
    reads = Factors(reduced, left, sigma, second.precision).direction()
    writes = unit(second.combined(reads[:, None] @ first)[:, 0])
    return CircuitSpectrum(sigma, reads, writes)


def ov_circuit(
    values: Factors, outputs: Factors, kv_head_of: Int[Tensor, " head"]
) -> CircuitSpectrum:
    """Returns the spectrum of each `W_V W_O`, worked out in the few directions that it reads."""
    in_value_basis = circuit(values.root()[kv_head_of].mT, outputs)
    mixes = (in_value_basis.reads[:, None] @ values.whitening()[kv_head_of])[:, 0]
    reads = [
        mix @ values.rows[kv_head].double() for mix, kv_head in zip(mixes, kv_head_of, strict=True)
    ]
    return replace(in_value_basis, reads=unit(torch.stack(reads)))


def response_direction(
    moment: Float[Tensor, "head d d"], outputs: Factors
) -> Float[Tensor, "head d_out"]:
    """Returns the top right singular vector of each head's writes `z W_O`, from `zᵀz` alone."""
    root = outputs.root()
    sigma, vectors = _spectrum_of(root.mT @ moment @ root)
    # This is the `z` that goes with the top eigenvector. What it writes is the direction.
    top_z = Factors(root.mT @ moment, vectors, sigma, FLOAT64_PRECISION).direction()
    return unit(outputs.combined(top_z[:, None])[:, 0])
