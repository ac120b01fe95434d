"""Measures how alike heads are, pair by pair."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.engine.running.kernels import cpu_kernel, linear
from headgauge.geometry.spectra import HEADS_AT_ONCE, Factors

_MAX_SQUARED_COSINE_FOR_FLOAT32 = 0.98  # Above this, float32's rounding would show in the angle.
_MIN_PRODUCTS_FOR_FAST_KERNEL = 1e8  # For fewer multiplications, choosing one does not repay.


def _mirrored(upper: Tensor) -> Tensor:
    """Returns the symmetric matrix with this upper triangle."""
    return upper.triu() + upper.triu(1).T


def _times_transposed(a: Float[Tensor, "m k"], b: Float[Tensor, "n k"]) -> Float[Tensor, "m n"]:
    """Returns `a @ b.T`, by the fastest kernel if the matrices are large."""
    is_large = a.numel() * len(b) > _MIN_PRODUCTS_FOR_FAST_KERNEL
    kernel = cpu_kernel(a.dtype) if is_large and a.dtype == torch.float32 else "default"
    return linear(kernel, b.contiguous(), None)(a)


@dataclass(frozen=True, eq=False)
class RowSpaces:
    """Holds the row spaces of a layer's heads, and the products of their bases for every pair.

    These products are most of the work. Orthonormal factors lose no digits, so they are taken in
    the dtype of the rows.
    """

    factors: Factors
    # `products[a][b - a]` is `basis[b] @ basis[a].T`, for each head `b` from `a` on.
    products: list[Float[Tensor, "_later d d"]]

    @staticmethod
    def of(factors: Factors) -> "RowSpaces":
        basis = factors.basis()
        n_heads, d, _ = basis.shape
        products = []
        for first in range(0, n_heads, HEADS_AT_ONCE):
            later = basis[first:]
            block = _times_transposed(later.flatten(0, 1), later[:HEADS_AT_ONCE].flatten(0, 1))
            block = block.view(len(later), d, -1, d)
            products += [block[i:, :, i].contiguous() for i in range(block.shape[2])]
        return RowSpaces(factors, products)

    def product(self, a: int, b: int) -> Float[Tensor, "d d"]:
        """Returns `basis[b] @ basis[a].T`, for heads in either order."""
        return self.products[a][b - a] if b >= a else self.products[b][a - b].T

    def overlap_and_angle(self) -> tuple[Float[Tensor, "head head"], Float[Tensor, "head head"]]:
        """Returns the mean squared cosine of the principal angles, and the first one in degrees."""
        rank = self.factors.rank
        sum_of_squares = torch.zeros(len(rank), len(rank), dtype=torch.float64)
        top_square = torch.zeros_like(sum_of_squares)
        for head, products in enumerate(self.products):
            sum_of_squares[head, head:] = products.square().sum(2).double().sum(1)
            top_square[head, head + 1 :] = _top_squared_singular_value(products[1:])
        if close_pairs := (top_square > _MAX_SQUARED_COSINE_FOR_FLOAT32).nonzero().tolist():
            float64_basis = self.factors.combined(self.factors.whitening())
            for a, b in close_pairs:
                top_square[a, b] = _top_squared_singular_value(
                    float64_basis[a] @ float64_basis[b].T
                )
        n_angles = torch.minimum(rank[:, None], rank)
        angle = _mirrored(top_square.fill_diagonal_(1)).clamp(0, 1).sqrt().acos().rad2deg()
        overlap = _mirrored(sum_of_squares.clamp_max(n_angles)) / n_angles
        return overlap.where(n_angles > 0, torch.nan), angle.where(n_angles > 0, torch.nan)


def _top_squared_singular_value(matrices: Tensor) -> Tensor:
    return torch.linalg.eigvalsh((matrices @ matrices.mT).double())[..., -1]


def cosines(directions: Float[Tensor, "head n"]) -> Float[Tensor, "head head"]:
    """Returns |cos| for each pair of unit vectors, since a singular vector has no sign."""
    return (directions @ directions.T).abs().clamp_max(1)


def circuit_similarity(
    by_kv_head: RowSpaces, by_head: RowSpaces, kv_head_of: Int[Tensor, " head"]
) -> Float[Tensor, "head head"]:
    """Returns the Frobenius cosine of each pair of circuits.

    Head `h`'s circuit is its key-value head's rows in `by_kv_head`, transposed, times its rows in
    `by_head`: values and outputs, or keys and queries.
    """
    # Each circuit is a small core matrix between its two bases.
    cores = by_kv_head.factors.root()[kv_head_of].mT @ by_head.factors.root()
    cores = torch.nn.functional.normalize(cores.flatten(1), eps=1e-300).view_as(cores)
    cores = cores.to(by_head.factors.rows)
    kv_heads = kv_head_of.tolist()
    inner = torch.zeros(len(cores), len(cores), dtype=torch.float64)
    for head, right in enumerate(by_head.products):
        left = torch.stack([by_kv_head.product(kv_heads[head], other) for other in kv_heads[head:]])
        terms = (left @ cores[head]) * (cores[head:] @ right)
        inner[head, head:] = terms.sum(2).double().sum(1)
    norms = inner.diagonal().sqrt()
    return (_mirrored(inner) / (norms[:, None] * norms)).clamp(-1, 1)


def copying_score(
    w_v: Float[Tensor, "head d_model d_head"],
    w_o: Float[Tensor, "head d_head d_model"],
    round_trip: Float[Tensor, "d_model d_model"],
) -> Float[Tensor, " head"]:
    """Returns `Σλ / Σ|λ|` for embedding → OV → unembedding. A head that only copies scores 1.

    `round_trip` is unembedding @ embedding.
    """
    # Rotating a product's factors keeps its nonzero eigenvalues, and this rotation is d_head wide.
    written_back = _times_transposed(w_o.flatten(0, 1), round_trip.T.to(w_o)).view_as(w_o)
    eigenvalues = torch.linalg.eigvals((written_back @ w_v).double())
    return eigenvalues.sum(1).real / eigenvalues.abs().sum(1)
