"""What choosing and repairing need to know about a layer, accumulated over batches."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import Batch
from headgauge.data.dataset import Dataset
from headgauge.engine.collect import position_budget, real_positions
from headgauge.pruning.coherence import Coherence
from headgauge.pruning.draft import Draft

_SOFTENING = 2.0  # A sure classifier's gradients vanish, though large changes still sway it.


@dataclass(eq=False)
class Moments:
    """Weighted sums over positions of `x`, `y` and `xᵀy`, in float64."""

    weight: float = 0.0
    x: Any = 0.0
    y: Any = 0.0
    xy: Any = 0.0

    def add(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        """The products are taken in the dtype of `weights`."""
        y, weighted = y.to(weights), x.to(weights) * weights[:, None]
        self.weight += float(weights.sum())
        self.x = self.x + weighted.sum(0).cpu().double()
        self.y = self.y + (weights @ y).cpu().double()
        self.xy = self.xy + (weighted.T @ y).cpu().double()

    def fade(self, factor: float) -> None:
        vars(self).update({name: value * factor for name, value in vars(self).items()})

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    def means(self) -> tuple[Tensor, Tensor]:
        return self.x / max(self.weight, 1e-300), self.y / max(self.weight, 1e-300)

    def covariance(self, *, centred: bool) -> Tensor:
        second = self.xy / max(self.weight, 1e-300)
        return second - torch.outer(*self.means()) if centred else second


@dataclass(eq=False)
class Sensitivity:
    """`folds` are moments of `z` on two halves of the examples, and `gradients` those of the
    gradient at the layer's output.

    Positions count by the size of their gradient, so those that the output depends on (such as
    a class token) are not drowned by the rest. `by_position` is its mean at each position.
    """

    folds: tuple[Moments, Moments] = field(default_factory=lambda: (Moments(), Moments()))
    shrinkage: float = 0.0  # How little the covariance between heads could be trusted.
    gradients: Moments = field(default_factory=Moments)
    position_sums: Tensor = field(default_factory=lambda: torch.zeros(2, 0))

    def by_position(self, length: int) -> Tensor:
        sums, counts = self.position_sums
        means = sums / counts.clamp_min(1)
        typical = sums.sum() / counts.sum().clamp_min(1)
        means = torch.cat([means.where(counts > 3, typical), typical.expand(length)])[:length]
        return means / typical if typical > 0 else torch.ones(length)

    def add(self, z: Tensor, gradient: Tensor, real: Tensor, fold_of: Tensor) -> None:
        sizes = gradient.float().norm(dim=2) * real
        self.gradients.add(gradient[real], gradient[real], torch.ones_like(sizes[real]))
        new = torch.stack([sizes.sum(0), real.sum(0)]).cpu()
        length = max(new.shape[1], self.position_sums.shape[1])
        padded = (
            torch.nn.functional.pad(t, (0, length - t.shape[1])) for t in (new, self.position_sums)
        )
        self.position_sums = torch.add(*padded)
        for number, fold in enumerate(self.folds):
            own = real & (fold_of.to(real.device) == number)[:, None]
            # In float32, a gauge could push a head's weak directions under the rounding.
            fold.add(z[own].cpu(), z[own].cpu(), sizes[own].cpu().double())

    def fade(self, factor: float) -> None:
        for moments in (*self.folds, self.gradients):
            moments.fade(factor)


def accumulate(
    draft: Draft,
    data: Dataset,
    ids: Sequence[int],
    found: dict[int, Sensitivity],
    *,
    seed: Sequence[int],
    advance: Callable[[float], None],
    coherence: Coherence | None,
) -> None:
    """One forward and backward pass over `ids`. It needs no labels."""
    for batch in map(data.batch, data.plan(position_budget(draft.model) // 2, ids)):
        heads: dict[int, Tensor] = {}
        probes: dict[int, Tensor] = {}
        with draft.running(), torch.enable_grad(), ExitStack() as stack:
            for position, site in enumerate(draft.model.sites):
                if site.heads:
                    stack.enter_context(site.tap(_keeper(heads, position), n_rows=len(batch)))
                    module = draft.projection(position).module
                    stack.enter_context(module.register_forward_hook(_prober(probes, position)))
            output = draft.model.run(batch.inputs)
            direction = _random_direction(output.detach(), batch, data.spec.task, seed)
            gradients = torch.autograd.grad(
                output, [*probes.values()], direction, materialize_grads=True
            )
        effects, fold_of = {}, torch.tensor([ids.index(example) % 2 for example in batch.ids])
        for position, gradient in zip(probes, gradients, strict=True):
            site, z = draft.model.sites[position], heads[position]
            gradient = gradient.transpose(0, 1) if site.seq_first else gradient
            gradient = gradient.reshape(*z.shape[:2], -1)
            real = real_positions(site, batch.inputs, z)
            found.setdefault(position, Sensitivity()).add(z.flatten(2), gradient, real, fold_of)
            if coherence:
                at_heads = (gradient @ draft.projection(position).read()[0]).view(z.shape)
                effects[position] = (at_heads.float() * z).sum((1, 3))
        if coherence:
            coherence.add(effects)
        advance(len(batch))


def _keeper(heads: dict[int, Tensor], position: int) -> Callable[[Tensor], None]:
    return lambda z: heads.__setitem__(position, z.detach())


def _prober(probes: dict[int, Tensor], position: int) -> Callable[..., Tensor]:
    def add_probe(_module: Any, _args: Any, output: Tensor) -> Tensor:
        probes[position] = torch.zeros_like(output, requires_grad=True)
        return output + probes[position]

    return add_probe


def _random_direction(output: Tensor, batch: Batch, task: str, seed: Sequence[int]) -> Tensor:
    """A vector whose second moment is the curvature of the distance from this output."""
    direction = torch.zeros_like(output)
    for row, example in enumerate(batch.ids):
        random = np.random.default_rng([*seed, example])
        scored = torch.stack([mask[row] for mask in batch.masks.values()]).any(0).to(output.device)
        values = output[row][scored].float()
        if task in ("causal", "masked", "seq2seq"):  # The gradient of the loss on a sampled token.
            chances = values.softmax(-1)
            # Gumbel noise picks the same tokens despite rounding, which a running sum does not.
            gumbel = torch.from_numpy(random.gumbel(size=sum(values.shape))).to(values)
            shifted = gumbel.unfold(0, values.shape[1], 1)[: len(values)]
            picks = (values + shifted).argmax(1, keepdim=True)
            noise = chances.scatter_add_(1, picks, -torch.ones_like(picks).to(chances))
        else:
            noise = torch.from_numpy(random.choice([-1.0, 1.0], values.shape)).to(values)
            if task == "classify":
                chances = (values / _SOFTENING).softmax(-1)
                noise = noise * chances.sqrt()
                noise = noise - chances * noise.sum(-1, keepdim=True)
        direction[row][scored] = noise.to(output)
    return direction


def shrunk(covariance: Tensor, d_head: int, share: float, least: float = 1e-10) -> Tensor:
    """`covariance` with a `share` taken off all entries between different heads.

    Damping by the identity would depend on the gauge; this does not. Only `least` of a head's
    variance is added, since a dead or rank-deficient head would leave it singular.
    """
    n_heads = len(covariance) // d_head
    own = torch.block_diag(*[torch.ones(d_head, d_head)] * n_heads).bool()
    scales = covariance.diagonal().view(n_heads, d_head).mean(1).repeat_interleave(d_head)
    floor = torch.diag((scales * least).where(scales > 0, 1))
    return covariance.where(own, covariance * (1 - share)) + floor
