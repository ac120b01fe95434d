"""Reads attention patterns out through the model's own attention, whatever kernel it uses.

With one-hot values, a head's output *is* its pattern. So each attention module is called again
on its recorded input, with values that mark `d_head` source positions at a time.
"""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from headgauge.errors import Unsupported
from headgauge.models.attached.site import Site
from headgauge.models.hooking.patching import StopForward, forward_as
from headgauge.models.hooking.standing import unedited
from headgauge.models.hooking.tracing import Call

_HeadOutputs = Float[Tensor, "batch seq head d_head"]


def read_pattern(site: Site, call: Call, *, n_rows: int) -> Float[Tensor, "batch head seq source"]:
    """Returns the weight that each head gives each source, in a call on `n_rows` examples."""
    if isinstance(site.attention, nn.MultiheadAttention):  # It can return its pattern itself.
        options = {"need_weights": True, "average_attn_weights": False}
        with unedited():
            _, pattern = site.attention(*call.args, **(call.kwargs | options))
        return pattern.float()
    _check_readable(site)

    attention = _AttentionOnChosenValues(site, call, n_rows)
    chunks = [attention.on_one_hot_values(first_source=0)]
    n_sources = attention.n_sources
    for first_source in range(site.d_head, n_sources, site.d_head):
        chunks.append(attention.on_one_hot_values(first_source))
    # Past the last source all projected values are zero, which leaves what any others add.
    from_others = attention.on_one_hot_values(first_source=n_sources) if site.other_values else 0
    if site.other_values:
        chunks = [chunk - from_others for chunk in chunks]
    if site.carried == "diagonal" or site.other_values == "added":
        # A pattern averages values of one to one, which leaves the gate or the mixing factor.
        gate = attention.on_values_of_one() - from_others
        chunks = [chunk / gate.where(gate != 0, 1) for chunk in chunks]
    return torch.cat(chunks, dim=-1)[..., :n_sources].transpose(1, 2)


def _check_readable(site: Site) -> None:
    if site.lender or site.architecture.fusion == "tied":
        raise Unsupported(f"Attention patterns cannot be read where {site.entanglement}.")
    if "sign" in (site.value_gauge, site.carried):
        raise Unsupported("Attention patterns cannot be read where the values are normalised.")
    if site.other_values == "memory" and site.carried != "full":
        raise Unsupported("Attention patterns cannot be read past both a memory and a gate.")


class _AttentionOnChosenValues:
    """Repeats one call of a site's attention, with the same chosen values in every head."""

    def __init__(self, site: Site, call: Call, n_rows: int) -> None:
        self.site = site
        self.call = call
        self.n_rows = n_rows
        self.n_sources = 0  # The first call shows it.
        # Q, K and V are projected only once. The key is a layer and the number of its call.
        self._projected: dict[tuple[nn.Module, int], Tensor] = {}

    def on_one_hot_values(self, first_source: int) -> _HeadOutputs:
        """Returns the heads' output when only source `first_source + i` has coordinate `i` set."""
        marked_sources = first_source + torch.arange(self.site.d_head)
        return self._head_outputs(lambda sources: sources[:, None] == marked_sources)

    def on_values_of_one(self) -> _HeadOutputs:
        """Returns the heads' output when every coordinate of every value is one."""
        d_head = self.site.d_head
        return self._head_outputs(
            lambda sources: torch.ones(len(sources), d_head, dtype=torch.bool)
        )

    def _head_outputs(
        self, values_at: Callable[[Tensor], Bool[Tensor, "source d_head"]]
    ) -> _HeadOutputs:
        site = self.site
        value_columns = site.rows["v"].by_module
        layers = dict.fromkeys(layer for rows in site.rows.values() for layer in rows.by_module)
        tapped: list[Tensor] = []

        def overwrite_values(layer: nn.Module, _args: Any, output: Tensor) -> Tensor:
            output = output.clone()
            by_example = output.transpose(0, 1) if site.seq_first else output
            if by_example.ndim != 3:
                by_example = by_example.view(self.n_rows, -1, by_example.shape[-1])
            self.n_sources = by_example.shape[1]
            values = values_at(torch.arange(self.n_sources))
            by_example[..., value_columns[layer]] = values[:, None].to(output)
            return output

        def record_and_stop(z: Tensor) -> NoReturn:
            tapped.append(z)
            raise StopForward

        with ExitStack() as stack, suppress(StopForward), unedited():
            stack.enter_context(site.tap().showing(record_and_stop, self.n_rows))
            for layer in layers:
                stack.enter_context(forward_as(layer, self._cached_forward(layer)))
            for layer in value_columns:
                stack.enter_context(layer.register_forward_hook(overwrite_values))
            self.call.repeat(site.attention)
        return tapped[0].float()

    def _cached_forward(self, layer: nn.Module) -> Callable[..., Tensor]:
        original = layer.forward
        call_numbers = itertools.count()

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            key = (layer, next(call_numbers))
            if key not in self._projected:
                self._projected[key] = original(*args, **kwargs)
            return self._projected[key].clone()

        return forward
