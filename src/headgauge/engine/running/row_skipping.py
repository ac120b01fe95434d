"""Linear layers need not compute every position: not padding, not a prefix that another example
shares, and after the last attention nothing but the positions that are scored."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, reduce

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.variants.edits import Edit
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import swapped
from headgauge.models.hooking.tap import Activations

_WORTH_IT_BELOW = 0.94  # Share of rows kept; gathering them has a cost too.


@dataclass(frozen=True, eq=False)
class RowPlan:
    shape: tuple[int, ...]  # (batch, seq)
    keep: Tensor  # The flat positions to compute.
    spread: Tensor  # For every flat position, the computed row that stands in for it.


class RowSkipper:
    """Makes linear layers follow the plan that is in force."""

    plan: RowPlan | None = None

    def following(self, plan: RowPlan) -> AbstractContextManager[None]:
        return swapped(vars(self), "plan", plan)

    def wrap(self, linear: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            plan = self.plan
            if plan is None or x.shape[:-1] != plan.shape:
                return linear(x)
            computed = linear(x.flatten(0, 1).index_select(0, plan.keep))
            return computed.index_select(0, plan.spread).unflatten(0, plan.shape)

        return forward


@dataclass(eq=False)
class RowPlans:
    """The plans for one batch, each made on first use. None where there is nothing to gain."""

    model: Attached
    batch: Batch
    first_position_only: bool  # A pooled output reads the first position alone.
    always: bool  # Plan even for a small gain.
    _late: dict[torch.Size, RowPlan | None] = field(default_factory=dict)

    @cached_property
    def apart(self) -> RowPlan | None:
        """Without padding, and in a causal model without what follows the last scored position."""
        return self._early(share=False)

    @cached_property
    def shared(self) -> RowPlan | None:
        """Also with one row for the positions of a causal model that follow the same tokens."""
        return self._early(share="token_type_ids" not in self.batch.inputs)

    def under(self, edits: Sequence[Edit]) -> RowPlan | None:
        """Examples share rows until an edit treats them differently."""
        places = [edit.positions for edit in edits if not edit.is_uniform]
        if not places:
            return self.shared
        known = [chosen for chosen in places if chosen is not None]
        whole_rows = any(chosen.shape[1] == 1 for chosen in known)
        if whole_rows or len(known) < len(places) or "token_type_ids" in self.batch.inputs:
            return self.apart
        return self._early(share=True, edited=reduce(torch.logical_or, known).cpu())

    def late(self, z: Activations) -> RowPlan | None:
        """From the last attention on, whose output is `z`."""
        shape, scored = z.shape[:2], self.batch.scored
        if shape not in self._late:
            if scored.ndim == 1 and self.first_position_only:
                scored = (torch.arange(shape[1]) == 0).expand(shape)
            self._late[shape] = self._plan(scored, z.device) if scored.shape == shape else None
        return self._late[shape]

    def _early(
        self, *, share: bool, edited: Bool[Tensor, "#batch seq"] | None = None
    ) -> RowPlan | None:
        inputs, model = self.batch.inputs, self.model
        ids = inputs.get("input_ids")
        one_sequence = inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}
        turned = any(site.seq_first for site in model.sites)
        if ids is None or ids.ndim != 2 or not one_sequence or turned:
            return None
        if not model.spec.task.causal:
            real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
            return self._plan(real, model.device)
        needed = self.batch.scored.flip(1).cumsum(1).flip(1) > 0
        if edited is not None:  # As if a token stood there that no other example has.
            ids = torch.where(edited, -1 - torch.arange(len(ids))[:, None], ids)
        return self._plan(needed, model.device, ids if share else None)

    def _plan(
        self, needed: Tensor, device: torch.device, tokens: Tensor | None = None
    ) -> RowPlan | None:
        return _plan_rows(needed, device, tokens, 1 if self.always else _WORTH_IT_BELOW)


def _plan_rows(
    needed: Bool[Tensor, "batch seq"],
    device: torch.device,
    tokens: Int[Tensor, "batch seq"] | None,
    most: float,
) -> RowPlan | None:
    """None if the share `most` of the rows would be computed anyway."""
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
    if not 0 < len(keep) < most * needed.numel():
        return None
    # Positions that are not needed get some other row: finite, and never looked at.
    spread = torch.searchsorted(keep, first.flatten()).clamp_max(len(keep) - 1)
    # A plan may be first needed inside the head loop, which must not wait for the device.
    return RowPlan((n_rows, length), *(t.to(device, non_blocking=True) for t in (keep, spread)))
