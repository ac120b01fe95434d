"""Linear layers need not compute every position: not padding, not a prefix that another example
shares, and after the last attention nothing but the positions that are scored."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_WORTH_IT_BELOW = 0.94  # Share of rows kept; gathering them has a cost too.


@dataclass(frozen=True, eq=False)
class RowPlan:
    shape: tuple[int, ...]  # (batch, seq)
    keep: Tensor  # The flat positions to compute.
    spread: Tensor  # For every flat position, the computed row that stands in for it.


class RowSkipper:
    """Holds the plan in force while a forward pass runs."""

    def __init__(self) -> None:
        self.plan: RowPlan | None = None

    def wrap(self, linear: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            plan = self.plan
            if plan is None or x.shape[:-1] != plan.shape:
                return linear(x)
            computed = linear(x.flatten(0, 1).index_select(0, plan.keep))
            return computed.index_select(0, plan.spread).unflatten(0, plan.shape)

        return forward


def plan_rows(needed: Tensor, device: torch.device, tokens: Tensor | None = None) -> RowPlan | None:
    """With `tokens`, positions of a causal model that follow the same tokens share one row."""
    n_rows, length = needed.shape
    first = torch.arange(n_rows * length).view(n_rows, length)
    if tokens is not None:
        seen: dict[tuple[int, int], int] = {}
        firsts = []
        for row, ids in enumerate(tokens.tolist()):
            previous = -1
            for position, token in enumerate(ids):
                previous = seen.setdefault((previous, token), row * length + position)
                firsts.append(previous)
        first = torch.tensor(firsts).view(n_rows, length)
    keep = first[needed].unique()
    if not 0 < len(keep) < _WORTH_IT_BELOW * needed.numel():
        return None
    # Positions that are not needed get some other row: finite, and never looked at.
    spread = torch.searchsorted(keep, first.flatten()).clamp_max(len(keep) - 1)
    return RowPlan((n_rows, length), keep.to(device), spread.to(device))
