"""Projections that are made of several linear layers: one for each head, or one with an adapter."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from headgauge.models.hooking.patching import evaluating, submodule
from headgauge.models.hooking.projection import Affine, Projection, outermost_linears
from headgauge.tolerances import relative_error


@dataclass(frozen=True)
class Joined(Projection):
    """The layer at the path `weight_name` in each entry of the list `module`, rows after rows."""

    pieces: tuple[Projection, ...] = ()

    @property
    def is_module(self) -> bool:
        return False

    @property
    def is_plain(self) -> bool:
        return all(piece.is_plain for piece in self.pieces)

    def require_plain(self) -> None:
        for piece in self.pieces:
            piece.require_plain()

    def read(self) -> Affine:
        weights, biases = zip(*(piece.read() for piece in self.pieces), strict=True)
        if all(bias is None for bias in biases):
            return torch.cat(weights), None
        zeros = weights[0].new_zeros(len(weights[0]))
        return torch.cat(weights), torch.cat([zeros if b is None else b for b in biases])

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        for piece, affine in self._shared_out(weight, bias):
            piece.write(*affine)

    @contextmanager
    def substituted(self, weight: Tensor, bias: Tensor | None) -> Iterator[None]:
        with ExitStack() as stack:
            for piece, affine in self._shared_out(weight, bias):
                stack.enter_context(piece.substituted(*affine))
            yield

    def _shared_out(self, weight: Tensor, bias: Tensor | None) -> list[tuple[Projection, Affine]]:
        count = len(self.pieces)
        biases = [None] * count if bias is None else bias.chunk(count)
        affines = zip(weight.chunk(count), biases, strict=True)
        return list(zip(self.pieces, affines, strict=True))


def projection_at(root: nn.Module, path: str) -> Projection | None:
    """A `*` in the path stands for every entry of a list."""
    before, star, after = path.partition("*.")
    module = submodule(root, before.rstrip("."))
    if module is None:
        return None
    if not star:
        return Projection.of(module) or _adapted(module)
    found = [projection_at(entry, after) for entry in module.children()]
    pieces = tuple(filter(None, found))
    if len(pieces) < len(found) or len({(piece.n_in, piece.n_out) for piece in pieces}) != 1:
        return None
    return Joined(module, pieces[0].n_in, len(pieces) * pieces[0].n_out, after, pieces=pieces)


def projections_in(root: nn.Module) -> dict[str, Projection]:
    """By path. A linear layer and the adapter around it count as one."""
    found = outermost_linears(root)
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in found):
        if parent and (whole := _adapted(root.get_submodule(parent))):
            found = {path: p for path, p in found.items() if not path.startswith(f"{parent}.")}
            found[parent] = whole
    return found


def _adapted(module: nn.Module) -> Projection | None:
    """A module that adds something thin to one linear layer, and still acts as a matrix."""
    children = filter(None, map(Projection.of, module.children()))
    base = max(children, key=lambda child: child.n_in * child.n_out, default=None)
    if base is None or not base.is_module:
        return None
    own = set(base.module.parameters())
    added = [p for p in module.parameters() if p not in own and p.ndim > 1]
    if not added or any(p.is_meta or min(p.shape) >= min(base.n_in, base.n_out) for p in added):
        return None
    noise = torch.randn(2, 1, 3, base.n_in, generator=torch.Generator().manual_seed(0))
    x, y = (10 * noise).to(added[0])
    try:
        with evaluating(module):
            first, second, middle = (module.forward(t) for t in (x, y, (x + y) / 2))
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError):
        return None  # It takes other arguments than a linear layer does.
    if not isinstance(middle, Tensor) or middle.shape != (1, 3, base.n_out):
        return None
    bent = relative_error(first - middle, middle - second)
    if not bent <= max(1e-3, 8 * torch.finfo(middle.dtype).eps):
        return None
    return Projection(module, base.n_in, base.n_out)
