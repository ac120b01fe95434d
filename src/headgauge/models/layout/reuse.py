"""Finds whose values a layer reads, where it makes none of its own.

The layer that makes the values is the *lender*, and one that reads them is a *borrower*. The trial
adds noise to a possible lender's values, and runs the whole model with the output of every head
held as it was. The noise cannot enter the residual stream, so it reaches a later head only by being
handed to it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from headgauge.models.attached.site import Site

# The noise is at least as large as the values. A head that reads it changes by order one, and any
# other head is given the very same input as before.
_LEAST_CHANGE = 1e-2


def link_to_lenders(sites: Sequence[Site], run: Callable[[], Any]) -> list[Site]:
    """Gives each borrower the values of its lender, and returns those for which none was found.

    `sites` are in order of execution, and `run` runs the whole model.
    """
    unlinked = [site for site in sites if site.architecture.fusion == "reused"]
    if not unlinked:
        return []
    model = _ModelWithHeadsHeld(sites, run)
    for lender in reversed(sites):
        if not unlinked:
            break
        if not _has_layer_of_values(lender):
            continue
        for borrower, kv_head_of in _borrowers_of(lender, unlinked, model).items():
            borrower.lender = lender
            borrower.rows = {"v": lender.rows["v"]}
            borrower.kv_head_of_original = kv_head_of
            lender.lends = True
            lender.value_gauge = "none"  # Its own `W_O` would undo a gauge, but no borrower's.
            unlinked.remove(borrower)
    return unlinked


def _has_layer_of_values(site: Site) -> bool:
    return "v" in site.rows and not site.lender and site.rows["v"].projection.is_module


def _borrowers_of(
    lender: Site, candidates: Sequence[Site], model: "_ModelWithHeadsHeld"
) -> dict[Site, tuple[int, ...]]:
    """Returns the candidates that read the lender's values, with the key-value head of each head.

    Each of a borrower's heads must be reached by exactly one of the lender's key-value heads, and
    each of those must reach some head.
    """
    values = lender.rows["v"]
    layer = values.projection.module
    reached = model.heads_reached_by(layer, values.index)
    readers = [site for site in candidates if site.d_head == lender.d_head and reached[site].all()]
    if not readers:
        return {}
    reached_by_kv_head = [model.heads_reached_by(layer, columns) for columns in values.index]
    borrowers = {}
    for site in readers:
        reaches = torch.stack([heads[site] for heads in reached_by_kv_head])  # (kv_head, head)
        if (reaches.sum(0) == 1).all() and reaches.any(1).all():
            borrowers[site] = tuple(reaches.int().argmax(0).tolist())
    return borrowers


class _ModelWithHeadsHeld:
    """Runs a model in which each head is observed, and then given the output that it had intact."""

    def __init__(self, sites: Sequence[Site], run: Callable[[], Any]) -> None:
        self.sites = sites
        self.run = run
        self.intact = self._head_outputs(held_at=None)

    def heads_reached_by(
        self, layer: nn.Module, columns: Tensor
    ) -> dict[Site, Bool[Tensor, " head"]]:
        """Returns which heads of each site change under noise on the layer's output `columns`."""

        def add_noise(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            output = output.clone()
            output[..., columns] += noise[..., columns].to(output) * output.std().clamp_min(1)
            return output

        with layer.register_forward_hook(add_noise):
            disturbed = self._head_outputs(held_at=self.intact)
        reached = {}
        for site in self.sites:
            before = self.intact[site][0].float().flatten(0, 1)  # (position, head, d_head)
            after = disturbed[site][0].float().flatten(0, 1)
            change = (after - before).norm(dim=(0, 2))
            reached[site] = (change > _LEAST_CHANGE * before.norm(dim=(0, 2))).cpu()
        return reached

    def _head_outputs(self, held_at: dict[Site, list[Tensor]] | None) -> dict[Site, list[Tensor]]:
        """Returns the `z` of each call of each site. The model goes on with `held_at`, if given."""
        outputs: dict[Site, list[Tensor]] = {site: [] for site in self.sites}

        def record_and_hold(site: Site, z: Tensor) -> Tensor:
            n_earlier_calls = len(outputs[site])
            outputs[site].append(z.clone())
            return z if held_at is None else held_at[site][n_earlier_calls].clone()

        with ExitStack() as stack:
            for site in self.sites:
                stack.enter_context(site.tap().showing(partial(record_and_hold, site), 1))
            self.run()
        return outputs
