"""Reads a model's tensors as they act, whether they are adapted, quantised or offloaded."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn

from headgauge.models.hooking.adapters import base_layer, is_adapter, ordinary
from headgauge.models.hooking.offloading import fetched
from headgauge.models.hooking.projection import Projection

Reader = Callable[[], Tensor]  # Reads one tensor when called, so that not all are held at once.


def tensors_in_effect(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Reader]]:
    """Yields each floating-point tensor, named and shaped as an ordinary checkpoint holds it."""
    projection = Projection.of(module)
    base = base_layer(module)
    base_projection = Projection.of(base)
    is_adapted_linear = base is not module and base_projection is not None
    if projection and projection.is_module and (is_adapted_linear or projection.is_packed):
        transposed = (base_projection or projection).transposed
        yield f"{prefix}weight", partial(_read_weight, projection, transposed=transposed)
        if getattr(base, "bias", None) is not None:
            yield f"{prefix}bias", partial(_read_bias, projection)
        return

    if is_adapter(module):
        module = ordinary(module)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is None or name in module._non_persistent_buffers_set:
            continue
        if tensor.is_floating_point():
            yield f"{prefix}{name}", partial(fetched, module, name)
    for name, child in module.named_children():
        yield from tensors_in_effect(child, f"{prefix}{name}.")


def _read_weight(projection: Projection, *, transposed: bool) -> Tensor:
    weight, _ = projection.read()
    return weight.T if transposed else weight


def _read_bias(projection: Projection) -> Tensor:
    weight, bias = projection.read()
    return weight.new_zeros(projection.n_out) if bias is None else bias
