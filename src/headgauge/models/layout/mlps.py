"""Finding each block's MLP. Neurons are proved by shuffling them where they are written.

A mixture of experts has none: its layers see only some of the positions, or are no linear layers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.site import Rows, Site
from headgauge.models.hooking.composite import projections_in
from headgauge.models.hooking.patching import map_tensors, submodule
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tracing import Call, record_calls, record_flow
from headgauge.tolerances import relative_error


def find_mlps(model: nn.Module, sites: Sequence[Site], run: Callable[[], Any]) -> list[Mlp]:
    """Those that are proved, in order of execution. Blocks without attention have them too."""
    blocks = named_blocks(model, sites)
    calls = record_calls(blocks, run)
    in_attention = {module for site in sites for module in site.attention.modules()}
    linears = {
        block: [p for p in projections_in(block).values() if p.module not in in_attention]
        for block in calls
    }
    watched = [site.attention for site in sites]
    watched += [projection.module for own in linears.values() for projection in own]
    flows = record_flow(watched, run)
    turn = {module: number for number, module in enumerate(flows)}
    mlps = []
    for block, call in calls.items():
        once = [p for p in linears[block] if len(flows.get(p.module, ())) == 1]
        once.sort(key=lambda projection: turn[projection.module])
        proved = [pair for pair in _candidates(once) if _shuffles(block, call, *pair)]
        if len(proved) == 1:
            (writers, reader), (name, like) = proved[0], blocks[block]
            earlier = sum(turn[site.attention] < turn[reader.module] for site in sites)
            place: dict[str, Any] = {"after": earlier - 1, "site": like}
            place["stream"] = _stream(block, call, writers[0].projection.module)
            mlps.append(Mlp(name=name, block=block, writers=writers, reader=reader, **place))
    return mlps


def named_blocks(model: nn.Module, sites: Sequence[Site]) -> Mapping[nn.Module, tuple[str, Site]]:
    """Each block, with the name of its MLP and a site of its stack."""
    blocks: dict[nn.Module, tuple[str, Site]] = {}
    for site in sites:
        paths, prefix = site.architecture.blocks, site.name.rpartition("L")[0]
        listed = submodule(model, paths) if isinstance(paths, str) else None
        for index, block in enumerate(listed.children()) if listed else [(site.index, site.block)]:
            blocks.setdefault(block, (f"{prefix}L{index}MLP", site))
    return blocks


def _stream(block: nn.Module, call: Call, writer: nn.Module) -> nn.Module:
    """The norm before the MLP, unless norms come after: then the MLP reads the stream itself."""
    args, kwargs = map_tensors(Tensor.clone, (call.args, call.kwargs))
    flows = record_flow(block.modules(), lambda: block(*args, **kwargs))
    norms = [m for m in flows if "norm" in type(m).__name__.lower()]

    def norm_giving(tensor: Tensor | None) -> nn.Module | None:
        return next((norm for norm in norms if flows[norm][-1].output is tensor), None)

    if norm_giving(flows[block][0].output):
        return writer
    return norm_giving(flows[writer][0].input) or writer


def _candidates(linears: Sequence[Projection]) -> Iterator[tuple[tuple[Rows, ...], Projection]]:
    """Each reader with the layers before it that fit: one, two, or two fused in either way."""
    for at, reader in enumerate(linears):
        size = reader.n_in
        every = torch.arange(size)[:, None]
        if apart := [p for p in linears[max(at - 2, 0) : at] if p.n_out == size]:
            yield tuple(Rows(projection, every, every) for projection in apart), reader
        elif at and linears[at - 1].n_out == 2 * size:
            for pairs in (torch.arange(2 * size).view(2, -1).T, torch.arange(2 * size).view(-1, 2)):
                yield (Rows(linears[at - 1], pairs, pairs),), reader


def _shuffles(block: nn.Module, call: Call, writers: Sequence[Rows], reader: Projection) -> bool:
    """Whether neurons that trade places at the writers have done just that at the reader."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(reader.n_in, generator=generator)
    # Trial values, so that dead neurons prove nothing by accident.
    noise = {rows: torch.randn(rows.projection.n_out, generator=generator) for rows in writers}

    def neurons(places: Tensor) -> Tensor:
        def writing(rows: Rows) -> Callable[..., Tensor]:
            values = torch.empty_like(noise[rows])
            values[rows.index] = noise[rows][rows.index[places]]
            return lambda _module, _args, output: values.to(output).expand_as(output).clone()

        args, kwargs = map_tensors(Tensor.clone, (call.args, call.kwargs))
        with ExitStack() as stack:
            for rows in writers:
                stack.enter_context(rows.projection.module.register_forward_hook(writing(rows)))
            flows = record_flow([reader.module], lambda: block(*args, **kwargs))
        seen = flows[reader.module][0].input
        assert seen is not None
        return seen.reshape(-1, reader.n_in)

    before, after = neurons(torch.arange(reader.n_in)), neurons(order)
    hidden = next(t for t in (*call.args, *call.kwargs.values()) if isinstance(t, Tensor))
    tolerance = max(1e-5, 4 * torch.finfo(before.dtype).eps)
    return len(before) == hidden.shape[:-1].numel() and relative_error(
        after, before[:, order]
    ) <= tolerance < relative_error(after, before)
