"""A model's output at the scored rows, from which metrics take only what they need."""

import math
from typing import Any

import torch
from torch import Tensor

from headgauge.engine.running.kernels import linear
from headgauge.models.attached.unembedding import Unembedding
from headgauge.models.hooking.patching import tensors_in

_LOG2_E = 1 / math.log(2)


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class Output:
    """`rows` has one row for each scored position or example. `whole` is all that was returned."""

    def __init__(self, rows: Tensor, whole: Any = None) -> None:
        self.rows, self.whole = rows, whole

    @property
    def device(self) -> torch.device:
        """Of `whole`, which on several devices need not be that of `rows`."""
        return tensors_in([self.whole, self.rows])[0].device

    def dense(self, rows: slice) -> Tensor:
        return _wide(self.rows[rows])

    def pick(self, columns: Tensor) -> Tensor:
        return _wide(self.rows.gather(1, columns[:, None])[:, 0])

    def log_partition(self) -> Tensor:
        return torch.cat([_wide(part).logsumexp(1) for part in self.rows.split(128)])


class VocabularyChunks:
    """An unembedding in slices whose logits stay in the processor's cache."""

    def __init__(self, unembedding: Unembedding, kernel: str) -> None:
        self.unembedding = unembedding
        weight, bias = unembedding.weight, unembedding.bias
        size = 1024 if weight.device.type == "cpu" else 16384
        self.parts = [
            linear(kernel, weight[at : at + size], None if bias is None else bias[at : at + size])
            for at in range(0, len(weight), size)
        ]


class HiddenOutput(Output):
    """`rows` are hidden states. The logits are made a slice at a time, and never all held."""

    def __init__(self, rows: Tensor, chunks: VocabularyChunks) -> None:
        super().__init__(rows.to(chunks.unembedding.weight.device))
        self.chunks, self.unembedding = chunks, chunks.unembedding

    def dense(self, rows: slice) -> Tensor:
        raw = torch.cat([part(self.rows[rows]) for part in self.chunks.parts], dim=1)
        return _wide(self.unembedding.finish(raw))

    def pick(self, columns: Tensor) -> Tensor:
        raw = (_wide(self.rows) * self.unembedding.weight[columns]).sum(1)
        if self.unembedding.bias is not None:
            raw = raw + self.unembedding.bias[columns]
        # Rounded as the other logits are, so that a 16-bit loss cannot fall below zero.
        return _wide(self.unembedding.finish(raw.to(self.rows.dtype)))

    def log_partition(self) -> Tensor:
        shifts, sums = [], []
        for part in self.chunks.parts:
            logits = _wide(self.unembedding.finish(part(self.rows)))
            # In base two and in place, this costs a third of `logsumexp`.
            shift = logits.detach().amax(1, keepdim=True)
            sums.append(logits.sub_(shift).mul_(_LOG2_E).exp2_().sum(1))
            shifts.append(shift[:, 0])
        return (torch.stack(shifts) + torch.stack(sums).log()).logsumexp(0)
