"""How alike the heads of a layer are, pair by pair."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.engine.running.kernels import cpu_kernel, linear
from headgauge.geometry.spectra import Factors

_HEADS_AT_ONCE = 4
_NEARLY_ONE = 0.98  # Above this squared cosine, float32 would show in the angle.


def _mirrored(upper: Tensor) -> Tensor:
    return upper.triu() + upper.triu(1).T


def product(a: Float[Tensor, "m k"], b: Float[Tensor, "n k"]) -> Float[Tensor, "m n"]:
    """`a @ b.T`, by the faster kernel where the size repays the choosing."""
    large = a.numel() * len(b) > 1e8 and a.dtype == torch.float32
    return linear(cpu_kernel(a.dtype) if large else "default", b.contiguous(), None)(a)


@dataclass(frozen=True, eq=False)
class Spaces:
    """The row spaces of a layer's heads. `between[a][b - a]` is `basis[b] @ basis[a].T`.

    These products are most of the work. Orthonormal factors lose no digits, so they are taken in
    the dtype of the rows.
    """

    factors: Factors
    between: list[Float[Tensor, "_later d d"]]

    @staticmethod
    def of(factors: Factors) -> "Spaces":
        basis, between = factors.basis(), []
        n_heads, d, _ = basis.shape
        for first in range(0, n_heads, _HEADS_AT_ONCE):
            rest = basis[first:]
            block = product(rest.flatten(0, 1), rest[:_HEADS_AT_ONCE].flatten(0, 1))
            block = block.view(len(rest), d, -1, d)
            between += [block[i:, :, i].contiguous() for i in range(block.shape[2])]
        return Spaces(factors, between)

    def overlap_and_angle(self) -> tuple[Float[Tensor, "head head"], Float[Tensor, "head head"]]:
        """The mean squared cosine of the principal angles, and the first of them in degrees."""
        rank = self.factors.rank
        overlap, cosine = torch.zeros(2, len(rank), len(rank), dtype=torch.float64)
        for head, cosines in enumerate(self.between):
            overlap[head, head:] = cosines.square().sum(2).double().sum(1)
            cosine[head, head + 1 :] = _top_square(cosines[1:])
        if (cosine > _NEARLY_ONE).any():
            basis = self.factors.combined(self.factors.whitening())
            for a, b in (cosine > _NEARLY_ONE).nonzero().tolist():
                cosine[a, b] = _top_square(basis[a] @ basis[b].T)
        smaller = torch.minimum(rank[:, None], rank)
        angle = _mirrored(cosine.fill_diagonal_(1)).clamp(0, 1).sqrt().acos().rad2deg()
        overlap = _mirrored(overlap.clamp_max(smaller)) / smaller
        return overlap.where(smaller > 0, torch.nan), angle.where(smaller > 0, torch.nan)


def _top_square(cosines: Tensor) -> Tensor:
    return torch.linalg.eigvalsh((cosines @ cosines.mT).double())[..., -1]


def cosines(directions: Float[Tensor, "head n"]) -> Float[Tensor, "head head"]:
    """|cos|, since a singular vector has no sign."""
    return (directions @ directions.T).abs().clamp_max(1)


def circuit_similarity(
    shared: Spaces, own: Spaces, kv_head_of: Int[Tensor, " head"]
) -> Float[Tensor, "head head"]:
    """The Frobenius cosine of the circuits `shared.rows[kv_head_of[h]].T @ own.rows[h]`."""
    # Each circuit is a small matrix between its two bases.
    cores = shared.factors.root()[kv_head_of].mT @ own.factors.root()
    cores = torch.nn.functional.normalize(cores.flatten(1), eps=1e-300).view_as(cores)
    cores, kv_heads = cores.to(own.factors.rows), kv_head_of.tolist()
    inner = torch.zeros(len(cores), len(cores), dtype=torch.float64)
    for head, (a, right) in enumerate(zip(kv_heads, own.between, strict=True)):
        left = [
            shared.between[a][b - a] if b >= a else shared.between[b][a - b].T for b in kv_heads
        ]
        terms = (torch.stack(left[head:]) @ cores[head]) * (cores[head:] @ right)
        inner[head, head:] = terms.sum(2).double().sum(1)
    norms = inner.diagonal().sqrt()
    return (_mirrored(inner) / (norms[:, None] * norms)).clamp(-1, 1)


def copying_score(
    w_v: Float[Tensor, "head d_model d_head"],
    w_o: Float[Tensor, "head d_head d_model"],
    round_trip: Float[Tensor, "d_model d_model"],
) -> Float[Tensor, " head"]:
    """`Σλ / Σ|λ|` for embedding → OV → unembedding; `round_trip` is unembedding @ embedding."""
    # Rotating a product keeps its nonzero eigenvalues, and this rotation is d_head wide.
    back = product(w_o.flatten(0, 1), round_trip.T.to(w_o)).view_as(w_o)
    eigenvalues = torch.linalg.eigvals((back @ w_v).double())
    return eigenvalues.sum(1).real / eigenvalues.abs().sum(1)


def composition(
    writes: Float[Tensor, "earlier d d_model"], reads: Float[Tensor, "later e d_model"]
) -> Float[Tensor, "earlier later"]:
    """`‖A B‖ / (‖A‖ ‖B‖)` in the Frobenius norm, from factors with the circuits' Gram matrices."""
    products = writes.flatten(0, 1) @ reads.flatten(0, 1).T
    norms = products.view(len(writes), -1, len(reads), reads.shape[1]).norm(dim=(1, 3))
    return norms / (writes.flatten(1).norm(dim=1)[:, None] * reads.flatten(1).norm(dim=1))
