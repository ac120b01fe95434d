"""Finds how a module from no library takes its input: as a tensor or a dict, and on which axes."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import raise_if_out_of_memory
from headgauge.models.attached.context import failure
from headgauge.models.attached.library import placed
from headgauge.models.attached.readout import ModelCall
from headgauge.models.hooking.patching import tensors_in
from headgauge.tolerances import pass_tolerance, relative_error

SEQUENCE_INPUTS = ("input_ids", "features")  # Their second axis counts positions.
_PREFERRED_OUTPUTS = ("logits", "sentence_embedding")
_NAMES_OF_TARGETS = ("targets", "target", "labels", "y")
# Whether a module takes the sequence axis first, and whether it returns it first, most usual first.
_AXIS_ORDERS = ((False, False), (True, True), (True, False), (False, True))


@dataclass(frozen=True, eq=False)
class Convention:
    """Calls `model` in its own way, on inputs and for an output that have the batch first."""

    model: Any
    parameter_names: Collection[str]  # Of the model's `forward`.
    takes_dict: bool = False
    takes_seq_first: bool = False
    gives_seq_first: bool = False
    targets_name: str | None = None  # The parameter that is given the input once more, as targets.

    def __call__(self, inputs: Inputs) -> Tensor:
        inputs = placed(self.model, inputs)
        returned = self._call_on_dict(inputs) if self.takes_dict else self._call_on_tensor(inputs)
        output = _main_output(returned, inputs)
        return output.transpose(0, 1).contiguous() if self.gives_seq_first else output

    def _in_models_order(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous() if self.takes_seq_first else tensor

    def _call_on_dict(self, inputs: Inputs) -> Any:
        if "input_ids" in inputs and "attention_mask" not in inputs:
            inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        return self.model({key: self._in_models_order(tensor) for key, tensor in inputs.items()})

    def _call_on_tensor(self, inputs: Inputs) -> Any:
        """Passes the first input by position, and the others by name."""
        kwargs = dict(inputs)
        x = self._in_models_order(kwargs.pop(next(iter(inputs))))
        attention_mask = kwargs.pop("attention_mask", None)
        if attention_mask is not None:
            if "attention_mask" in self.parameter_names:
                kwargs["attention_mask"] = attention_mask
            for name in ("src_key_padding_mask", "key_padding_mask"):  # These mark the padding.
                if name in self.parameter_names:
                    kwargs[name] = attention_mask == 0
        if self.targets_name:
            kwargs[self.targets_name] = x.contiguous()
        if isinstance(self.model, nn.MultiheadAttention):
            return self.model(x, x, x, **kwargs)
        return self.model(x, **kwargs)


def _main_output(returned: Any, inputs: Inputs) -> Tensor:
    """Returns the output with a known name, or else the first that is no scalar and no input."""
    if isinstance(returned, Mapping):
        preferred = [returned.get(name) for name in _PREFERRED_OUTPUTS]
    else:
        preferred = [getattr(returned, name, None) for name in _PREFERRED_OUTPUTS]
    echoed = {id(tensor) for tensor in inputs.values()}
    for tensor in tensors_in([*preferred, returned]):
        if tensor.ndim > 0 and tensor.is_floating_point() and id(tensor) not in echoed:
            return tensor
    raise ValueError("it returns no tensor with a row for each example")


def find_convention(model: Any, inputs: Inputs) -> Convention:
    """Returns how to call `model`. It is given targets only if it needs them to score every token.

    With targets some models return only their loss, and without them others only the last logits.
    """
    parameters = inspect.signature(model.forward).parameters
    plain = Convention(model, frozenset(parameters))
    later_names = list(parameters)[1:] if next(iter(inputs)) == "input_ids" else []
    name = next((n for n in later_names if n in _NAMES_OF_TARGETS and n not in inputs), None)
    if name == "targets" and parameters[name].default is inspect.Parameter.empty:
        return _with_axes_found(replace(plain, targets_name=name), inputs)
    without_targets = _with_axes_found(plain, inputs)
    if name is None or _scores_every_token(without_targets, inputs):
        return without_targets
    with_targets = replace(without_targets, targets_name=name)
    return with_targets if _scores_every_token(with_targets, inputs) else without_targets


def _scores_every_token(call: Convention, inputs: Inputs) -> bool:
    """Returns whether `call` runs, and gives a row of output for each token."""
    shapes = []
    failure(call.model, lambda x: shapes.append(call(x).shape[:-1]), inputs)
    return shapes == [inputs["input_ids"].shape]


def _with_axes_found(first: Convention, inputs: Inputs) -> Convention:
    """Returns the first convention under which examples keep apart, or else the first that runs.

    A model that is given its axes in the wrong order often runs, and attends across the batch. If
    no convention runs, this raises the error of the most usual one.
    """
    is_sequence = next(iter(inputs)) in SEQUENCE_INPUTS
    axis_orders = _AXIS_ORDERS if is_sequence else _AXIS_ORDERS[:1]
    errors = []
    for takes_dict in (False, True):
        able_to_run = []
        for takes_seq_first, gives_seq_first in axis_orders:
            call = replace(
                first,
                takes_dict=takes_dict,
                takes_seq_first=takes_seq_first,
                gives_seq_first=gives_seq_first,
            )
            try:
                with warnings.catch_warnings(action="ignore"):  # A wrong try is not the user's.
                    call(inputs)
                able_to_run.append(call)
                if not is_sequence or keeps_examples_apart(_finite_only(call), inputs):
                    return call
            except Exception as error:  # A model's own code can raise anything.
                raise_if_out_of_memory(error)
                errors.append(error)
        if able_to_run:
            return able_to_run[0]
    raise errors[0]


def _finite_only(run: ModelCall) -> ModelCall:
    """Returns `run` with zeros for NaN and infinity, which say nothing about the axes."""
    return lambda inputs: run(inputs).nan_to_num(0, 0, 0)


def first_example(inputs: Inputs) -> Inputs:
    """Returns the first example of a batch, as a batch of one."""
    return {key: tensor[:1] for key, tensor in inputs.items()}


def keeps_examples_apart(run: ModelCall, inputs: Inputs) -> bool:
    """Returns whether two different examples give in one batch what they give alone.

    Both are compared, since under a causal mask across the batch only the second sees the other.
    """
    first = first_example(inputs)
    second = {key: x if "mask" in key else x.roll(1, -1) for key, x in first.items()}
    together = run({key: torch.cat([first[key], second[key]]) for key in first})
    alone = torch.stack([run(first).flatten(), run(second).flatten()])
    if len(together) != 2 or together.numel() != alone.numel():
        return False
    return relative_error(together.reshape(2, -1), alone) <= pass_tolerance(alone.dtype)
