"""Finds the steps of the residual stream, and proves that it is the sum of what they add."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import (
    MODEL_CODE_ERRORS,
    Unsupported,
    first_line,
    raise_if_out_of_memory,
)
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Block
from headgauge.models.attached.scaling import Scaling
from headgauge.models.attached.site import Site
from headgauge.models.attached.steps import HEAD_INPUTS, BlockCall, BlockSteps, Residual, Step
from headgauge.models.hooking.composite import Joined
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tap import Tap
from headgauge.models.hooking.tracing import record_calls, record_flow
from headgauge.tolerances import pass_tolerance, relative_error


def find_stream(model: Attached, inputs: Inputs) -> list[BlockSteps]:
    """Returns the steps of each block, proved on `inputs`. The model must be `evaluating`."""
    model.require("tap")
    if len({site.architecture.stack for site in model.sites}) > 1:
        raise _refusal("the model has several stacks of layers, each with a stream of its own")
    try:
        candidates = list(_candidate_blocks(model, inputs))
        return _Proof(model, candidates, inputs).proved_blocks()
    except MODEL_CODE_ERRORS as error:
        raise_if_out_of_memory(error)
        raise _refusal(
            f"a block cannot be called again on other input ({first_line(error)})"
        ) from error


def _refusal(why: str) -> Unsupported:
    return Unsupported(f"Edges need a residual stream that is a sum of its parts, and {why}.")


def _candidate_blocks(model: Attached, inputs: Inputs) -> Iterator[BlockSteps]:
    """Yields the blocks that run, and the steps that run in each, in order of execution."""
    steps_of = {block: list(_candidate_steps(model, block)) for block in model.blocks}
    watched = {block.module for block in model.blocks}
    watched |= {step.outlet.module for steps in steps_of.values() for step in steps}
    flows = record_flow(watched, lambda: model.run(inputs))
    turn = {module: number for number, module in enumerate(flows)}
    blocks_run = [block for block in model.blocks if block.module in flows]
    for block in sorted(blocks_run, key=lambda block: turn[block.module]):
        if len(flows[block.module]) > 1:
            raise _refusal("a block runs more than once")
        steps_run = [step for step in steps_of[block] if step.outlet.module in turn]
        *earlier, last = sorted(steps_run, key=lambda step: turn[step.outlet.module])
        # What stands in the place of attention, as in a hybrid model, is no MLP.
        earlier = [replace(step, name=step.name.replace("MLP", "MIX")) for step in earlier]
        stream = flows[block.module][0].input
        assert stream is not None
        layer = model.blocks.index(block)
        yield BlockSteps(block=block, layer=layer, steps=(*earlier, last), width=stream.shape[-1])


def _candidate_steps(model: Attached, block: Block) -> Iterator[Step]:
    """Yields the block's attention sites, its MLP, and every other child that holds a matrix."""
    sites = [site for site in model.sites if site.block is block.module]
    yield from map(_attention_step, sites)
    in_attention = {module for site in sites for module in site.attention.modules()}
    others = [
        child
        for child in block.module.children()
        if _matrices(child) and in_attention.isdisjoint(child.modules())
    ]
    name = f"{block.name}MLP"
    for mlp in (mlp for mlp in model.mlps if mlp.block is block.module):
        writers = tuple(dict.fromkeys(rows.projection for rows in mlp.writers))
        linears = (*writers, mlp.reader)
        mlp_matrices = {matrix for linear in linears for matrix in _matrices(linear.module)}
        holders = [child for child in others if _matrices(child) & mlp_matrices]
        # A shared expert is found as an MLP too, and is only a part of its step.
        if all(_matrices(child) <= mlp_matrices for child in holders):
            others = [child for child in others if child not in holders]
            inlets = tuple(writer.module for writer in writers)
            yield Step(name=name, inlets=inlets, outlet=mlp.tap("mlp_out"), linears=linears)
    for child in others:
        outlet = replace(block.tap("block_out"), module=child)
        yield Step(name=name, inlets=(child,), outlet=outlet)


def _matrices(module: nn.Module) -> set[Tensor]:
    return {weight for weight in module.parameters() if weight.ndim > 1}


def _attention_step(site: Site) -> Step:
    if not site.heads:  # Pruning has left only its bias.
        return Step(name=f"{site.name}BIAS", inlets=(site.attention,), outlet=site.tap("out"))
    if site.lender or site.lends or site.architecture.fusion == "tied":
        raise _refusal(f"in {site.name} {site.entanglement}")
    if site.architecture.tap:
        raise _refusal(f"in {site.name} a norm mixes the heads before the output projection")
    if site.rows.keys() != {*HEAD_INPUTS}:
        raise _refusal(f"the queries and keys of {site.name} are not known")
    readers: list[Projection] = []
    for projection in dict.fromkeys(rows.projection for rows in site.rows.values()):
        readers += projection.pieces if isinstance(projection, Joined) else [projection]
    return Step(
        name=site.name,
        inlets=tuple(reader.module for reader in readers),
        outlet=site.tap("out" if site.out else "z"),
        linears=tuple(linear for linear in (*readers, site.out) if linear and linear.is_module),
        site=site,
    )


class _Proof:
    """Adds up the steps of one real forward pass, and compares that with what each step read."""

    def __init__(self, model: Attached, blocks: Sequence[BlockSteps], inputs: Inputs) -> None:
        self.blocks = blocks
        self.tolerance = pass_tolerance(model.dtype)
        self.values: dict[object, Residual] = {}  # At each block's two points, and of each step.
        taps: dict[object, Tap] = {}
        for block in blocks:
            taps |= {point: block.block.tap(point.kind) for point in (block.input, block.output)}
            taps |= {step: step.outlet for step in block.steps}
        called = [block.block.module for block in blocks]
        called += [step.inlets[0] for block in blocks for step in block.steps]
        n_rows = len(next(iter(inputs.values())))
        with ExitStack() as stack:
            for key, tap in taps.items():
                stack.enter_context(tap.showing(partial(self._keep, key), n_rows))
            self.calls = record_calls(called, lambda: model.run(inputs))

    def _keep(self, key: object, activations: Tensor) -> None:
        self.values.setdefault(key, activations.flatten(2).clone())

    def _close(self, actual: Tensor, expected: Tensor) -> bool:
        return actual.shape == expected.shape and relative_error(actual, expected) <= self.tolerance

    def proved_blocks(self) -> list[BlockSteps]:
        proved = []
        previous_output = self.values[self.blocks[0].input]
        for block in self.blocks:
            if not self._close(self.values[block.input], previous_output):
                raise _refusal(f"something changes it on its way to {block.steps[0].name}")
            proved.append(self._proved_block(block))
            previous_output = self.values[block.output]
        return proved

    def _proved_block(self, block: BlockSteps) -> BlockSteps:
        """Returns the block with what was learnt of each step: what it reads, and any scaling."""
        call = BlockCall(block.block, block.steps, self.calls[block.block.module])
        entering = stream = self.values[block.input]
        steps = []
        for step in block.steps:
            inlet = step.inlets[0]
            really_read = self.calls[inlet].first
            reads_stream = self._close(call.arriving(step, stream, inlet), really_read)
            if not (reads_stream or self._close(call.arriving(step, entering, inlet), really_read)):
                raise _mixed_by(step)
            written = call.written(step, self.values[step])
            scaling = self._scaling(call, step, written)
            apart = not step.site or self._heads_interact(call, step, stream)
            steps.append(
                replace(step, parallel=not reads_stream, scaling=scaling, heads_apart=apart)
            )
            stream = stream.to(written.device) + written
        if not self._close(stream, self.values[block.output]):
            raise _mixed_by(steps[0])
        return replace(block, steps=tuple(steps))

    def _scaling(self, call: BlockCall, step: Step, written: Residual) -> Scaling | None:
        """Returns the norm or factor between a step's output and what it adds, if there is one."""
        output = self.values[step]
        if self._close(written, output):
            return None
        scaling = Scaling.of(partial(call.written, step), output)
        if not self._close(
            scaling.shares(output[None], output, written)[0] + scaling.bias, written
        ):
            raise _mixed_by(step)
        return scaling

    def _heads_interact(self, call: BlockCall, step: Step, stream: Residual) -> bool:
        """Says whether one head's input reaches another's output, as through a shared norm."""
        assert step.site
        if step.site.architecture.fusion == "latent" or step.inlets == (step.site.attention,):
            return True  # The heads' inputs are not all in layers whose output could be shared out.
        generator = torch.Generator().manual_seed(0)
        sizes = stream.square().mean(-1, keepdim=True).sqrt()
        noisy = stream + sizes * torch.randn(2, 3, *stream.shape, generator=generator).to(stream)
        last = len(step.site.heads) - 1
        streams = {0: [*noisy[0]], last: [*noisy[1]]}
        together = call.heads(step, streams, apart=False)[last]
        alone = call.heads(step, streams, apart=True)[last]
        return not self._close(together, alone)


def _mixed_by(step: Step) -> Unsupported:
    return _refusal(f"{step.name} normalises or mixes it, as post-norm models do")
