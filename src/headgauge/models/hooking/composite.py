"""Treats several linear layers as one projection: a layer for each head, or one and its adapter."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from headgauge.errors import MODEL_CODE_ERRORS, raise_if_out_of_memory
from headgauge.models.hooking.patching import evaluating, matmul_precision, submodule
from headgauge.models.hooking.projection import Affine, Projection, outermost_linears
from headgauge.tolerances import pass_tolerance, relative_error

_INPUT_SCALE = 10  # Large inputs reach the bend of a nonlinearity that is straight near zero.


@dataclass(frozen=True)
class Joined(Projection):
    """Stacks the rows of equally large linear layers, one from each entry of a list of modules.

    `module` is the list, and `weight_name` is the path of the layer within an entry.
    """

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
        return torch.cat(weights), torch.cat([zeros if bias is None else bias for bias in biases])

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        for piece, affine in self._split(weight, bias):
            piece.write(*affine)

    @contextmanager
    def substituted(self, weight: Tensor, bias: Tensor | None) -> Iterator[None]:
        with ExitStack() as stack:
            for piece, affine in self._split(weight, bias):
                stack.enter_context(piece.substituted(*affine))
            yield

    def _split(self, weight: Tensor, bias: Tensor | None) -> list[tuple[Projection, Affine]]:
        """Pairs each piece with its rows of `weight` and `bias`."""
        n_pieces = len(self.pieces)
        biases = [None] * n_pieces if bias is None else bias.chunk(n_pieces)
        affines = zip(weight.chunk(n_pieces), biases, strict=True)
        return list(zip(self.pieces, affines, strict=True))


def projection_at(root: nn.Module, path: str) -> Projection | None:
    """Returns the projection at `path`, if there is one. A `*` stands for every entry of a list."""
    module_path, star, path_in_entry = path.partition("*.")
    module = submodule(root, module_path.rstrip("."))
    if module is None:
        return None
    if star:
        return _joined(module, path_in_entry)
    return Projection.of(module) or _hand_written_adapter(module)


def _joined(entries: nn.Module, path_in_entry: str) -> Joined | None:
    pieces = []
    for entry in entries.children():
        piece = projection_at(entry, path_in_entry)
        if piece is None:
            return None
        pieces.append(piece)
    shapes = {(piece.n_in, piece.n_out) for piece in pieces}
    if len(shapes) != 1:
        return None
    n_in, n_out = shapes.pop()
    return Joined(entries, n_in, len(pieces) * n_out, path_in_entry, pieces=tuple(pieces))


def projections_in(root: nn.Module) -> dict[str, Projection]:
    """Returns the projections by path. A linear layer and the adapter around it count as one."""
    projections = outermost_linears(root)
    parents = dict.fromkeys(path.rpartition(".")[0] for path in projections)
    for parent in parents:
        adapter = _hand_written_adapter(root.get_submodule(parent)) if parent else None
        if adapter is None:
            continue
        for path in list(projections):
            if path.startswith(f"{parent}."):
                del projections[path]
        projections[parent] = adapter
    return projections


def _hand_written_adapter(module: nn.Module) -> Projection | None:
    """Returns `module` as a projection, if it is one linear layer plus a linear map of low rank."""
    children = [Projection.of(child) for child in module.children()]
    linears = [child for child in children if child is not None]
    base = max(linears, key=lambda linear: linear.n_in * linear.n_out, default=None)
    if base is None or not base.is_module:
        return None
    base_parameters = set(base.module.parameters())
    added = [p for p in module.parameters() if p not in base_parameters and p.ndim > 1]
    full_rank = min(base.n_in, base.n_out)
    if not added or any(matrix.is_meta or min(matrix.shape) >= full_rank for matrix in added):
        return None
    if not _is_affine(module, base.n_in, base.n_out, like=added[0]):
        return None
    return Projection(module, base.n_in, base.n_out)


def _is_affine(module: nn.Module, n_in: int, n_out: int, *, like: Tensor) -> bool:
    """Returns whether `module` maps the midpoint of two inputs to the midpoint of their outputs."""
    noise = torch.randn(2, 1, 3, n_in, generator=torch.Generator().manual_seed(0))
    x, y = (_INPUT_SCALE * noise).to(like)
    try:
        with evaluating(module), matmul_precision(tf32=False):
            at_x = module.forward(x)
            at_y = module.forward(y)
            at_midpoint = module.forward((x + y) / 2)
    except MODEL_CODE_ERRORS as error:
        raise_if_out_of_memory(error)
        return False  # It takes other arguments than a linear layer does.
    if not isinstance(at_midpoint, Tensor) or at_midpoint.shape != (1, 3, n_out):
        return False
    bend = relative_error(at_x - at_midpoint, at_midpoint - at_y)
    return bend <= pass_tolerance(at_midpoint.dtype)
