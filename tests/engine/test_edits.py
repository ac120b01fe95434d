"""Edits and gradients at every kind of point, against hooks written by hand."""

from contextlib import ExitStack

import pytest
import tiny
import torch
from torch.nn import functional

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.running.runner import Runner
from headgauge.engine.running.shortcuts import Shortcuts
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.edits import Edit, Shift
from headgauge.engine.variants.variant import Variant
from headgauge.models.attached.points import Point

IDS = torch.stack(tiny.token_rows([9] * 3))
IDS[:, :4] = IDS[0, :4]  # A shared prefix, which edits of single examples must not share.
BY_ROW = torch.randn(3, 9, 1, 1, generator=torch.Generator().manual_seed(0))
SOME = torch.rand(3, 9, generator=torch.Generator().manual_seed(1)) < 0.5

# Family, kind: the module in block 1, whether at its input, and the columns of unit 1.
PLACES = {
    ("gpt2", "q"): ("attn.c_attn", False, slice(8, 16)),
    ("gpt2", "k"): ("attn.c_attn", False, slice(40, 48)),
    ("gpt2", "v"): ("attn.c_attn", False, slice(72, 80)),
    ("gpt2", "z"): ("attn.c_proj", True, slice(8, 16)),
    ("gpt2", "mlp"): ("mlp.c_proj", True, slice(1, 2)),
    ("qwen3", "q"): ("self_attn.q_proj", False, slice(12, 24)),
    ("qwen3", "k"): ("self_attn.k_proj", False, slice(12, 24)),
    ("qwen3", "mlp"): ("mlp.down_proj", True, slice(1, 2)),
    ("opt", "mlp"): ("fc2", True, slice(1, 2)),  # It flattens the batch away.
}
CHANGES = {
    "constant": (3.0, None, lambda x: torch.full_like(x, 3)),
    "by example": (BY_ROW, None, lambda x: BY_ROW[..., 0].expand_as(x)),
    "at positions": (3.0, SOME, lambda x: x.masked_fill(SOME[..., None], 3)),
    "shift": (Shift(BY_ROW[0]), None, lambda x: x + BY_ROW[0, :, 0]),
    "shift by example": (Shift(BY_ROW), None, lambda x: x + BY_ROW[..., 0]),
    "function": (lambda x: 3 * x.flip(1), None, lambda x: 3 * x.flip(1)),
}


def by_hand(block, place, change):
    path, at_input, columns = place

    def apply(raw):
        x = raw.clone().view(*IDS.shape, -1)
        x[..., columns] = change(x[..., columns].clone())
        return x.view_as(raw)

    module = block.get_submodule(path)
    if at_input:
        return module.register_forward_pre_hook(lambda _, args: apply(args[0]))
    return module.register_forward_hook(lambda _, __, output: apply(output))


def losses(logits):
    return functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:], reduction="none").sum(1)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "opt"])
def test_resumed_and_plain_edits_equal_hooks_in_any_order(family):
    model = hg.attach(tiny.build(family))
    data = read_data(IDS, model.spec, DataOptions())
    metrics, block = choose_metrics(None, data), model.sites[1].block
    cases = [(kind, place) for (own, kind), place in PLACES.items() if own == family]
    with model.evaluating():
        intact, expected = losses(model.module(IDS).logits), []
        for kind, place in cases + cases[::-1]:
            for source, positions, change in CHANGES.values():
                with by_hand(block, place, change):
                    edit = Edit(Point(1, kind), (1,), source, positions)
                    expected.append(([edit], losses(model.module(IDS).logits)))
        with ExitStack() as stack:
            for _, place in cases:
                stack.enter_context(by_hand(block, place, CHANGES["constant"][2]))
            edits = [Edit(Point(1, kind), (1,), 3.0) for kind, _ in cases[::-1]]
            expected.append((edits, losses(model.module(IDS).logits)))
        fast = Runner(model, metrics, Shortcuts(resume=True, kernel="default", skip_rows=True))
        for runner in (Runner(model, metrics), fast):
            run = runner.on(data.batch(range(3)))
            for edits, right in expected:
                assert torch.allclose(run.sums(Variant(edits))[0, 0].float(), right, atol=1e-3)
                assert (right - intact).abs().max() > 5e-3


# Qwen3 normalises its queries and keys, so scaling them does nothing.
@pytest.mark.parametrize(("family", "kind"), sorted(PLACES.keys() - {("qwen3", k) for k in "qk"}))
def test_gradient_times_activation_is_the_slope_of_scaling_a_unit(family, kind):
    model = hg.attach(tiny.build(family).requires_grad_(False))
    point, gate = Point(1, kind), torch.ones(*IDS.shape, 1, requires_grad=True)
    with by_hand(model.sites[1].block, PLACES[family, kind], lambda x: x * gate):
        (expected,) = torch.autograd.grad(losses(model.module(IDS).logits).sum(), gate)
    data = read_data(IDS, model.spec, DataOptions())
    with model.evaluating():
        shortcuts = Shortcuts(resume=True, kernel="default", skip_rows=True)
        run = Runner(model, choose_metrics(None, data), shortcuts).on(data.batch(range(3)))
        gradients = run.gradients(lambda output: run.score(output).sum(), points=[Point(0), point])
    (at_point,) = gradients.at[point]
    assert torch.allclose(-at_point.effect_of(0.0)[:, :, 1], expected[..., 0], atol=1e-4)
    assert expected.abs().max() > 1e-2


@pytest.mark.parametrize(
    ("family", "names", "n_neurons", "n_writers"),
    [
        ("gpt_neox", ["L0MLP", "L1MLP", "L2MLP"], 40, 1),
        ("llama", ["L0MLP", "L1MLP", "L2MLP"], 40, 2),
        ("phi3", ["L0MLP", "L1MLP", "L2MLP"], 40, 1),  # Gate and up are one matrix.
        ("bert", ["L0MLP", "L1MLP", "L2MLP"], 40, 1),
        ("qwen3_5", ["L0MLP", "L1MLP", "L2MLP", "L3MLP"], 40, 2),  # Two blocks have no heads.
        ("t5", ["enc.L0MLP", "enc.L1MLP", "dec.L0MLP", "dec.L1MLP"], 40, 1),
        ("mixtral", [], 0, 0),
    ],
)
def test_mlps_are_found(family, names, n_neurons, n_writers):
    mlps = hg.attach(tiny.build(family)).mlps
    assert [mlp.name for mlp in mlps] == names
    assert all((mlp.reader.n_in, len(mlp.writers)) == (n_neurons, n_writers) for mlp in mlps)


def test_layers_with_something_across_their_neurons_are_no_mlp():
    model = tiny.uneven()
    model.blocks[1].mlp[1] = tiny.sharpen(torch.nn.LayerNorm(28))
    assert [mlp.name for mlp in hg.attach(model).mlps] == ["L0MLP", "L2MLP"]
