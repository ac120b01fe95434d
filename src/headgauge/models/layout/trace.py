"""Records a forward pass of an unknown model, and answers discovery's questions about it.

Modules are named by their paths from the model, whose own path is empty.
"""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from headgauge.models.hooking.composite import projections_in
from headgauge.models.hooking.tracing import (
    Call,
    SoftmaxWatch,
    record_calls,
    record_flow,
    recording_flow,
)
from headgauge.models.layout.trial import first_position_disturbed, several_positions_moved


def within(path: str, outer: str) -> bool:
    """Returns whether `path` is `outer` or lies inside it."""
    return not outer or f"{path}.".startswith(f"{outer}.")


def nested(path: str, other: str) -> bool:
    """Returns whether either of two paths is within the other."""
    return within(path, other) or within(other, path)


def relative(path: str, outer: str) -> str:
    """Returns `path` as seen from `outer`, within which it lies."""
    return path[len(outer) :].lstrip(".")


def parent(path: str) -> str:
    return path.rpartition(".")[0]


class ModelTrace:
    """Holds what each module of a model received and returned on an example.

    Attributes:
        run: Runs the model on that example again.
        paths: The path of every module.
        calls: The first call of each module that ran and has children, in the order of calling.
        flows: The first input and output of each module that ran, in the order of returning.
        linears: Each linear layer that ran, by path, in order of execution.
    """

    def __init__(self, model: nn.Module, run: Callable[[], Any]) -> None:
        self.model = model
        self.run = run
        self.paths = {module: path for path, module in model.named_modules()}
        self.calls = record_calls([module for module in self.paths if list(module.children())], run)
        self.flows = {module: flows[0] for module, flows in record_flow(self.paths, run).items()}
        projections = projections_in(model)
        paths_that_ran = [self.paths[module] for module in self.flows]
        self.linears = {path: projections[path] for path in paths_that_ran if path in projections}

    def module_at(self, path: str) -> nn.Module:
        return self.model.get_submodule(path)

    def can_repeat(self, path: str) -> bool:
        """Returns whether the module at `path` has children and ran, so that its call is known."""
        return self.module_at(path) in self.calls

    def linears_in(self, outer: str) -> list[str]:
        """Returns the paths of the linear layers within `outer`, in order of execution."""
        return [path for path in self.linears if within(path, outer)]

    def linears_sharing_input(self, reader: nn.Module) -> list[str]:
        """Returns the paths of the linear layers that receive the very tensor `reader` does."""
        shared_input = self.flows[reader].input
        return [
            path
            for path, linear in self.linears.items()
            if self.flows[linear.module].input is shared_input
        ]

    def norm_feeding(self, reader: nn.Module, outer: str) -> str | None:
        """Returns the path of the norm within `outer` whose output is the input of `reader`."""
        if reader not in self.flows or self.flows[reader].input is None:
            return None
        for module, flow in self.flows.items():
            gain = module._parameters.get("weight")
            is_norm = gain is not None and gain.ndim == 1
            feeds_reader = flow.output is self.flows[reader].input
            if is_norm and feeds_reader and within(self.paths[module], outer):
                return self.paths[module]
        return None

    def enclosing_module(self, first: str, second: str) -> str | None:
        """Returns the path of the smallest module that ran and holds both linear layers.

        Returns None if the two are in different blocks, since no attention module spans those.
        """
        common_names = os.path.commonprefix([first.split(".")[:-1], second.split(".")[:-1]])
        enclosing = ".".join(common_names)
        while enclosing and not self.can_repeat(enclosing):
            enclosing = parent(enclosing)
        if self._is_in_a_block(first, enclosing) or self._is_in_a_block(second, enclosing):
            return None
        return enclosing if self.can_repeat(enclosing) else None

    def _is_in_a_block(self, linear: str, outer: str) -> bool:
        """Returns whether a block stands between `outer` and the linear layer inside it.

        A block is an entry of a list that holds more than one linear layer.
        """
        holder = parent(linear)
        while holder and within(parent(holder), outer):
            is_entry = isinstance(self.module_at(parent(holder)), nn.ModuleList)
            if is_entry and len(self.linears_in(holder)) > 1:
                return True
            holder = parent(holder)
        return False

    def mixes_positions(
        self, attention: nn.Module, v: str, out: str | None, *, needs_softmax: bool
    ) -> bool:
        """Returns whether the output of layer `v` at one position reaches `out` at others.

        Without `out`, it must reach the output of `attention`. This takes only two calls, and
        spares an MLP the many trials of a proof.
        """
        with SoftmaxWatch() as softmax:
            before = self._supposed_heads(attention, out)
        if needs_softmax and not softmax.was_called:
            return False
        with first_position_disturbed(self.linears[v].module, slice(None)):
            after = self._supposed_heads(attention, out)
        return after.shape == before.shape and several_positions_moved(after, before)

    def _supposed_heads(self, attention: nn.Module, out: str | None) -> Tensor:
        """Calls `attention`, and returns the input of `out` or else its output, by position."""
        watched = self.linears[out].module if out else attention
        with recording_flow([watched]) as flows:
            self.calls[attention].repeat(attention)
        first_call = flows[watched][0]
        z = first_call.input if out else first_call.output
        if z is None:
            raise LookupError("no tensor passed there")
        return z.flatten(0, -2)

    def has_adapter_beside(self, path: str) -> bool:
        """Returns whether the layer's parent gives its input to a wide and a thin layer.

        A tap on either would then miss what the other reads.
        """
        linear = self.linears[path]
        wrapper = self.module_at(parent(path))
        readers = [p for p in self.linears_sharing_input(linear.module) if within(p, parent(path))]
        if len(readers) != 2 or wrapper not in self.calls:
            return False
        narrower, wider = sorted(self.linears[reader].n_out for reader in readers)
        one_is_thin = narrower < min(wider, linear.n_in)
        passes_input_on = self.flows[wrapper].input is self.flows[linear.module].input
        return one_is_thin and passes_input_on and not attends(wrapper, self.calls[wrapper])

    def attention_with_bare_matrices(self) -> str | None:
        """Returns the path of the first module that attends, with matrices in place of layers."""
        holders = []
        for module in self.flows:
            has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
            if has_matrix and len(self.linears_in(self.paths[module])) < 2:
                holders.append(module)
        calls = record_calls(holders, self.run)
        for module in holders:
            if attends(module, calls[module]):
                return self.paths[module]
        return None


def attends(module: nn.Module, call: Call) -> bool:
    """Returns whether `module` calls an attention kernel, or a softmax that could be one."""
    with SoftmaxWatch() as softmax:
        call.repeat(module)
    return softmax.was_called
