"""Describes the residual stream as steps that read it and add to it.

Nothing here knows a norm or a position encoding. What a step would read from another stream is
found by calling its block again on that stream, with the steps before it silenced.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from headgauge.models.attached.points import Block, Point
from headgauge.models.attached.scaling import Scaling
from headgauge.models.attached.site import Rows, Site
from headgauge.models.hooking.composite import Joined
from headgauge.models.hooking.patching import StopForward, forward_as
from headgauge.models.hooking.projection import Affine, Projection
from headgauge.models.hooking.tap import Activations, Tap
from headgauge.models.hooking.tracing import Call

Residual = Float[Tensor, "batch seq d_model"]
HEAD_INPUTS = ("q", "k", "v")
# For some heads, by their places in the site, the three streams that they read for q, k and v.
HeadStreams = Mapping[int, Sequence[Residual]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """Describes an attention site, an MLP, or another layer that adds to the stream as a whole."""

    name: str
    inlets: tuple[nn.Module, ...]  # Their first input is all that the step reads.
    outlet: Tap  # What it puts out, before any norm that follows.
    linears: tuple[Projection, ...] = ()  # They need not run while the step is silenced.
    site: Site | None = None
    parallel: bool = False  # It reads its block's input, without what earlier steps have added.
    scaling: Scaling | None = None  # Between its outlet and the stream.
    heads_apart: bool = True  # Whether each head needs a call of its own to read its own input.

    @cached_property
    def sources(self) -> list[str]:
        """Names what it adds to the stream: each of its heads, or else the whole step."""
        return [f"{self.name}H{head}" for head in self.site.heads] if self.site else [self.name]

    @cached_property
    def affines(self) -> dict[nn.Module, Affine]:
        return {projection.module: projection.read() for projection in self.linears}

    @cached_property
    def head_readers(self) -> list[Projection]:
        """Returns the linear layers that compute queries, keys or values, and nothing else."""
        n_owned: Counter[nn.Module] = Counter()
        for rows in self.site.rows.values() if self.site else ():
            for module, index in rows.by_module.items():
                n_owned[module] += rows.owned[: len(index)].numel()
        return [linear for linear in self.linears if n_owned[linear.module] == linear.n_out]

    def head_writes(
        self, z: Activations, places: Sequence[int]
    ) -> Float[Tensor, "head batch seq d_model"]:
        """Returns `z @ W_O` for the heads at some places in the site."""
        assert self.site
        n_heads, d_head = z.shape[2:]
        out = self.site.out
        weight = self.affines[out.module][0].T if out else torch.eye(n_heads * d_head)
        by_head = weight.unflatten(0, (n_heads, d_head))[list(places)].to(z)
        return torch.einsum("bshd,hde->hbse", z[:, :, list(places)], by_head)


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockSteps:
    """Holds the steps of one block, in order of execution."""

    block: Block
    layer: int  # The block's place among the model's blocks.
    steps: tuple[Step, ...]
    width: int  # Of the residual stream.

    @property
    def input(self) -> Point:
        return Point(self.layer, "block_in")

    @property
    def output(self) -> Point:
        return Point(self.layer, "block_out")


@dataclass(frozen=True, eq=False)
class BlockCall:
    """Holds one call of a block, which can be made again on another stream."""

    block: Block
    steps: tuple[Step, ...]
    call: Call

    def arriving(self, step: Step, stream: Residual, inlet: nn.Module) -> Tensor:
        """Returns the first input of `inlet`, in the model's own shape, if `step` read `stream`."""
        inputs: list[Tensor] = []

        def stop(_module: nn.Module, args: Any, kwargs: Any) -> NoReturn:
            inputs.append(Call(args, kwargs).first)
            raise StopForward

        idle = [p for p in step.linears if p.module in step.inlets and p.module is not inlet]
        stopping = inlet.register_forward_pre_hook(stop, with_kwargs=True)
        with stopping, self._silenced_before(step, stream), zeroed(idle):
            self._run(stream)
        return inputs[0]

    def written(self, step: Step, output: Residual) -> Residual:
        """Returns what the block adds to the stream when `step` puts out `output`."""
        with ExitStack() as stack:
            for other in self.steps:
                stack.enter_context(_forced(other, output if other is step else 0 * output))
            return self._run(torch.zeros_like(output))

    def heads(
        self, step: Step, streams: HeadStreams, *, apart: bool
    ) -> dict[int, Float[Tensor, "batch seq d_head"]]:
        """Returns the output of some heads, each of which reads its own three streams.

        Heads share a call unless they share keys and values, or must be kept `apart`.
        """
        assert step.site
        kv_head_of = step.site.kv_head_of.tolist()
        groups = defaultdict(list)
        for head in streams:
            groups[0 if apart else kv_head_of[head]].append(head)
        z: dict[int, Tensor] = {}
        for turn in range(max(map(len, groups.values()))):
            together = [group[turn] for group in groups.values() if turn < len(group)]
            all_heads = self._attend(step, {head: streams[head] for head in together}, apart)
            z |= {head: all_heads[:, :, head] for head in together}
        return z

    def _attend(self, step: Step, streams: HeadStreams, apart: bool) -> Activations:
        """Calls the block once, and returns the output of all heads of `step`."""
        site = step.site
        assert site
        outputs = []

        def stop(z: Activations) -> NoReturn:
            outputs.append(z)
            raise StopForward

        first_streams = next(iter(streams.values()))
        # Whatever else attention reads of its input, as a shared rotary key, goes with the key.
        key_stream = first_streams[HEAD_INPUTS.index("k")]
        with ExitStack() as stack:
            if isinstance(site.attention, nn.MultiheadAttention):
                inputs = [self.arriving(step, stream, site.attention) for stream in first_streams]
                stack.enter_context(
                    site.attention.register_forward_pre_hook(lambda _, args: (*inputs, *args[3:]))
                )
            else:
                for module, parts in self._projected(step, streams, apart).items():
                    stack.enter_context(module.register_forward_hook(_overwriting(parts)))
                stack.enter_context(zeroed(step.head_readers))
            stack.enter_context(self._silenced_before(step, key_stream))
            stack.enter_context(site.tap().showing(stop, len(key_stream)))
            self._run(key_stream)
        return outputs[0]

    def _projected(
        self, step: Step, streams: HeadStreams, apart: bool
    ) -> dict[nn.Module, list[tuple[Tensor, Tensor]]]:
        """Returns columns of each linear layer's output, with the values that they should have."""
        site = step.site
        assert site
        parts = defaultdict(list)
        for head, head_streams in streams.items():
            for role, stream in zip(HEAD_INPUTS, head_streams, strict=True):
                unit = head if role == "q" else int(site.kv_head_of[head])
                module, columns = _columns_of(site.rows[role], unit, apart)
                hidden = self.arriving(step, stream, module)
                weight, bias = step.affines[module]
                columns = columns.flatten().to(weight.device)
                values = functional.linear(hidden, weight[columns].to(hidden))
                if bias is not None:
                    values = values + bias[columns].to(hidden)
                parts[module].append((columns, values))
        return parts

    @contextmanager
    def _silenced_before(self, step: Step, like: Residual) -> Iterator[None]:
        with ExitStack() as stack, suppress(StopForward):
            for earlier in self.steps[: self.steps.index(step)]:
                stack.enter_context(_forced(earlier, torch.zeros_like(like)))
            yield

    def _run(self, stream: Residual) -> Residual:
        transposed = self.block.site.seq_first
        recorded, *other_args = self.call.args
        hidden = stream.transpose(0, 1) if transposed else stream
        # A copy, since blocks may add in place. The block's own hooks belong to the real pass.
        hidden = hidden.to(recorded).reshape(recorded.shape).clone()
        output = self.block.module.forward(hidden, *other_args, **self.call.kwargs)
        output = output if isinstance(output, Tensor) else output[0]
        return (output.transpose(0, 1) if transposed else output).reshape(stream.shape)


def _columns_of(rows: Rows, unit: int, apart: bool) -> tuple[nn.Module, Tensor]:
    """Returns the linear layer that gives a unit's queries, keys or values, and its columns there.

    Where heads run `apart`, the columns of all heads are replaced, since they may interact.
    """
    if isinstance(rows.projection, Joined):
        first_row = int(rows.owned[unit, 0])
        piece, within_piece = divmod(first_row, rows.projection.pieces[0].n_out)
        return rows.projection.pieces[piece].module, rows.owned[unit] - first_row + within_piece
    return rows.projection.module, rows.owned if apart else rows.owned[unit]


def _overwriting(parts: Sequence[tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    """Returns a forward hook that writes each part's values into its columns."""
    columns = torch.cat([part_columns for part_columns, _ in parts])
    values = torch.cat([part_values for _, part_values in parts], dim=-1)
    return lambda _module, _args, output: output.index_copy(-1, columns.to(output.device), values)


@contextmanager
def zeroed(linears: Sequence[Projection]) -> Iterator[None]:
    """Makes linear layers return zeros without computing anything."""

    def zeros(width: int) -> Callable[..., Tensor]:
        return lambda x, *_, **__: x.new_zeros(*x.shape[:-1], width)

    with ExitStack() as stack:
        for projection in linears:
            stack.enter_context(forward_as(projection.module, zeros(projection.n_out)))
        yield


@contextmanager
def _forced(step: Step, output: Residual) -> Iterator[None]:
    """Makes `step` put out `output`, whatever it reads."""

    def force(computed: Activations) -> Activations:
        return output.to(computed).reshape(computed.shape)

    with zeroed(step.linears), step.outlet.showing(force, len(output)):
        yield
