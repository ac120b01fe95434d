"""Makes attention call its linear layers, where it would only hand their weights to torch.

fairseq's attention, for one, passes its layers' weights to `multi_head_attention_forward`. Those
layers are never called, so no hook on them would fire.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode

_SIGNATURE = inspect.signature(multi_head_attention_forward)
# For each input of that function, the argument that holds the weight which projects it.
_WEIGHT_OF = {"query": "q_proj_weight", "key": "k_proj_weight", "value": "v_proj_weight"}


def hands_over_weights(module: nn.Module) -> bool:
    """Returns whether the code of `module.forward` names `multi_head_attention_forward`."""
    forward: Any = getattr(type(module), "forward", None)
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and multi_head_attention_forward.__name__ in code.co_names


def forward_calling_layers(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs the forward pass of `attention`, in which its linear layers are really called."""
    with _LayersCalled(attention):
        return type(attention).forward(attention, *args, **kwargs)


class _LayersCalled(TorchFunctionMode):
    """Calls each linear layer outside torch's function, which gets the identity in its place."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        # Any other class could compute more than the weights that the model really uses.
        linears = [module for module in attention.modules() if type(module) is nn.Linear]
        self.layer_of_weight = {id(layer.weight): layer for layer in linears}

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not multi_head_attention_forward:
            return function(*args, **(kwargs or {}))
        arguments = _SIGNATURE.bind(*args, **(kwargs or {})).arguments
        out = self.layer_of_weight.get(id(arguments["out_proj_weight"]))
        if out is None:
            return function(**arguments)
        identity = torch.eye(out.in_features, dtype=out.weight.dtype, device=out.weight.device)
        if arguments.get("use_separate_proj_weight"):
            arguments |= self._projected_inputs(arguments, identity)
        out_correction = _bias_correction(_bias_of(out), arguments["out_proj_bias"])
        arguments.update(out_proj_weight=identity, out_proj_bias=None)
        z, pattern = function(**arguments)
        return out(z) + out_correction, pattern

    def _projected_inputs(self, arguments: dict[str, Any], identity: Tensor) -> dict[str, Any]:
        """Returns the arguments that change when the layers for Q, K and V are called beforehand.

        None change unless all three weights belong to layers.
        """
        layers = {}
        for input_name, weight_name in _WEIGHT_OF.items():
            layer = self.layer_of_weight.get(id(arguments.get(weight_name)))
            if layer is None:
                return {}
            layers[input_name] = layer
        layer_biases = torch.cat([_bias_of(layer) for layer in layers.values()])
        changes = {"in_proj_bias": _bias_correction(layer_biases, arguments["in_proj_bias"])}
        for input_name, layer in layers.items():
            changes[input_name] = layer(arguments[input_name])
            changes[_WEIGHT_OF[input_name]] = identity
        return changes


def _bias_of(layer: nn.Linear) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _bias_correction(layer_bias: Tensor, passed_bias: Tensor | None) -> Tensor:
    """Returns what to add to a layer's output, so that it has the bias which the model passed."""
    return -layer_bias if passed_bias is None else passed_bias - layer_bias
