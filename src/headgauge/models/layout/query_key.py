"""Finds which gauges on Q and K a site allows.

Scores stay the same under any matrix on the keys with its inverse transpose on the queries, unless
something stands between the projections and their product. Rotary positions turn the coordinates
in pairs, which leaves a turn and a scale of each pair. A norm on Q and K leaves only signs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.errors import Unsupported
from headgauge.models.attached.site import Site
from headgauge.models.hooking.tracing import Call
from headgauge.models.layout.trial import Trial
from headgauge.tolerances import relative_error

Matrices = Float[Tensor, "kv_head d_key d_key"]
Pairs = tuple[tuple[int, int], ...]

_SIGN_DRAWS = 12  # Random signs agree within the true pairs by luck now and then.
_WORST_CONDITION = 1e3  # Beyond this, inverting a matrix in float32 would fail a right candidate.


@dataclass(frozen=True)
class QueryKeyGauge:
    """Describes a set of matrices that can act on a head's keys without changing its scores.

    Each of `pairs` of coordinates may be turned and scaled as one, and the other coordinates may
    mix freely. With `signs_only`, each pair and each other coordinate may only change its sign.
    """

    pairs: Pairs = ()
    signs_only: bool = False

    def narrow(self, r: Matrices, random: np.random.Generator) -> Matrices:
        """Returns random allowed matrices, which keep the entries of `r` that may be anything."""
        first, second = torch.tensor(self.pairs, dtype=torch.long).view(-1, 2).T
        if self.signs_only:
            signs = torch.from_numpy(random.choice([-1.0, 1.0], r.shape[:2]))
            signs[:, second] = signs[:, first]
            return torch.diag_embed(signs)

        is_free = torch.ones(r.shape[1], dtype=torch.bool)
        is_free[first] = False
        is_free[second] = False
        narrowed = r * (is_free[:, None] & is_free)

        half_turns, log2_scale = torch.from_numpy(random.uniform(-1, 1, (2, len(r), len(first))))
        typical_row_norm = r.square().sum(2).mean().sqrt()
        cos = 2**log2_scale * torch.cos(half_turns * torch.pi) * typical_row_norm
        sin = 2**log2_scale * torch.sin(half_turns * torch.pi) * typical_row_norm
        narrowed[:, first, first] = cos
        narrowed[:, first, second] = sin
        narrowed[:, second, first] = -sin
        narrowed[:, second, second] = cos
        return narrowed


def find_query_key_gauge(site: Site, call: Call) -> QueryKeyGauge:
    """Returns the widest candidate whose matrices leave the heads' output as it is.

    The weights are random, so a matrix that does not commute with what the module does to Q and K
    moves every pattern.
    """
    if "q" not in site.rows:
        raise Unsupported(f"Q and K are not known in {site.name}.")
    trial = Trial(site, call)
    d_key = site.rows["k"].index.shape[1]
    random = np.random.default_rng(0)

    def survives_a_draw(candidate: QueryKeyGauge) -> bool:
        r = candidate.narrow(trial.random_gauge("full", d_key).double(), random)
        if torch.linalg.cond(r).max() > _WORST_CONDITION:
            # A corner of a rotation can be nearly singular. Every candidate allows the identity.
            r = r + torch.eye(d_key) * 2
        z, _ = trial.run(trial.weights.with_query_key_gauge(r))
        return relative_error(z, trial.z) <= trial.tolerance

    for candidate in _candidates_widest_first(d_key):
        n_draws = _SIGN_DRAWS if candidate.signs_only else 1
        if all(survives_a_draw(candidate) for _ in range(n_draws)):
            return candidate
    raise Unsupported(f"A norm on Q and K leaves no query-key gauge in {site.name}.")


def _candidates_widest_first(d_key: int) -> Iterator[QueryKeyGauge]:
    for signs_only in (False, True):
        for pairs in _rotary_pairings(d_key):
            yield QueryKeyGauge(pairs, signs_only)


def _rotary_pairings(d_key: int) -> Iterator[Pairs]:
    """Yields each way in which rotary positions may pair coordinates, beginning with none."""
    yield ()
    # Adjacent pairs cover all coordinates: the slowest ones turn too little for a short trial to
    # tell them from free ones.
    yield tuple((i, i + 1) for i in range(0, d_key - 1, 2))
    # The other way pairs the two halves of the rotated coordinates. The usual sizes come first.
    for n_pairs in dict.fromkeys([d_key // 2, d_key // 4, d_key // 8, *range(1, d_key // 2)]):
        if n_pairs > 0:
            yield tuple((i, i + n_pairs) for i in range(n_pairs))
