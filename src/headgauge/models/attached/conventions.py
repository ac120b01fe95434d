"""How a module from no library takes its input: a tensor or a dict, and which axis is the batch."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.library import placed
from headgauge.models.hooking.patching import tensors_in
from headgauge.tolerances import relative_error

_OUTPUT_NAMES = ("logits", "sentence_embedding")
_SEQUENCES = ("input_ids", "features")


@dataclass(frozen=True, eq=False)
class Convention:
    """A call of `model`, whose inputs and output here have the batch first."""

    model: Any
    parameters: Mapping[str, Any] = field(repr=False)
    takes_dict: bool = False
    takes_seq_first: bool = False
    gives_seq_first: bool = False

    def __call__(self, inputs: Inputs) -> Tensor:
        given = placed(self.model, inputs)
        output = self._with_dict(given) if self.takes_dict else self._with_tensor(given)
        get = output.get if isinstance(output, Mapping) else lambda n: getattr(output, n, None)
        found = tensors_in([*map(get, _OUTPUT_NAMES), output])
        echoed = {id(tensor) for tensor in given.values()}
        usable = (t for t in found if t.ndim and t.is_floating_point() and id(t) not in echoed)
        tensor = next(usable, None)
        if tensor is None:
            raise HeadgaugeError("it returns no tensor with a row for each example")
        return tensor.transpose(0, 1).contiguous() if self.gives_seq_first else tensor

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous() if self.takes_seq_first else tensor

    def _with_dict(self, given: Inputs) -> Any:
        features = dict(given)
        if "input_ids" in given and "attention_mask" not in given:
            features["attention_mask"] = torch.ones_like(given["input_ids"])
        return self.model({key: self._turned(tensor) for key, tensor in features.items()})

    def _with_tensor(self, given: Inputs) -> Any:
        rest = dict(given)
        x, real = self._turned(rest.pop(next(iter(rest)))), rest.pop("attention_mask", None)
        if real is not None and "attention_mask" in self.parameters:
            rest["attention_mask"] = real
        for name in ("src_key_padding_mask", "key_padding_mask"):
            if real is not None and name in self.parameters:
                rest[name] = real == 0
        if "targets" in self.parameters and not x.is_floating_point():
            rest["targets"] = x.contiguous()  # Without them, many models score one position.
        return self.model(
            *[x] * (3 if isinstance(self.model, nn.MultiheadAttention) else 1), **rest
        )


def find_convention(model: Any, inputs: Inputs) -> Convention:
    """The first under which examples keep apart, or else the first that runs.

    If none runs, the error is that of the most usual one.
    """
    parameters, sequence = inspect.signature(model.forward).parameters, next(iter(inputs))
    turns = [(False, False), (True, True), (True, False), (False, True)]
    runs, errors = [], []
    for takes_dict in (False, True):
        for turn in turns if sequence in _SEQUENCES else turns[:1]:
            call = Convention(model, parameters, takes_dict, *turn)
            try:
                with warnings.catch_warnings(action="ignore"):  # A wrong try is not the user's.
                    call(inputs)
                runs.append(call)
                if sequence not in _SEQUENCES or _keeps_examples_apart(call, inputs):
                    return call
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A model's own code can raise anything.
                errors.append(error)
        if runs:
            return runs[0]
    raise errors[0]


def _keeps_examples_apart(call: Convention, inputs: Inputs) -> bool:
    """Both rows are tried: across a causal axis, the first does not see the second."""
    first = {key: value[:1] for key, value in inputs.items()}
    key = next(iter(first))
    rows = first, first | {key: first[key].roll(1, -1)}
    together = call({key: torch.cat([row[key] for row in rows]) for key in first})
    alone = torch.cat([call(row).reshape(1, -1) for row in rows])
    if len(together) != 2 or together.numel() != alone.numel():
        return False
    error = relative_error(together.reshape(2, -1).nan_to_num(0, 0, 0), alone.nan_to_num(0, 0, 0))
    return error <= max(1e-4, 8 * torch.finfo(alone.dtype).eps)
