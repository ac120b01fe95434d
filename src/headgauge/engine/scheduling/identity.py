"""Tells whether a model is the one that an earlier run used, by its weights and its outputs.

The weights alone miss a hook, the choice of an adapter, or a changed setting.
"""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import nn

from headgauge.batch import Inputs
from headgauge.errors import raise_if_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.tolerances import step_tolerance

_VALUES_KEPT = 256  # Of each output.


def weights_digest(model: nn.Module) -> str:
    """Returns a hash of the names, shapes and values of all parameters and buffers."""
    total = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        total.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        with align_module_device(owner) if has_offloaded_params(owner) else nullcontext():
            values = getattr(owner, attribute).detach()
            if type(values) is torch.Tensor and not values.is_meta:  # Packed ones have no bytes.
                total.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


@dataclass(frozen=True)
class Behaviour:
    """Holds a sample of a model's output, which rounds too variously to be hashed."""

    values: list[float]
    tolerance: float

    @staticmethod
    def of(model: Attached, inputs: Sequence[Inputs]) -> "Behaviour":
        values: list[float] = []
        with model.evaluating():
            for example in inputs:
                try:
                    output = model.run(example)
                except (RuntimeError, LookupError, ValueError, TypeError) as error:
                    raise_if_out_of_memory(error)
                    continue  # The engine's own check meets this too, and explains it.
                places = np.random.default_rng(0).integers(output.numel(), size=_VALUES_KEPT)
                values += output.flatten()[places].cpu().float().nan_to_num(0, 0, 0).tolist()
        # This is strict, since a change that is taken for rounding would bring back wrong numbers.
        return Behaviour(
            values, max(2 * step_tolerance(torch.float32), step_tolerance(model.dtype) / 4)
        )

    def matches(self, values: Sequence[float]) -> bool:
        if len(values) != len(self.values):
            return False
        gap = np.linalg.norm(np.subtract(values, self.values))
        return bool(gap <= self.tolerance * np.linalg.norm(self.values))
