"""An edit reaches the code that runs, however that is compiled, checkpointed or left."""

import copy
import gc

import pytest
import tiny
import torch
from torch import nn

import headgauge as hg

IDS = torch.stack(tiny.token_rows([9] * 3))
EDIT = {"L1H2": 0}


def with_head_cut_off(model):
    twin = copy.deepcopy(model)
    twin.transformer.h[1].attn.c_proj.weight.data[16:24] = 0
    return twin


def n_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_code_that_was_compiled_and_has_run_is_edited_and_ablated():
    model = tiny.build("gpt2")
    cut = with_head_cut_off(model)
    intact, expected = model(IDS, labels=IDS), cut(IDS, labels=IDS)
    model.forward = torch.compile(model.forward, backend="eager")
    model(IDS)
    with hg.edit(model, EDIT):
        assert torch.allclose(model(IDS).logits, expected.logits, atol=1e-5)
    assert torch.allclose(model(IDS).logits, intact.logits, atol=1e-5)
    damage = hg.ablate(model, IDS, heads=["L1H2"]).ablation.delta[1][2]
    assert damage == pytest.approx((expected.loss - intact.loss).item(), abs=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_each_checkpointed_pass_is_computed_again_as_it_first_was(reentrant, backward_inside):
    model = tiny.build("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).train()
    twins = copy.deepcopy(model), with_head_cut_off(model)

    def loss(module):
        return module(IDS, labels=IDS, use_cache=False).loss

    def gradient(module):
        return module.transformer.h[0].mlp.c_fc.weight.grad

    (loss(twins[0]) + 2 * loss(twins[1])).backward()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    n_before = n_hooks(model)
    total = loss(model)
    with hg.edit(model, EDIT):
        total = total + 2 * loss(model)
        if backward_inside:
            total.backward()
    if not backward_inside:
        total.backward()
    assert torch.allclose(gradient(model), gradient(twins[0]) + gradient(twins[1]), atol=1e-5)
    assert n_hooks(model) == n_before


def test_a_backward_pass_that_fails_leaves_no_edit_behind():
    model = tiny.build("gpt2")
    n_before = n_hooks(model)
    with hg.edit(model, EDIT):
        loss = model(IDS, labels=IDS).loss
    model.transformer.wpe.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    gc.collect()
    assert n_hooks(model) == n_before and torch.backends.mha.get_fastpath_enabled()


def test_edits_may_be_left_in_the_order_of_entry():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 2).eval()
    x = torch.randn(3, 5, 16)
    intact, attributes = model(x), [set(vars(module)) for module in model.modules()]
    with hg.edit(model, EDIT, example=x):
        expected = model(x)
    first, second = hg.edit(model, {"L0H1": 0}, example=x), hg.edit(model, EDIT, example=x)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert torch.allclose(model(x), expected) and not torch.allclose(expected, intact)
    second.__exit__(None, None, None)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(x), intact) and torch.backends.mha.get_fastpath_enabled()


def test_a_tensor_without_axes_scales_and_can_be_learned():
    model, factor = tiny.build("gpt2"), nn.Parameter(torch.tensor(0.5))
    with hg.edit(model, {"L1H2": 0.5}):
        expected = model(IDS).logits
    with hg.edit(model, {"L1H2": factor}):
        output = model(IDS, labels=IDS)
    output.loss.backward()
    assert torch.equal(output.logits, expected) and factor.grad != 0


def test_a_model_is_not_saved_without_the_edits_in_force(tmp_path):
    model = tiny.build("gpt2")
    with hg.edit(model, EDIT), pytest.raises(hg.HeadgaugeError, match="would lack the edits"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").exists()


def test_a_copy_that_was_made_in_the_block_is_intact_after_it(tmp_path):
    model = tiny.build("gpt2")
    with hg.edit(model, EDIT):
        twin = copy.deepcopy(model)
    assert torch.equal(twin(IDS).logits, model(IDS).logits)
    assert not any("in force" in note for note in hg.ablate(twin, IDS, heads="L0H0").run.notes)
    twin.save_pretrained(tmp_path)


def test_an_adapter_that_would_go_around_the_edit_is_refused():
    peft = pytest.importorskip("peft")
    model = tiny.build("llama")
    with hg.edit(model, EDIT), pytest.raises(hg.HeadgaugeError, match="replaced inside"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"]))(IDS)
