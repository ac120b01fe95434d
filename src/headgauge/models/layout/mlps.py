"""Finds each block's MLP, and proves which rows and columns belong to each of its neurons.

An MLP has *writers*, which are its up projection and any gate, and a *reader*, which is its down
projection. Routed experts are no MLP in this sense: their layers see only some of the positions,
or are no linear layers. A shared expert, which sees every position, is one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.points import find_blocks
from headgauge.models.attached.site import Rows, Site
from headgauge.models.hooking.composite import projections_in
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tracing import Call, record_calls, record_flow, recording_flow
from headgauge.tolerances import relative_error, step_tolerance

Writers = tuple[Rows, ...]


def find_mlps(sites: Sequence[Site], run: Callable[[], Any]) -> list[Mlp]:
    """Returns the MLP of each block in which exactly one is proved, in order of execution.

    Blocks without attention have them too.
    """
    blocks = {block.module: block for block in find_blocks(sites)}
    calls = record_calls(blocks, run)
    linears = _linears_outside_attention(list(calls), sites)
    watched = [site.attention for site in sites]
    for block_linears in linears.values():
        watched += [linear.module for linear in block_linears]
    flows = record_flow(watched, run)
    turn = {module: number for number, module in enumerate(flows)}

    mlps = []
    for block, call in calls.items():
        called_once = [p for p in linears[block] if len(flows.get(p.module, ())) == 1]
        called_once.sort(key=lambda linear: turn[linear.module])
        proved = [
            (writers, reader)
            for writers, reader in _candidates(called_once)
            if _neurons_follow_a_shuffle(block, call, writers, reader)
        ]
        if len(proved) != 1:
            continue
        writers, reader = proved[0]
        n_earlier_sites = sum(turn[site.attention] < turn[reader.module] for site in sites)
        mlps.append(
            Mlp(
                name=f"{blocks[block].name}MLP",
                block=block,
                writers=writers,
                reader=reader,
                after=n_earlier_sites - 1,
                site=blocks[block].site,
                stream=_stream_reader(block, call, writers[0].projection.module),
            )
        )
    return mlps


def _linears_outside_attention(
    blocks: Sequence[nn.Module], sites: Sequence[Site]
) -> dict[nn.Module, list[Projection]]:
    in_attention = {module for site in sites for module in site.attention.modules()}
    return {
        block: [p for p in projections_in(block).values() if p.module not in in_attention]
        for block in blocks
    }


def _candidates(linears: Sequence[Projection]) -> Iterator[tuple[Writers, Projection]]:
    """Yields each layer as a reader, with those of the layers just before it whose sizes fit."""
    for place, reader in enumerate(linears):
        n_neurons = reader.n_in
        if not n_neurons:  # Pruning has taken them all.
            continue
        just_before = linears[max(place - 2, 0) : place]
        separate = [linear for linear in just_before if linear.n_out == n_neurons]
        if separate:
            one_row_each = torch.arange(n_neurons)[:, None]
            yield tuple(Rows(linear, one_row_each, one_row_each) for linear in separate), reader
        elif just_before and just_before[-1].n_out == 2 * n_neurons:
            # One layer holds the gate and the up projection, in two halves or in alternate rows.
            all_rows = torch.arange(2 * n_neurons)
            for two_rows_each in (all_rows.view(2, -1).T, all_rows.view(-1, 2)):
                yield (Rows(just_before[-1], two_rows_each, two_rows_each),), reader


def _neurons_follow_a_shuffle(
    block: nn.Module, call: Call, writers: Writers, reader: Projection
) -> bool:
    """Returns whether neurons that trade places at the writers do just that at the reader.

    The writers are made to give random values, so that dead neurons prove nothing by accident, and
    then the same values in another order of neurons. The reader's input must follow that order. It
    does not if a writer is missing or unrelated, if a gate is paired with the wrong row, or if
    anything between them treats neurons differently.
    """
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(reader.n_in, generator=generator)
    values = {}
    shuffled_values = {}
    for rows in writers:
        noise = torch.randn(rows.projection.n_out, generator=generator)
        shuffled = torch.empty_like(noise)
        shuffled[rows.index] = noise[rows.index[order]]
        values[rows.projection.module] = noise
        shuffled_values[rows.projection.module] = shuffled
    before = _reader_input(block, call, reader, values)
    after = _reader_input(block, call, reader, shuffled_values)

    hidden = next(t for t in (*call.args, *call.kwargs.values()) if isinstance(t, Tensor))
    sees_every_position = len(before) == hidden.shape[:-1].numel()
    tolerance = step_tolerance(before.dtype)
    follows_the_order = relative_error(after, before[:, order]) <= tolerance
    # An input that is the same for all neurons would follow any order.
    has_changed = relative_error(after, before) > tolerance
    return sees_every_position and follows_the_order and has_changed


def _reader_input(
    block: nn.Module, call: Call, reader: Projection, outputs: Mapping[nn.Module, Tensor]
) -> Float[Tensor, "position neuron"]:
    """Returns what the reader receives when some layers give `outputs` at every position."""

    def overwrite(values: Tensor, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        return values.to(output).expand_as(output).clone()

    with ExitStack() as stack:
        for layer, values in outputs.items():
            stack.enter_context(layer.register_forward_hook(partial(overwrite, values)))
        flows = stack.enter_context(recording_flow([reader.module]))
        call.repeat(block)
    neurons = flows[reader.module][0].input
    assert neurons is not None
    return neurons.reshape(-1, reader.n_in)


def _stream_reader(block: nn.Module, call: Call, writer: nn.Module) -> nn.Module:
    """Returns the module whose input is the residual stream to which the MLP adds.

    That is the norm before the MLP. Where a block ends in a norm, its MLP reads the stream itself.
    """
    with recording_flow(block.modules()) as flows:
        call.repeat(block)
    norms = [module for module in flows if "norm" in type(module).__name__.lower()]

    def norm_that_gives(tensor: Tensor | None) -> nn.Module | None:
        return next((norm for norm in norms if flows[norm][-1].output is tensor), None)

    ends_in_norm = norm_that_gives(flows[block][0].output) is not None
    norm_before = norm_that_gives(flows[writer][0].input)
    return writer if ends_in_norm or norm_before is None else norm_before
