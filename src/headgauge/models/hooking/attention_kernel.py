"""Lets a 16-bit transformers model run in a wider dtype than its attention kernel takes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from headgauge.models.hooking.patching import swapped

_KERNEL_SETTING = "_attn_implementation_internal"
_KERNELS_FOR_ANY_DTYPE = (None, "eager", "sdpa", "flex_attention")


@contextmanager
def any_dtype_attention(model: nn.Module) -> Iterator[None]:
    """Makes flash attention and its like give way to the model's own plain attention.

    Enter it before any weight is cast. Masks are made for the kernel, so a call that is to be
    made again is best recorded inside it too.
    """
    with ExitStack() as stack:
        for settings in _configs_with_narrow_kernel(model):
            stack.enter_context(swapped(settings, _KERNEL_SETTING, "eager"))
        yield


def drop_narrow_kernels(model: nn.Module) -> None:
    """Switches a copy that is about to be cast from flash attention to plain attention for good."""
    for settings in _configs_with_narrow_kernel(model):
        settings[_KERNEL_SETTING] = "eager"


def _configs_with_narrow_kernel(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Yields the attributes of each config that names a kernel which may take only 16 bits."""
    is_16_bit = any(p.is_floating_point() and p.element_size() == 2 for p in model.parameters())
    if not is_16_bit:
        return
    for module in model.modules():
        settings = getattr(vars(module).get("config"), "__dict__", {})
        if settings.get(_KERNEL_SETTING) not in _KERNELS_FOR_ANY_DTYPE:
            yield settings
