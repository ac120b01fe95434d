"""Reads the norm that feeds attention, so that its gain and bias can be folded into its readers."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from headgauge.errors import Unsupported
from headgauge.models.attached.model import Attached
from headgauge.models.attached.per_head import Slot, slots_of
from headgauge.models.attached.site import Site
from headgauge.models.attached.weights import LayerWeights
from headgauge.models.hooking.adapters import ordinary
from headgauge.models.hooking.patching import submodule, swapped
from headgauge.models.hooking.projection import Projection
from headgauge.tolerances import pass_tolerance, relative_error


@dataclass(frozen=True, eq=False)
class InputNorm:
    """Describes a norm as `module(x) = normalised(x) * gain + bias`, in float64."""

    module: nn.Module
    gain: Tensor
    bias: Tensor
    offset: float  # What the module adds to its stored weight to get the gain, as Gemma adds one.
    centres: bool  # Whether it subtracts the mean, as LayerNorm does and RMSNorm does not.

    def times(self, factors: Tensor) -> "InputNorm":
        """Returns the norm whose output is `factors` times as large."""
        return replace(self, gain=self.gain * factors, bias=self.bias * factors)

    def fold(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Turns a reader `x @ weight + bias` of the norm's output into one of `normalised(x)`."""
        weight = weight.cpu().double()
        folded_bias = self.bias @ weight
        if bias is not None:
            folded_bias = folded_bias + bias.cpu().double()
        folded_weight = weight * self.gain[:, None]
        if self.centres:  # A centred input has no part along the mean, so that is never read.
            folded_weight = folded_weight - folded_weight.mean(-2, keepdim=True)
        return folded_weight, folded_bias

    def folded(self, weights: LayerWeights) -> LayerWeights:
        """Returns a layer's weights in float64, with the norm folded into Q, K and V."""
        tensors = weights.tensors()
        folded: dict[str, Tensor] = {}
        for role in "QKV":
            if f"W_{role}" in tensors:
                weight, bias = self.fold(tensors[f"W_{role}"], tensors.get(f"b_{role}"))
                folded |= {f"W_{role}": weight, f"b_{role}": bias}
        return replace(weights.to(torch.float64, "cpu"), **folded)


def input_norm(model: Attached, site: Site) -> InputNorm | None:
    """Returns the norm before the site's attention, or None, as in a post-norm model.

    What kind of norm it is shows in how it responds, and is not taken from its name.
    """
    module = submodule(site.block, site.architecture.norm)
    if module is None:
        return None
    layer = ordinary(module)
    if layer._parameters.get("weight") is None:
        return None
    stored = {
        name: model.store.rows(parameter).cpu().float()
        for name, parameter in layer.named_parameters(recurse=False)
    }
    if stored["weight"].shape != (site.rows["v"].projection.n_in,):
        return None

    def response(x: Tensor, *, weight: float) -> Tensor:
        """Calls the norm with one number as its whole weight, and its other parameters zero."""
        with ExitStack() as stack:
            for name, tensor in stored.items():
                constant = torch.full_like(tensor, weight if name == "weight" else 0)
                stack.enter_context(swapped(layer._parameters, name, constant))
            return type(layer).forward(layer, x)  # Past any hook that would move `x` to a device.

    x = torch.linspace(-1, 2, len(stored["weight"]))[None]
    offset = 1.0 if response(x, weight=0).any() else 0.0
    change_under_shift = relative_error(response(x + 1, weight=1), response(x, weight=1))
    return InputNorm(
        module=module,
        gain=stored["weight"].double() + offset,
        bias=stored.get("bias", torch.zeros_like(stored["weight"])).double(),
        offset=offset,
        centres=change_under_shift <= pass_tolerance(x.dtype),
    )


def norm_readers(site: Site) -> list[Projection]:
    """Returns every projection that reads the norm before the site's attention."""
    readers = [rows.projection for rows in site.rows.values()]
    for path in site.architecture.norm_readers:
        projection = Projection.of(submodule(site.block, path))
        if projection is not None:
            readers.append(projection)
    return list(dict.fromkeys(readers))


def rescaled(site: Site, norm: InputNorm, factors: Tensor) -> dict[Slot, Tensor]:
    """Returns float64 parameters that scale the norm's output, and undo that in its readers."""
    if ordinary(norm.module) is not norm.module:
        raise Unsupported(
            f"The norm of {site.name} cannot be rewritten, since it is adapted or offloaded."
        )
    parameters: dict[Slot, Tensor] = {(norm.module, "weight"): norm.gain * factors - norm.offset}
    if getattr(norm.module, "bias", None) is not None:
        parameters[norm.module, "bias"] = norm.bias * factors
    for projection in norm_readers(site):
        projection.require_plain()
        weight_slot, _ = slots_of(projection)
        weight, _ = projection.read()
        weight = weight.cpu().double() / factors
        parameters[weight_slot] = weight.T.contiguous() if projection.transposed else weight
    return parameters
