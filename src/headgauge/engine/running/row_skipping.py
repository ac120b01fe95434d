"""Lets linear layers leave out positions whose values cannot change a score.

Those are padding, a prefix that another example of the batch shares, and after the last attention
every position that is not scored. A *row* is one position of one example.
"""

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

_WORTH_IT_BELOW = 0.94  # Of the rows that are computed, since gathering them has a cost too.


@dataclass(frozen=True, eq=False)
class RowPlan:
    """Says which rows of a batch are computed, and which of those stands in for each other row."""

    shape: tuple[int, ...]  # (batch, seq)
    computed: Int[Tensor, " computed"]  # Places among the flattened rows.
    stand_ins: Int[Tensor, " row"]  # Places among the computed rows.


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
            computed = linear(x.flatten(0, 1).index_select(0, plan.computed))
            return computed.index_select(0, plan.stand_ins).unflatten(0, plan.shape)

        return forward


@dataclass(eq=False)
class RowPlans:
    """Makes the plans for one batch, each on first use. None stands for no gain."""

    model: Attached
    batch: Batch
    first_position_only: bool  # A pooled output reads the first position alone.
    always: bool  # Plan even for a small gain.
    may_share: bool = True  # Examples of a causal model may share the rows of a common prefix.
    _late: dict[torch.Size, RowPlan | None] = field(default_factory=dict, init=False)

    def under(self, edits: Sequence[Edit]) -> RowPlan | None:
        """Returns the plan up to the last attention. Examples share rows until edits part them."""
        if not self.may_share or "token_type_ids" in self.batch.inputs:
            return self._unshared
        parting = [edit.positions for edit in edits if not edit.is_uniform]
        if not parting:
            return self._shared
        by_position = [where for where in parting if where is not None and where.shape[1] > 1]
        if len(by_position) < len(parting):  # Some edit parts the examples from their start.
            return self._unshared
        return self._early(share=True, edited=reduce(torch.logical_or, by_position).cpu())

    def late(self, z: Activations) -> RowPlan | None:
        """Returns the plan from the last attention on, whose output is `z`."""
        shape = z.shape[:2]
        if shape not in self._late:
            scored = self.batch.scored
            if scored.ndim == 1 and self.first_position_only:
                scored = (torch.arange(shape[1]) == 0).expand(shape)
            self._late[shape] = self._plan(scored, z.device) if scored.shape == shape else None
        return self._late[shape]

    @cached_property
    def _unshared(self) -> RowPlan | None:
        return self._early(share=False)

    @cached_property
    def _shared(self) -> RowPlan | None:
        return self._early(share=True)

    def _early(
        self, *, share: bool, edited: Bool[Tensor, "#batch seq"] | None = None
    ) -> RowPlan | None:
        """Leaves out padding, and in a causal model what follows the last scored position."""
        inputs = self.batch.inputs
        ids = inputs.get("input_ids")
        one_sequence = inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}
        seq_first = any(site.seq_first for site in self.model.sites)
        if ids is None or ids.ndim != 2 or not one_sequence or seq_first:
            return None
        if not self.model.spec.task.causal:
            real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
            return self._plan(real, self.model.device)
        needed = self.batch.scored.flip(1).cumsum(1).flip(1) > 0
        if edited is not None:  # As if a token stood there that no other example has.
            ids = torch.where(edited, -1 - torch.arange(len(ids))[:, None], ids)
        return self._plan(needed, self.model.device, ids if share else None)

    def _plan(
        self,
        needed: Bool[Tensor, "batch seq"],
        device: torch.device,
        tokens: Int[Tensor, "batch seq"] | None = None,
    ) -> RowPlan | None:
        """Plans the needed rows. With `tokens`, positions after the same tokens share a row."""
        if tokens is None:
            first_alike = torch.arange(needed.numel()).view_as(needed)
        else:
            first_alike = _first_with_same_prefix(tokens)
        computed = first_alike[needed].unique()
        most = 1 if self.always else _WORTH_IT_BELOW
        if not 0 < len(computed) < most * needed.numel():
            return None
        # Positions that are not needed get some other row: finite, and never looked at.
        stand_ins = torch.searchsorted(computed, first_alike.flatten()).clamp_max(len(computed) - 1)
        # A plan may be first needed inside the head loop, which must not wait for the device.
        computed = computed.to(device, non_blocking=True)
        return RowPlan(tuple(needed.shape), computed, stand_ins.to(device, non_blocking=True))


def _first_with_same_prefix(tokens: Int[Tensor, "batch seq"]) -> Int[Tensor, "batch seq"]:
    """Returns, for each row, the first of the flattened rows that has the same tokens up to it."""
    first_after: dict[tuple[int, int], int] = {}  # By the prefix's first row, and the next token.
    firsts: list[int] = []
    for example in tokens.tolist():
        first = -1
        for token in example:
            first = first_after.setdefault((first, token), len(firsts))
            firsts.append(first)
    return torch.tensor(firsts).view(tokens.shape)
