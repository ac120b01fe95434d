"""Finding the steps of the residual stream, and proving that it is the sum of what they add."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import MISFITS, Unsupported, cause, is_out_of_memory
from headgauge.models.attached.model import Attached
from headgauge.models.attached.scaling import Scaling
from headgauge.models.attached.site import Site
from headgauge.models.attached.steps import ROLES, Block, Replay, Step
from headgauge.models.hooking.composite import Joined
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tap import Tap
from headgauge.models.hooking.tracing import record_calls, record_flow
from headgauge.models.layout.mlps import named_blocks
from headgauge.tolerances import pass_tolerance, relative_error


def find_stream(model: Attached, inputs: Inputs) -> list[Block]:
    """The blocks in order of execution, proved on `inputs`. The model must be `evaluating`."""
    model.require("tap")
    if len({site.architecture.stack for site in model.sites}) > 1:
        raise _refusal("the model has several stacks of layers, each with a stream of its own")
    try:
        return _proved(model, [*_blocks(model, inputs)], inputs)
    except MISFITS as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(f"a block cannot be called again on other input ({cause(error)})") from error


def _refusal(why: str) -> Unsupported:
    return Unsupported(f"Edges need a residual stream that is a sum of its parts, and {why}.")


def _blocks(model: Attached, inputs: Inputs) -> Iterator[Block]:
    named = named_blocks(model.module, model.sites)
    candidates = {
        block: [*_steps(model, block, name, like)] for block, (name, like) in named.items()
    }
    outlets = [step.outlet.module for steps in candidates.values() for step in steps]
    flows = record_flow({*named, *outlets}, lambda: model.run(inputs))
    turn = {module: number for number, module in enumerate(flows)}
    for block in sorted(filter(flows.__contains__, named), key=turn.__getitem__):
        if len(flows[block]) > 1:
            raise _refusal("a block runs more than once")
        ran = (step for step in candidates[block] if step.outlet.module in turn)
        *early, last = sorted(ran, key=lambda step: turn[step.outlet.module])
        # What stands in the place of attention, as in a hybrid model, is no MLP.
        early = [replace(step, name=step.name.replace("MLP", "MIX")) for step in early]
        width, like = flows[block][0].input.shape[-1], named[block][1]  # type: ignore[union-attr]
        yield Block(module=block, steps=(*early, last), width=width, seq_first=like.seq_first)


def _steps(model: Attached, block: nn.Module, name: str, like: Site) -> Iterator[Step]:
    sites = [site for site in model.sites if site.block is block]
    yield from (_attention(site) for site in sites)
    inside = {module for site in sites for module in site.attention.modules()}
    others = [c for c in block.children() if _matrices(c) and not inside & {*c.modules()}]
    for mlp in (mlp for mlp in model.mlps if mlp.block is block):
        writers = tuple(dict.fromkeys(rows.projection for rows in mlp.writers))
        own = {p for linear in (*writers, mlp.reader) for p in _matrices(linear.module)}
        # A shared expert is found as an MLP too, and is only a part of its step.
        if all(_matrices(child) <= own for child in others if _matrices(child) & own):
            others = [child for child in others if not _matrices(child) & own]
            inlets, outlet = tuple(writer.module for writer in writers), mlp.tap(written=True)
            yield Step(name=name, inlets=inlets, outlet=outlet, linears=(*writers, mlp.reader))
    width = like.out.n_out if like.out else len(like.heads) * like.d_head
    for child in others:
        outlet = Tap(
            module=child,
            at_input=False,
            n_units=1,
            width=width,
            block=block,
            seq_first=like.seq_first,
        )
        yield Step(name=name, inlets=(child,), outlet=outlet)


def _matrices(module: nn.Module) -> set[Tensor]:
    return {weight for weight in module.parameters() if weight.ndim > 1}


def _attention(site: Site) -> Step:
    if not site.heads:  # Pruning has left only its bias.
        return Step(name=f"{site.name}BIAS", inlets=(site.attention,), outlet=site.tap("out"))
    if site.lender or site.lends or site.architecture.fusion == "tied":
        raise _refusal(f"in {site.name} {site.entanglement}")
    if site.architecture.tap:
        raise _refusal(f"in {site.name} a norm mixes the heads before the output projection")
    if site.rows.keys() != {*ROLES}:
        raise _refusal(f"the queries and keys of {site.name} are not known")
    readers: list[Projection] = []
    for projection in dict.fromkeys(rows.projection for rows in site.rows.values()):
        readers += projection.pieces if isinstance(projection, Joined) else [projection]
    linears = [p for p in (*readers, site.out) if p and p.is_module]
    inlets, outlet = tuple(p.module for p in readers), site.tap("out" if site.out else "z")
    return Step(name=site.name, inlets=inlets, outlet=outlet, linears=tuple(linears), site=site)


def _proved(model: Attached, blocks: Sequence[Block], inputs: Inputs) -> list[Block]:
    n_rows, tolerance = len(next(iter(inputs.values()))), pass_tolerance(model.dtype)
    seen: dict[object, Tensor] = {}

    def keep(key: object, activations: Tensor) -> None:
        seen.setdefault(key, activations.flatten(2).clone())

    with ExitStack() as stack:
        for block in blocks:
            taps = {(block, side): block.tap(at_input=side == "in") for side in ("in", "out")}
            for key, tap in (taps | {step: step.outlet for step in block.steps}).items():
                stack.enter_context(tap.showing(partial(keep, key), n_rows))
        watched = [m for b in blocks for m in (b.module, *(step.inlets[0] for step in b.steps))]
        calls = record_calls(watched, lambda: model.run(inputs))

    def close(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and relative_error(a, b) <= tolerance

    proved, total = [], seen[blocks[0], "in"]
    for block in blocks:
        replay, entering, steps = Replay(block, calls[block.module]), seen[block, "in"], []
        if not close(entering, total):
            raise _refusal(f"something changes it on its way to {block.steps[0].name}")
        total = entering
        for step in block.steps:
            inlet, output = step.inlets[0], seen[step]
            read, written = calls[inlet].first, replay.written(step, output)
            fits = [close(replay.arriving(step, x, inlet), read) for x in (total, entering)]
            scaling = None
            if not close(written, output):
                scaling = Scaling.of(partial(replay.written, step), output)
                fits *= close(
                    scaling.shares(output[None], output, written)[0] + scaling.bias, written
                )
            if not any(fits):
                raise _refusal(f"{step.name} normalises or mixes it, as post-norm models do")
            apart = not step.site or _heads_interact(replay, step, total, tolerance)
            steps.append(replace(step, parallel=not fits[0], scaling=scaling, heads_apart=apart))
            total = total.to(written.device) + written
        if not close(total, total := seen[block, "out"]):
            raise _refusal(f"{steps[0].name} normalises or mixes it, as post-norm models do")
        proved.append(replace(block, steps=tuple(steps)))
    return proved


def _heads_interact(replay: Replay, step: Step, stream: Tensor, tolerance: float) -> bool:
    """Whether one head's input reaches another's output, as a norm over all queries makes it."""
    assert step.site
    generator, last = torch.Generator().manual_seed(0), len(step.site.heads) - 1
    sizes = stream.square().mean(-1, keepdim=True).sqrt()
    noisy = stream + sizes * torch.randn(2, 3, *stream.shape, generator=generator).to(stream)
    streams = {0: [*noisy[0]], last: [*noisy[1]]}
    if step.site.architecture.fusion == "latent" or step.inlets == (step.site.attention,):
        return True  # The heads' inputs are not all in layers whose output could be shared out.
    together, alone = (replay.heads(step, streams, apart=apart)[last] for apart in (False, True))
    return not relative_error(together, alone) <= tolerance
