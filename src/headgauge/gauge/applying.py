"""Puts gauges into a model: for one forward pass, for a `with` block, or for good."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headgauge.errors import Unsupported
from headgauge.gauge.kinds import Gauge, Gauges
from headgauge.models.attached.alignment import renumber_alignment_heads
from headgauge.models.attached.model import Attached
from headgauge.models.attached.precision import widened
from headgauge.models.attached.site import Site
from headgauge.models.hooking.patching import during_calls, swapped
from headgauge.tolerances import pass_tolerance

# A change that moves the output further than this is no gauge. A gauge's condition number
# magnifies rounding, and many models compute parts in float32 whatever their dtype.
MAX_GAUGE_ERROR = 5 * pass_tolerance(torch.float32)


def not_a_gauge(kind: str, error: float) -> Unsupported:
    """Returns the refusal of a kind of gauge that changed the model's output."""
    hint = ""
    if kind == "permutation":
        hint = " (heads may be tied to their places by a position bias)"
    return Unsupported(
        f"This model has no {kind} gauge: trying one changed its output by {error:.2g}{hint}."
    )


@contextmanager
def applied(model: Attached, gauges: Gauges, dtype: torch.dtype, *, lazily: bool) -> Iterator[None]:
    """Makes the model run on gauged copies of its weights.

    With `lazily`, a site's copies exist only while its attention runs, which saves memory.
    """

    def gauged(site: Site, make_gauge: Callable[[], Gauge]) -> AbstractContextManager[Any]:
        weights = make_gauge().map_weights(site.read().to(torch.float64, "cpu"))
        return site.substituted(weights.to(dtype))

    with ExitStack() as stack:
        for position, make_gauge in gauges.items():
            site = model.sites[position]
            if new_tensors := make_gauge().new_tensors:
                for (module, name), tensor in new_tensors().items():
                    tensor = tensor.to(dtype).to(getattr(module, name).device)
                    stack.enter_context(swapped(module._parameters, name, tensor))
            elif lazily:
                stack.enter_context(during_calls(site.attention, partial(gauged, site, make_gauge)))
            else:
                stack.enter_context(gauged(site, make_gauge))
        yield


def run_gauged(model: Attached, gauges: Gauges, dtype: torch.dtype) -> Tensor:
    """Returns the output of one real forward pass on the model's example, with the gauges."""
    with model.evaluating(), widened(model, dtype), applied(model, gauges, dtype, lazily=True):
        return model.run_example()


def run_in_widest_dtype(model: Attached) -> tuple[torch.dtype, Tensor]:
    """Returns float64, or float32 if the model cannot run in that, and the intact output in it."""
    if model.device.type == "mps":
        return torch.float32, run_gauged(model, {}, torch.float32)
    try:
        return torch.float64, run_gauged(model, {}, torch.float64)
    except (RuntimeError, TypeError, NotImplementedError):  # Or float64 does not fit in memory.
        return torch.float32, run_gauged(model, {}, torch.float32)


@torch.no_grad()
def write(model: Attached, gauges: Gauges) -> None:
    """Writes the gauged weights over the model's."""
    for position, make_gauge in gauges.items():
        site = model.sites[position]
        gauge = make_gauge()
        if gauge.order is not None:
            renumber_alignment_heads(model, site, gauge.order)
        if gauge.new_tensors:
            for (module, name), tensor in gauge.new_tensors().items():
                parameter = getattr(module, name)
                parameter.copy_(tensor.to(parameter.dtype))
        else:
            old = site.read()
            site.write(gauge.map_weights(old.to(torch.float64, "cpu")).to(old.W_V.dtype))
