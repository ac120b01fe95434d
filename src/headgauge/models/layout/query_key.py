"""Which gauges on Q and K a site allows, as its rotary positions and QK-norm leave them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headgauge.errors import Unsupported
from headgauge.models.attached.site import Site
from headgauge.models.hooking.tracing import Call
from headgauge.models.layout.trial import Trial
from headgauge.tolerances import relative_error


@dataclass(frozen=True)
class QueryKeyGauge:
    """Each of `pairs` may be turned and scaled as one; the other coordinates may mix freely."""

    pairs: tuple[tuple[int, int], ...] = ()
    signs_only: bool = False

    def narrow(self, r: Tensor, random: np.random.Generator) -> Tensor:
        """The allowed matrices that are made of the entries of the general matrices `r`."""
        a, b = torch.tensor(self.pairs, dtype=torch.long).view(-1, 2).T
        if self.signs_only:
            signs = torch.from_numpy(random.choice([-1.0, 1.0], r.shape[:2]))
            signs[:, b] = signs[:, a]
            return torch.diag_embed(signs)
        free = torch.ones(r.shape[1], dtype=torch.bool)
        free[a] = free[b] = False
        narrowed = r * (free[:, None] & free)
        angle, size = torch.from_numpy(random.uniform(-1, 1, (2, len(r), len(a))))
        cos, sin = (2**size * wave(angle * torch.pi) for wave in (torch.cos, torch.sin))
        typical = r.square().sum(2).mean().sqrt()
        narrowed[:, a, a] = narrowed[:, b, b] = cos * typical
        narrowed[:, a, b], narrowed[:, b, a] = sin * typical, -sin * typical
        return narrowed


def _candidates(size: int) -> Iterator[QueryKeyGauge]:
    # Adjacent pairs cover all coordinates: the slowest ones turn too little for a short trial to
    # tell them from free ones.
    adjacent = tuple((i, i + 1) for i in range(0, size - 1, 2))
    halves = dict.fromkeys([size // 2, size // 4, size // 8, *range(1, size // 2)])
    layouts = [(), adjacent, *(tuple((i, i + n) for i in range(n)) for n in halves if n)]
    for signs_only in (False, True):
        yield from (QueryKeyGauge(pairs, signs_only) for pairs in layouts)


def find_query_key_gauge(site: Site, call: Call) -> QueryKeyGauge:
    """The widest candidate that leaves the heads' output alone, on trial weights."""
    if "q" not in site.rows:
        raise Unsupported(f"Q and K are not known in {site.name}.")
    trial, size = Trial(site, call), site.rows["k"].index.shape[1]
    random = np.random.default_rng(0)

    def holds(candidate: QueryKeyGauge) -> bool:
        r = candidate.narrow(trial.matrices("full", len(site.kv_heads), size).double(), random)
        if torch.linalg.cond(r).max() > 1e3:  # A corner of a rotation can be nearly singular.
            r = r + torch.eye(size) * 2
        z, _ = trial.run(trial.weights.with_query_key_gauge(r))
        return relative_error(z, trial.z) <= trial.tolerance

    for candidate in _candidates(size):
        # Random signs pass by luck now and then.
        if all(holds(candidate) for _ in range(12 if candidate.signs_only else 1)):
            return candidate
    raise Unsupported(f"A norm on Q and K leaves no query-key gauge in {site.name}.")
