"""The residual stream, as steps that read it and add to it.

Nothing here knows a norm or a position encoding. What a step would read from another stream is
found by calling its block again on that stream, with the steps before it silenced.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from headgauge.models.attached.scaling import Scaling
from headgauge.models.attached.site import Site
from headgauge.models.hooking.composite import Joined
from headgauge.models.hooking.patching import StopForward, forward_as
from headgauge.models.hooking.projection import Affine, Projection
from headgauge.models.hooking.tap import Activations, Tap
from headgauge.models.hooking.tracing import Call

Residual = Float[Tensor, "batch seq d_model"]
ROLES = ("q", "k", "v")


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """An attention site, an MLP, or another layer that is taken as a whole."""

    name: str
    inlets: tuple[nn.Module, ...]  # Their first input is all that the step reads.
    outlet: Tap  # What it puts out, before any norm that follows.
    linears: tuple[Projection, ...] = ()  # They need not run while the step is silenced.
    site: Site | None = None
    parallel: bool = False  # It reads its block's input, without what earlier steps have added.
    scaling: Scaling | None = None  # Between its outlet and the stream.
    heads_apart: bool = True  # Whether each head needs a call of its own to read its own input.

    @property
    def sources(self) -> list[str]:
        return [f"{self.name}H{head}" for head in self.site.heads] if self.site else [self.name]

    @cached_property
    def affines(self) -> dict[nn.Module, Affine]:
        return {projection.module: projection.read() for projection in self.linears}

    def head_writes(self, z: Activations) -> Float[Tensor, "head batch seq d_model"]:
        assert self.site
        n_heads, d_head = z.shape[2:]
        out = self.site.out
        weight = self.affines[out.module][0].T if out else torch.eye(n_heads * d_head)
        by_head = weight.to(z).unflatten(0, (n_heads, d_head))
        return torch.einsum("bshd,hde->hbse", z, by_head)


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    module: nn.Module
    steps: tuple[Step, ...]
    width: int
    seq_first: bool

    def tap(self, *, at_input: bool) -> Tap:
        place: dict[str, Any] = {"block": self.module, "seq_first": self.seq_first}
        return Tap(module=self.module, at_input=at_input, n_units=1, width=self.width, **place)


@dataclass(frozen=True, eq=False)
class Replay:
    """One call of a block, which can be made again on another stream."""

    block: Block
    call: Call

    def arriving(self, step: Step, stream: Residual, inlet: nn.Module) -> Tensor:
        """The first input of `inlet`, in the model's own shape, if `step` read `stream`."""
        seen: list[Tensor] = []

        def stop(_module: nn.Module, args: Any, kwargs: Any) -> NoReturn:
            seen.append(Call(args, kwargs).first)
            raise StopForward

        idle = [p for p in step.linears if p.module in step.inlets and p.module is not inlet]
        stopping = inlet.register_forward_pre_hook(stop, with_kwargs=True)
        with stopping, self._up_to(step, stream), _zeroed(idle):
            self._run(stream)
        return seen[0]

    def written(self, step: Step, output: Residual) -> Residual:
        """What the block adds to the stream when `step` puts out `output`."""
        with ExitStack() as stack:
            for other in self.block.steps:
                stack.enter_context(_forced(other, output if other is step else 0 * output))
            return self._run(torch.zeros_like(output))

    def heads(
        self, step: Step, streams: Mapping[int, Sequence[Residual]], *, apart: bool
    ) -> dict[int, Float[Tensor, "batch seq d_head"]]:
        """The output of some heads, each of which reads three streams: for q, k and v.

        Heads share a call unless they share keys and values, or must be kept `apart`.
        """
        assert step.site
        kv_head_of, rounds = step.site.kv_head_of.tolist(), list[dict[int, int]]()
        for unit in streams:
            group = 0 if apart else kv_head_of[unit]
            if (free := next((one for one in rounds if group not in one), None)) is None:
                rounds.append(free := {})
            free[group] = unit
        z: dict[int, Tensor] = {}
        for units in rounds:
            all_heads = self._attend(step, {unit: streams[unit] for unit in units.values()}, apart)
            z |= {unit: all_heads[unit] for unit in units.values()}
        return z

    def _attend(
        self, step: Step, streams: Mapping[int, Sequence[Residual]], apart: bool
    ) -> Sequence[Tensor]:
        site, seen = step.site, []
        assert site

        def stop(z: Activations) -> NoReturn:
            seen.append(z)
            raise StopForward

        first = next(iter(streams.values()))
        with ExitStack() as stack:
            if isinstance(site.attention, nn.MultiheadAttention):
                inputs = [self.arriving(step, stream, site.attention) for stream in first]
                stack.enter_context(
                    site.attention.register_forward_pre_hook(lambda _, args: (*inputs, *args[3:]))
                )
            else:
                for module, parts in self._projected(step, streams, apart).items():
                    stack.enter_context(module.register_forward_hook(_overwriting(parts)))
            stack.enter_context(self._up_to(step, first[1]))
            stack.enter_context(site.tap().showing(stop, len(first[1])))
            # Whatever else attention reads of its input, as a shared rotary key, goes with the key.
            self._run(first[1])
        return seen[0].unbind(2)

    def _projected(
        self, step: Step, streams: Mapping[int, Sequence[Residual]], apart: bool
    ) -> dict[nn.Module, list[tuple[Tensor, Tensor]]]:
        """For each linear layer, columns of its output with the values that they should have."""
        site, parts = step.site, dict[nn.Module, list[tuple[Tensor, Tensor]]]()
        assert site
        for unit, three in streams.items():
            for role, stream in zip(ROLES, three, strict=True):
                rows = site.rows[role]
                place = unit if role == "q" else int(site.kv_head_of[unit])
                module, columns = rows.projection.module, rows.owned if apart else rows.owned[place]
                if isinstance(rows.projection, Joined):
                    piece, within = divmod(
                        int(rows.owned[place, 0]), rows.projection.pieces[0].n_out
                    )
                    module = rows.projection.pieces[piece].module
                    columns = rows.owned[place] - rows.owned[place, 0] + within
                hidden, (weight, bias) = self.arriving(step, stream, module), step.affines[module]
                columns = columns.flatten().to(weight.device)
                values = functional.linear(hidden, weight[columns].to(hidden))
                values = values if bias is None else values + bias[columns].to(hidden)
                parts.setdefault(module, []).append((columns, values))
        return parts

    @contextmanager
    def _up_to(self, step: Step, like: Residual) -> Iterator[None]:
        with ExitStack() as stack, suppress(StopForward):
            for earlier in self.block.steps[: self.block.steps.index(step)]:
                stack.enter_context(_forced(earlier, torch.zeros_like(like)))
            yield

    def _run(self, stream: Residual) -> Residual:
        turned, first = self.block.seq_first, self.call.args[0]
        own = (stream.transpose(0, 1) if turned else stream).to(first).reshape(first.shape)
        # A copy, since blocks may add in place. The block's own hooks belong to the real pass.
        output = self.block.module.forward(own.clone(), *self.call.args[1:], **self.call.kwargs)
        output = output if isinstance(output, Tensor) else output[0]
        return (output.transpose(0, 1) if turned else output).reshape(stream.shape)


def _overwriting(parts: Sequence[tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    columns, values = (torch.cat(each, dim=-1) for each in zip(*parts, strict=True))
    return lambda _module, _args, output: output.index_copy(-1, columns.to(output.device), values)


@contextmanager
def _zeroed(linears: Sequence[Projection]) -> Iterator[None]:
    def zeros(width: int) -> Callable[..., Tensor]:
        return lambda x, *_, **__: x.new_zeros(*x.shape[:-1], width)

    with ExitStack() as stack:
        for projection in linears:
            stack.enter_context(forward_as(projection.module, zeros(projection.n_out)))
        yield


@contextmanager
def _forced(step: Step, output: Residual) -> Iterator[None]:
    forcing = step.outlet.showing(lambda own: output.to(own).reshape(own.shape), len(output))
    with _zeroed(step.linears), forcing:
        yield
