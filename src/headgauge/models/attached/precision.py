"""Runs a model in a wider dtype without holding a wider copy of all of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from headgauge.models.attached.model import Attached
from headgauge.models.hooking.attention_kernel import any_dtype_attention
from headgauge.models.hooking.patching import cast_floats, forward_as, upcast
from headgauge.models.hooking.projection import Projection, packed_linears


@contextmanager
def widened(model: Attached, dtype: torch.dtype) -> Iterator[None]:
    """Casts each block, and each module outside the blocks, for the length of its own call.

    A quantised layer runs as the matrix that it stands for, since its own arithmetic is narrow.
    """
    blocks = {site.block for site in model.sites}
    in_blocks = {module for block in blocks for module in block.modules()}
    quantised = {projection.module: projection for projection in packed_linears(model.module)}
    with any_dtype_attention(model.module), ExitStack() as stack:
        for module in model.module.modules():
            if module in blocks:
                to_cast = list(module.modules())
            elif module not in in_blocks and (module._parameters or module._buffers):
                to_cast = [module]
            else:
                continue
            forward = _forward_in_dtype(module, dtype, to_cast, quantised)
            stack.enter_context(forward_as(module, forward))
        yield


def _forward_in_dtype(
    module: nn.Module,
    dtype: torch.dtype,
    to_cast: Sequence[nn.Module],
    quantised: Mapping[nn.Module, Projection],
) -> Callable[..., Any]:
    """Returns a `forward` that casts its input, and the tensors of `to_cast` while it runs."""
    original = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), dtype)
        with ExitStack() as stack:
            # If `module` is itself a quantised layer, its `forward` is replaced once more below.
            stack.enter_context(forward_as(module, original))
            for part in to_cast:
                if part in quantised:
                    weight, bias = cast_floats(quantised[part].read(), dtype)
                    stack.enter_context(quantised[part].substituted(weight, bias))
                else:
                    stack.enter_context(upcast(part, dtype, recurse=False))
            return module.forward(*args, **kwargs)

    return forward
