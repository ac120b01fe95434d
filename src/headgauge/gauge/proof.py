"""Proves on the model's own forward pass that the gauges of a flip experiment keep its output."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headgauge.errors import CheckFailed
from headgauge.gauge.applying import MAX_GAUGE_ERROR, not_a_gauge, run_gauged, run_in_widest_dtype
from headgauge.gauge.kinds import Drawer
from headgauge.models.attached.model import Attached
from headgauge.tolerances import pass_tolerance, relative_error

# These draws have no bound on their condition numbers, which in float32 costs more digits.
_MAX_ERROR_IN_FLOAT32 = 100 * pass_tolerance(torch.float32)


def output_errors(
    model: Attached, drawers: Sequence[Drawer], *, shared: bool
) -> tuple[torch.dtype, list[float]]:
    """Returns the dtype of the passes, and how far each drawer's gauges moved the output.

    A drawer has a pass with all its layers gauged. If passes are `shared`, the drawers take the
    layers in turn, which suits kinds that use the same freedom of a layer.
    """
    dtype, intact = run_in_widest_dtype(model)
    if shared:
        errors = _in_shared_passes(model, drawers, dtype, intact)
        if all(error < MAX_GAUGE_ERROR for error in errors):
            return dtype, errors
    errors = [relative_error(run_gauged(model, drawer.all(), dtype), intact) for drawer in drawers]
    limit = MAX_GAUGE_ERROR if dtype == torch.float64 else _MAX_ERROR_IN_FLOAT32
    for kind in dict.fromkeys(drawer.kind for drawer in drawers):
        gentlest = min(e for e, drawer in zip(errors, drawers, strict=True) if drawer.kind == kind)
        if not gentlest < limit:
            raise _refusal(kind, gentlest)
    return dtype, errors


def _in_shared_passes(
    model: Attached, drawers: Sequence[Drawer], dtype: torch.dtype, intact: Tensor
) -> list[float]:
    """Gives each drawer the error of the pass in which it had its layers."""
    positions = drawers[0].positions
    errors = []
    for number in range(math.ceil(len(drawers) / len(positions))):
        sharing = drawers[number * len(positions) : (number + 1) * len(positions)]
        gauges = {
            position: sharing[turn % len(sharing)].all()[position]
            for turn, position in enumerate(positions)
        }
        errors += [relative_error(run_gauged(model, gauges, dtype), intact)] * len(sharing)
    return errors


def _refusal(kind: str, error: float) -> Exception:
    if kind not in ("value", "orthogonal"):
        return not_a_gauge(kind, error)
    return CheckFailed(
        f"A gauge changed the model's output by {error:.2g}, so something outside these "
        "attention layers reads their values, and gauge results would be wrong."
    )
