"""Holds a model's output at the scored rows, from which metrics take only what they need."""

import math
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.batch import NO_TOKEN
from headgauge.engine.running.kernels import linear
from headgauge.models.attached.unembedding import Unembedding
from headgauge.models.hooking.patching import tensors_in

ALL_ROWS = slice(None)
_LOG2_E = 1 / math.log(2)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class Output:
    """Holds one row for each scored position or example, such as the logits there.

    `whole` is all that the model returned. It is kept only for a metric of the user's.
    """

    def __init__(self, rows: Tensor, whole: Any = None) -> None:
        self.rows = rows
        self.whole = whole

    @property
    def device(self) -> torch.device:
        """Returns the device of `whole`, which on several devices need not be that of `rows`."""
        return tensors_in([self.whole, self.rows])[0].device

    def dense(self, rows: slice) -> Tensor:
        """Returns all values of some rows."""
        return _at_least_float32(self.rows[rows])

    def pick(self, columns: Int[Tensor, "row member"]) -> Float[Tensor, "row member"]:
        """Returns some values of each row. Where `columns` is padded, they are minus infinity."""
        columns = columns.to(self.rows.device)
        return self._at(columns.clamp_min(0)).masked_fill(columns == NO_TOKEN, -torch.inf)

    def _at(self, columns: Tensor) -> Tensor:
        return _at_least_float32(self.rows.gather(1, columns))

    def log_partition(self) -> Tensor:
        """Returns the log-sum-exp of each row."""
        return torch.cat([_at_least_float32(part).logsumexp(1) for part in self.rows.split(128)])


class VocabularyChunks:
    """Holds an unembedding in slices whose logits stay in the processor's cache."""

    def __init__(self, unembedding: Unembedding, kernel: str) -> None:
        self.unembedding = unembedding
        weight, bias = unembedding.weight, unembedding.bias
        size = 1024 if weight.device.type == "cpu" else 16384
        chunks = [slice(start, start + size) for start in range(0, len(weight), size)]
        self.parts = [
            linear(kernel, weight[at], None if bias is None else bias[at]) for at in chunks
        ]


class HiddenOutput(Output):
    """Holds hidden states as its `rows`, and makes logits of them only a slice at a time."""

    def __init__(self, rows: Tensor, chunks: VocabularyChunks) -> None:
        super().__init__(rows.to(chunks.unembedding.weight.device))
        self.chunks = chunks
        self.unembedding = chunks.unembedding

    def raw(self, rows: slice | Tensor) -> Tensor:
        """Returns the logits of some rows, before any scale or cap."""
        hidden = self.rows[rows]
        return torch.cat([part(hidden) for part in self.chunks.parts], dim=1)

    def dense(self, rows: slice) -> Tensor:
        return _at_least_float32(self.unembedding.finish(self.raw(rows)))

    def _at(self, columns: Tensor) -> Tensor:
        raw = (_at_least_float32(self.rows)[:, None] * self.unembedding.weight[columns]).sum(2)
        if self.unembedding.bias is not None:
            raw = raw + self.unembedding.bias[columns]
        # Rounded as the other logits are, so that a 16-bit loss cannot fall below zero.
        return _at_least_float32(self.unembedding.finish(raw.to(self.rows.dtype)))

    def log_partition(self) -> Tensor:
        """Where a gradient is wanted, it is taken slice by slice too, so no logits are held."""
        hidden = self.rows.detach().requires_grad_(self.rows.requires_grad)
        total = _at_least_float32(hidden.new_full((len(hidden),), -torch.inf))
        gradient = torch.zeros_like(_at_least_float32(hidden))
        for part in self.chunks.parts:
            finished = self.unembedding.finish(part(hidden))
            logits = _at_least_float32(finished.detach())
            # In base two and in place, this costs a third of `logsumexp`.
            shift = logits.amax(1)
            powers = logits.sub_(shift[:, None]).mul_(_LOG2_E).exp2_()
            before, total = total, torch.logaddexp(total, shift + powers.sum(1).log())
            if hidden.requires_grad:
                [of_part] = torch.autograd.grad(finished, hidden, powers.to(finished))
                gradient.mul_((before - total).exp()[:, None])
                gradient.addcmul_(of_part, (shift - total).exp()[:, None])
        if not hidden.requires_grad:
            return total
        return total + ((self.rows - hidden.detach()) * gradient).sum(1)
