"""Cuts heads out of hand-written attention, which may take its head size from its input."""

import traceback
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from headgauge.errors import raise_if_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.hooking.patching import map_tensors, tensors_in
from headgauge.models.hooking.standing import unedited
from headgauge.models.hooking.tracing import Call
from headgauge.models.surgery.cut import Surgery, cut, sites_losing_heads
from headgauge.models.surgery.modeling_pruned import NarrowInput
from headgauge.tolerances import pass_tolerance, relative_error

# What a model's code raises when its tensors have other sizes than it expects.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
_LIBRARIES = ("torch", "headgauge", "einops", "accelerate", "contextlib")


def cut_by_trial(model: Attached, keep: Mapping[str, Sequence[int]], surgery: Surgery) -> None:
    """Cuts as `cut` does, and tries a `NarrowInput` on each layer that then goes wrong.

    A layer is right if it gives what it gave with the same heads masked.
    """
    sites = sites_losing_heads(model.sites, keep)
    if not sites:
        return
    with model.evaluating(), unedited():
        calls = model.record(model.example)
        expected = [_masked_output(site, calls[site.attention], keep[site.name]) for site in sites]
    cut(sites, keep, surgery)
    for site, masked_output in zip(sites, expected, strict=True):
        call = calls[site.attention]
        if _gives(model, site, call, masked_output):
            continue
        narrow_input = NarrowInput(site.attention, max(len(keep[site.name]), 1) * site.d_head)
        attempt = Surgery()
        attempt.set(vars(site.attention), "forward", narrow_input)
        attempt.set(vars(site.attention), "narrow_input", narrow_input)
        surgery.on_undo(attempt.undo)
        if not _gives(model, site, call, masked_output):
            attempt.undo()  # The failure of the code as it was written tells the user more.


def failing_line(error: BaseException) -> str | None:
    """Returns the file, number and text of the innermost line of the model's code that raised."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    summaries = traceback.extract_tb(error.__traceback__)
    for frame, summary in zip(reversed(frames), reversed(summaries), strict=True):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES:
            place = f"{summary.filename}:{summary.lineno}"
            return f"{place}, `{summary.line}`" if summary.line else place
    return None


def _gives(model: Attached, site: Site, call: Call, expected: Tensor) -> bool:
    """Says whether the site's attention runs on the recorded call, and gives `expected`."""
    try:
        with model.evaluating(), unedited():
            output = _output(site, call)
    except SHAPE_ERRORS as error:
        raise_if_out_of_memory(error)
        return False
    if output.shape != expected.shape:
        return False
    return relative_error(output, expected) <= pass_tolerance(model.dtype)


def _output(site: Site, call: Call) -> Tensor:
    # The arguments are cloned, since attention may change them in place.
    args, kwargs = map_tensors(Tensor.clone, (call.args, call.kwargs))
    return tensors_in(site.attention(*args, **kwargs))[0]


def _masked_output(site: Site, call: Call, keep: Sequence[int]) -> Tensor:
    is_kept = torch.tensor([head in keep for head in site.heads])[:, None]
    with site.tap().showing(lambda z: z * is_kept.to(z), 1):
        return _output(site, call)
