"""Copies a module, so that no change to the copy can reach the original."""

import copy
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from headgauge.models.hooking.attention_kernel import drop_narrow_kernels
from headgauge.models.hooking.offloading import offloading_hooks, undo_offloading

M = TypeVar("M", bound=nn.Module)
_Copies = dict[int, Any]  # The memo of `deepcopy`: the copy of each object, by the original's id.
_CLOSURE_DEPTH = 4  # A function can be in its own closure, so following closures must end.


def independent_copy(
    module: M,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    only: Iterable[nn.Module] | None = None,
) -> M:
    """Returns a deep copy of `module`, in `dtype` and on `device` if those are given.

    Without `device`, every weight stays where it is, also over several devices or on disk. With
    `only`, the parameters of all other modules share their values with the original's.
    """
    copies = _not_to_copy(module, only)
    duplicate = copy.deepcopy(module, copies)
    for part in duplicate.modules():
        for name, value in vars(part).items():
            vars(part)[name] = _bound_to_copies(value, copies, _CLOSURE_DEPTH)
    if dtype is not None:
        if dtype.itemsize > 2:
            drop_narrow_kernels(duplicate)
        nn.Module.to(duplicate, dtype)  # Before moving: not every device has every dtype.
    if device is not None:
        undo_offloading(duplicate)
        nn.Module.to(duplicate, device)
    return duplicate


def _not_to_copy(module: nn.Module, only: Iterable[nn.Module] | None) -> _Copies:
    """Returns a memo that makes `deepcopy` pass over what the copy may share."""
    copies: _Copies = {}
    for part in module.modules():
        for hook in offloading_hooks(part):
            copies[id(hook.weights_map)] = hook.weights_map  # It is large, and only ever read.
    if only is not None:
        to_copy = {parameter for part in only for parameter in part.parameters()}
        for shared in set(module.parameters()) - to_copy:
            copies[id(shared)] = nn.Parameter(shared.detach(), shared.requires_grad)
    return copies


def _bound_to_copies(value: Any, copies: _Copies, depth: int) -> Any:
    """Returns `value`, referring to the copies of the modules that it refers to.

    `deepcopy` shares functions. One that is set on a module, as accelerate's `to` is, would
    therefore go on acting on the original.
    """
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if depth == 0:
        return value
    if isinstance(value, MethodType):
        function = _bound_to_copies(value.__func__, copies, depth - 1)
        owner = _bound_to_copies(value.__self__, copies, depth - 1)
        return MethodType(function, owner)
    if isinstance(value, FunctionType) and value.__closure__:
        cells = tuple(_cell_bound_to_copies(cell, copies, depth - 1) for cell in value.__closure__)
        function = FunctionType(
            value.__code__, value.__globals__, value.__name__, value.__defaults__, cells
        )
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
        return function
    return value


def _cell_bound_to_copies(cell: CellType, copies: _Copies, depth: int) -> CellType:
    if cell == CellType():  # It is empty.
        return cell
    contents = _bound_to_copies(cell.cell_contents, copies, depth)
    return cell if contents is cell.cell_contents else CellType(contents)
