"""Cutting heads out of hand-written attention, which may take its head size from its input."""

import traceback
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.hooking.patching import map_tensors, tensors_in
from headgauge.models.hooking.standing import unedited
from headgauge.models.hooking.tracing import Call
from headgauge.models.surgery.cut import Surgery, cut
from headgauge.models.surgery.modeling_pruned import NarrowInput
from headgauge.tolerances import relative_error

SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
_NOT_THE_MODEL = ("torch", "headgauge", "einops", "accelerate", "contextlib")


def tolerance(dtype: torch.dtype) -> float:
    """How far a cut model may be from the masked one."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def cut_by_trial(model: Attached, keep: Mapping[str, Sequence[int]], surgery: Surgery) -> None:
    """As `cut`. A layer that then differs from the masked one gets a `NarrowInput`, if it helps."""
    sites = [s for s in model.sites if sorted(keep.get(s.name, s.heads)) != list(s.heads)]
    if not sites:
        return
    with model.evaluating(), unedited():
        calls = model.record(model.example)
        masked = {site: _masked(site, calls[site.attention], keep[site.name]) for site in sites}
    cut(sites, keep, surgery)

    def agrees(site: Site) -> bool:
        try:
            with model.evaluating(), unedited():
                output = _output(site, calls[site.attention])
        except torch.OutOfMemoryError:
            raise
        except SHAPE_ERRORS:
            return False
        same_shape = output.shape == masked[site].shape
        return same_shape and relative_error(output, masked[site]) <= tolerance(model.dtype)

    for site in sites:
        if not agrees(site):
            narrow = NarrowInput(site.attention, max(len(keep[site.name]), 1) * site.d_head)
            attempt = Surgery()
            for name in ("forward", "narrow_input"):
                attempt.set(vars(site.attention), name, narrow)
            surgery.include(attempt)
            if not agrees(site):  # The failure of the code as it was written says more.
                attempt.undo()


def failing_line(error: BaseException) -> str | None:
    """The file, number and text of the innermost line of the model's own code."""
    frames = zip(
        traceback.walk_tb(error.__traceback__),
        traceback.extract_tb(error.__traceback__),
        strict=True,
    )
    for (frame, _), at in reversed(list(frames)):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_MODEL:
            return f"{at.filename}:{at.lineno}" + (f", `{at.line}`" if at.line else "")
    return None


def _output(site: Site, call: Call) -> Tensor:
    args, kwargs = map_tensors(Tensor.clone, (call.args, call.kwargs))
    return tensors_in(site.attention(*args, **kwargs))[0]


def _masked(site: Site, call: Call, keep: Sequence[int]) -> Tensor:
    stays = torch.tensor([head in keep for head in site.heads])[:, None]
    with site.tap().showing(lambda z: z * stays.to(z), 1):
        return _output(site, call)
