"""Measures how much each head's queries, keys and values read of what earlier heads write."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.geometry.layer import names_of_heads, read_layer
from headgauge.geometry.spectra import factor
from headgauge.models.attached.model import Attached
from headgauge.models.attached.weights import LayerWeights
from headgauge.progress import progress_bar
from headgauge.results.geometry import Composition


@dataclass(frozen=True, eq=False)
class _EarlierLayer:
    """Holds all that later layers need of an earlier one: a thin float32 factor for each head."""

    stack: str
    heads: slice  # Their places among all the model's heads.
    writes: Tensor


def measure_composition(model: Attached, *, fold_norms: bool) -> Composition | None:
    """Returns the Q, K and V scores of all pairs, or None if no layer has circuits to score."""
    names = [name for site in model.sites for name in names_of_heads(site)]
    scores = {role: np.full((len(names), len(names)), np.nan) for role in "qkv"}
    earlier_layers: list[_EarlierLayer] = []
    n_heads_so_far = 0
    with progress_bar("Composition", len(model.sites) * (len(model.sites) - 1) / 2) as advance:
        for position, site in enumerate(model.sites):
            heads = slice(n_heads_so_far, n_heads_so_far + len(site.heads))
            n_heads_so_far = heads.stop
            stack = site.architecture.stack
            has_values_from_elsewhere = site.lender or stack == "cross"
            if not site.heads or site.out is None or has_values_from_elsewhere:
                continue
            weights, precision = read_layer(model, position, fold_norms=fold_norms)
            reads_by_role, writes = _reads_and_writes(weights, precision)
            for earlier in earlier_layers:
                for role, reads in reads_by_role.items():
                    if earlier.stack == stack and earlier.writes.shape[2] == reads.shape[2]:
                        scores[role][earlier.heads, heads] = _scores(earlier.writes, reads).numpy()
                advance(1)
            earlier_layers.append(_EarlierLayer(stack, heads, writes))
    if not earlier_layers:
        return None
    d_model = earlier_layers[0].writes.shape[2]
    return Composition(heads=tuple(names), chance=d_model**-0.5, **scores)


def _reads_and_writes(weights: LayerWeights, precision: float) -> tuple[dict[str, Tensor], Tensor]:
    """Returns thin stand-ins for what the circuits read in each role, and for what they write."""
    weights = weights.to(torch.float64, "cpu")
    assert weights.W_O is not None
    kv_head_of = weights.kv_head_of.cpu()

    def thin(inner: Tensor, outer: Tensor) -> Tensor:
        """Returns rows with the same Gram matrix as the circuit `inner.T @ outer`."""
        return (factor(inner.contiguous(), precision).root().mT @ outer).float()

    values = weights.W_V.mT[kv_head_of]
    reads = {"v": thin(weights.W_O, values)}
    if weights.W_Q is not None and weights.W_K is not None:
        queries = weights.W_Q.mT
        keys = weights.W_K.mT[kv_head_of]
        reads["q"] = thin(keys, queries)
        reads["k"] = thin(queries, keys)
    return reads, thin(values, weights.W_O)


def _scores(
    writes: Float[Tensor, "earlier d d_model"], reads: Float[Tensor, "later e d_model"]
) -> Float[Tensor, "earlier later"]:
    """Returns `‖A B‖ / (‖A‖ ‖B‖)` in the Frobenius norm, for each earlier A and later B."""
    products = writes.flatten(0, 1) @ reads.flatten(0, 1).T
    norms = products.view(len(writes), -1, len(reads), reads.shape[1]).norm(dim=(1, 3))
    return norms / (writes.flatten(1).norm(dim=1)[:, None] * reads.flatten(1).norm(dim=1))
