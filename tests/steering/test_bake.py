"""`bake` gives a model that computes, with no hooks, what its source does inside `edit`."""

import json
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers
from conformance import EXPECTED
from safetensors.torch import load_file

import headgauge as hg

IDS = torch.stack(tiny.token_rows([9] * 2))
CAUSAL = [family for family, expected in EXPECTED.items() if expected.task == "causal"]
# Their output projection has no bias, and their config has no switch for one.
NEED_CODE = {"gptj", "mistral", "mixtral", "qwen2", "phi3"}

WITHOUT_HEADGAUGE = """
import sys, torch, transformers
sys.modules["headgauge"] = None
ids = torch.load("ids.pt")
for folder in sys.argv[1:]:
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, trust_remote_code=folder.startswith("code"))
    written = model.generate(ids, **torch.load("settings.pt"))
    torch.save((model(ids).logits.detach(), torch.stack(written.logits)), folder + ".pt")
"""
GENERATION = {
    "max_new_tokens": 4,
    "min_new_tokens": 4,
    "do_sample": False,
    "use_cache": True,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def some_edits(model):
    first, *_, last = hg.attach(model).layers
    vectors = torch.randn(3, first.d_head, generator=torch.Generator().manual_seed(0))
    return {
        f"{first.name}H1": hg.Shift(vectors[0]),
        f"{first.name}H1,{last.name}H0": 0.5,
        f"{last.name}H2": vectors[1],
    }


def logits(model):
    return model(IDS).logits.detach()


def test_every_causal_family_opens_without_headgauge_and_equals_the_edit():
    expected = {}
    for family in CAUSAL:
        model = tiny.build(family)
        before, edits = oracle.state_of(model), some_edits(model)
        folder = f"{'code' if family in NEED_CODE else 'stock'}_{family.replace('-', '_')}"
        hg.bake(model, edits, save=folder)
        assert oracle.state_of(model) == before
        assert Path(folder, "modeling_pruned.py").exists() == (family in NEED_CODE), family
        with hg.edit(model, edits):
            expected[folder] = logits(model), torch.stack(model.generate(IDS, **GENERATION).logits)
        assert (expected[folder][0] - logits(model)).abs().max() > 0.05
    torch.save(IDS, "ids.pt")
    torch.save(GENERATION, "settings.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_HEADGAUGE, *expected], check=True)
    for folder, both in expected.items():
        torch.testing.assert_close(torch.load(f"{folder}.pt"), both, atol=1e-4, rtol=0, msg=folder)


def test_a_shift_is_the_bias_of_dense_algebra():
    model, vector = tiny.build("gpt2"), torch.arange(8.0)
    old = model.transformer.h[1].attn.c_proj
    new = hg.bake(model, {"L1H2": hg.Shift(vector)}).transformer.h[1].attn.c_proj
    torch.testing.assert_close(new.bias, old.bias + vector @ old.weight[16:24])
    assert torch.equal(new.weight, old.weight) and new.weight.data_ptr() != old.weight.data_ptr()


@pytest.mark.parametrize("family", ["bert", "modernbert", "t5", "vit"])
def test_models_of_other_kinds_are_baked(family):
    model = tiny.build(family)
    edits = some_edits(model)
    with hg.edit(model, edits):
        expected = oracle.output(model)
    hg.bake(model, edits, "saved")
    assert oracle.distance(oracle.output(hg.load("saved")), expected) < 1e-5
    assert oracle.distance(oracle.output(model), expected) > 1e-3


def test_a_model_of_ones_own_gains_a_bias_that_its_file_keeps():
    Path("net.py").write_text(
        "import tiny\n\ndef build():\n    model = tiny.uneven()\n"
        "    for block in model.blocks:\n        block.attn.wo.bias = None\n    return model\n"
    )
    model = hg.load("net.py:build")
    edits = {"L1H2": hg.Shift(torch.ones(6))}
    hg.bake(model, edits, "saved")
    with hg.edit(model, edits):
        expected = model(IDS)
    torch.testing.assert_close(
        hg.load("net.py:build", ckpt="saved/model.safetensors")(IDS), expected
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_16_bit_checkpoint_keeps_its_size_and_does_not_round_the_edit(family):
    tiny.build(family).bfloat16().save_pretrained("source")
    edits = some_edits("source")
    hg.bake("source", edits, "saved")
    with hg.edit("source", edits) as model:
        expected = logits(model)
    saved = transformers.AutoModelForCausalLM.from_pretrained("saved", dtype=torch.float32)
    torch.testing.assert_close(logits(saved), expected, atol=1e-4, rtol=0)
    wide = [n for n, t in load_file("saved/model.safetensors").items() if t.dtype == torch.float32]
    assert wide and all("attn" in name and "proj" in name for name in wide) and len(wide) <= 4
    assert json.loads(Path("saved/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_baked_model_is_audited_pruned_and_baked_again(family):
    model = tiny.build(family)
    d_head = hg.attach(model).layers[0].d_head
    first, second = {"L0H1,L1H0": hg.Shift(torch.ones(d_head))}, {"L2H3": torch.ones(d_head)}
    hg.bake(model, first, "baked")
    with hg.edit(model, first):
        expected = hg.ablate(model, tiny.token_rows()).ablation.baseline
    assert hg.audit("baked", tiny.token_rows()).ablation.baseline == pytest.approx(expected, 1e-5)
    # A layer that loses all its heads keeps the bias, as zeroing them in the baked model does.
    hg.prune("baked", heads="L1H*", refit=False, save="pruned")
    hg.bake("pruned", second, "both")
    with hg.edit(model, {"L1H*": 0}), hg.edit(model, first), hg.edit(model, second):
        torch.testing.assert_close(logits(hg.load("both")), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (lambda z: 2 * z, "is a function"),
        (torch.ones(9, 8), "differs between positions"),
        (hg.Shift(torch.ones(2, 1, 8)), "differs between positions"),
        (hg.Shift(torch.full((8,), torch.nan)), "NaN"),
        (hg.Shift(torch.ones(7)), r"shape \[7\], and \[8\] is wanted"),
        (hg.Shift(None), "must be a vector"),
        ("half", "must be a finite number"),
    ],
)
def test_what_no_weight_can_hold_is_refused(edit, why):
    with pytest.raises(hg.HeadgaugeError, match=why):
        hg.bake(tiny.build("gpt2"), {"L1H2": edit}, "saved")
    assert not list(Path().iterdir())


def test_nothing_is_baked_inside_an_edit_or_over_its_source():
    (model := tiny.build("gpt2")).save_pretrained("source")
    with hg.edit(model, {"L0H0": 0}), pytest.raises(hg.HeadgaugeError, match="leave the `with"):
        hg.bake(model, {"L1H2": 0})
    with pytest.raises(hg.HeadgaugeError, match="source"):
        hg.bake("source", {"L1H2": 0}, "source")
    with pytest.raises(hg.Unsupported, match="no output projection"):
        hg.bake(tiny.no_output_projection(), {"L1H2": 0})
