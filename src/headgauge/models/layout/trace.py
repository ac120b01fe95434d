"""One traced forward pass of an unknown model, and what discovery asks of it."""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from headgauge.models.hooking.composite import projections_in
from headgauge.models.hooking.patching import map_tensors, tensors_in
from headgauge.models.hooking.tracing import Call, SoftmaxWatch, record_calls, record_flow
from headgauge.models.layout.prove import first_position_disturbed, positions_moved


def within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def relative(path: str, outer: str) -> str:
    return path[len(outer) :].lstrip(".")


class Trace:
    def __init__(self, model: nn.Module, run: Callable[[], Any]) -> None:
        self.model, self.run = model, run
        self.paths = {module: path for path, module in model.named_modules()}
        self.calls = record_calls((m for m in self.paths if any(True for _ in m.children())), run)
        self.flows = {m: flows[0] for m, flows in record_flow(self.paths, run).items()}
        every = projections_in(model)
        self.linear = {self.paths[m]: every[p] for m in self.flows if (p := self.paths[m]) in every}

    def linears_in(self, scope: str) -> list[str]:
        """Paths from the model, in order of execution."""
        return [path for path in self.linear if within(path, scope)]

    def readers_like(self, reader: nn.Module) -> list[str]:
        """The linear layers that are given the very tensor that `reader` is."""
        given = self.flows[reader].input
        return [path for path, p in self.linear.items() if self.flows[p.module].input is given]

    def has_side_path(self, path: str) -> bool:
        """Whether the layer is one of a wide and a thin one, which a wrapper gives its input to."""
        outer, module = path.rpartition(".")[0], self.linear[path].module
        wrapper = self.model.get_submodule(outer)
        sizes = sorted(self.linear[p].n_out for p in self.readers_like(module) if within(p, outer))
        if len(sizes) != 2 or wrapper not in self.calls:
            return False
        flow, thin = self.flows[wrapper], sizes[0] < min(sizes[1], self.linear[path].n_in)
        return thin and flow.input is self.flows[module].input and not self.attends(wrapper)

    def with_bare_projections(self) -> str | None:
        """The first module that attends, holds matrices of its own, and calls too few layers."""
        holders = [
            module
            for module in self.flows
            if any(p.ndim > 1 for p in module.parameters(recurse=False))
            and len(self.linears_in(self.paths[module])) < 2
        ]
        calls = record_calls(holders, self.run)
        return next((self.paths[m] for m in holders if self.attends(m, calls[m])), None)

    def attends(self, module: nn.Module, call: Call | None = None) -> bool:
        call = call or self.calls[module]
        args, kwargs = map_tensors(Tensor.clone, (call.args, call.kwargs))
        with SoftmaxWatch() as softmax:
            module(*args, **kwargs)
        return softmax.was_called

    def scope(self, v: str, out: str) -> str | None:
        """The smallest module that runs and holds both, unless they are in different blocks."""
        lists = (v.split(".")[:-1], out.split(".")[:-1])
        scope = ".".join(os.path.commonprefix(lists))
        while scope and self.model.get_submodule(scope) not in self.calls:
            scope = scope.rpartition(".")[0]
        for path in {".".join(parts[: n + 1]) for parts in lists for n in range(len(parts))}:
            parent = path.rpartition(".")[0]
            listed = isinstance(self.model.get_submodule(parent), nn.ModuleList)
            # An entry of a list is a block if it holds more than one projection.
            if listed and within(parent, scope) and sum(within(p, path) for p in self.linear) > 1:
                return None
        return scope if self.model.get_submodule(scope) in self.calls else None

    def mixes_positions(
        self, attention: nn.Module, v: str, out: str | None, *, softmax_only: bool
    ) -> bool:
        def heads() -> Tensor:
            call = self.calls[attention]
            args, kwargs = map_tensors(Tensor.clone, (call.args, call.kwargs))
            watched = self.linear[out].module if out else attention
            flow = record_flow([watched], lambda: attention(*args, **kwargs))[watched][0]
            return tensors_in(flow.input if out else flow.output)[0].flatten(0, -2)

        with SoftmaxWatch() as softmax:
            before = heads()
        if softmax_only and not softmax.was_called:
            return False
        with first_position_disturbed(self.linear[v].module, slice(None)):
            after = heads()
        return after.shape == before.shape and positions_moved(after, before) > 1

    def producer(self, reader: nn.Module, outer: str) -> str | None:
        """The norm inside `outer` whose output is `reader`'s input."""
        wanted = self.flows[reader].input if reader in self.flows else None
        for module, flow in self.flows.items():
            gain = module._parameters.get("weight")
            feeds = wanted is not None and flow.output is wanted
            if feeds and gain is not None and gain.ndim == 1 and within(self.paths[module], outer):
                return self.paths[module]
        return None
