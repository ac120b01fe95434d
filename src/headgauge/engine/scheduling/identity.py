"""Whether a model is the one that an earlier run used: by its weights, and by what it computes.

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
from headgauge.models.attached.model import Attached

_VALUES_KEPT = 256  # Of each output.


def weights_digest(model: nn.Module) -> str:
    total = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        total.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        path, _, own = name.rpartition(".")
        owner = model.get_submodule(path)
        with align_module_device(owner) if has_offloaded_params(owner) else nullcontext():
            held = getattr(owner, own).detach()
            if type(held) is torch.Tensor and not held.is_meta:  # Packed weights have no bytes.
                total.update(held.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


@dataclass(frozen=True)
class Behaviour:
    """A sample of a model's output. Rounding differs between machines, so it cannot be hashed."""

    values: list[float]
    tolerance: float

    @staticmethod
    def of(model: Attached, inputs: Sequence[Inputs]) -> "Behaviour":
        values: list[float] = []
        with model.evaluating():
            for one in inputs:
                try:
                    output = model.run(one)
                except (RuntimeError, LookupError, ValueError, TypeError):
                    continue  # The engine's own check meets this too, and explains it.
                at = np.random.default_rng(0).integers(output.numel(), size=_VALUES_KEPT)
                values += output.flatten()[at].cpu().float().nan_to_num(0, 0, 0).tolist()
        return Behaviour(values, max(2e-5, torch.finfo(model.dtype).eps))

    def matches(self, values: Sequence[float]) -> bool:
        if len(values) != len(self.values):
            return False
        gap = np.linalg.norm(np.subtract(values, self.values))
        return bool(gap <= self.tolerance * np.linalg.norm(self.values))
