"""A folder opens as the class that its weights belong to, and a saved one opens again."""

import json
import os
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers

import headgauge as hg

IDS = torch.stack(tiny.token_rows((9,) * 10))
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, ViTImageProcessorPil


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        output = super().forward(input_ids, attention_mask, **kwargs)
        output.logits = 2 * output.logits
        return output


class OwnImageProcessor(ViTImageProcessorPil):
    pass
"""


def change(file, **values):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | values))


@pytest.mark.parametrize(
    ("kind", "settings", "stated"),
    [
        ("LlamaForCausalLM", {}, ["LLaMAForCausalLM"]),
        ("LlamaForCausalLM", {}, ["LlamaModel"]),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, None),
        ("LlamaForSequenceClassification", {"tie_word_embeddings": True}, ["LlamaForCausalLM"]),
        ("LlamaModel", {}, None),
        ("BertForMaskedLM", {}, None),
        ("BertForTokenClassification", {}, None),
        ("BertForSequenceClassification", {}, ["BertForMaskedLM"]),
    ],
)
def test_the_head_is_the_one_that_the_weights_hold(kind, settings, stated):
    kind = getattr(transformers, kind)
    model = tiny.sharpen(kind(kind.config_class(**tiny.TEXT | settings)))
    model.save_pretrained("model")
    change("model/config.json", architectures=stated)
    loaded = hg.load("model")
    assert type(loaded) is kind
    assert torch.equal(loaded(IDS)[0], model(IDS)[0])


def test_saved_files_follow_the_umask_and_keep_odd_generation_settings():
    model = tiny.build("gpt2")
    model.generation_config.temperature = 0.6  # Without sampling, which transformers will not save.
    before = os.umask(0o027)
    try:
        hg.regauge(model, save="new")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("new").iterdir()} == {0o640}
    assert Path("new").stat().st_mode & 0o777 == 0o750
    assert hg.load("new").generation_config.temperature == 0.6


def test_a_model_with_its_own_code_takes_a_checkpoint_and_is_saved():
    tiny.build("llama").save_pretrained("own")
    Path("own/code.py").write_text(CODE)
    classes = {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.OwnForCausalLM"}
    change("own/config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    tuned = tiny.build("llama", 1)
    torch.save(tuned.state_dict(), "tuned.pt")
    model = hg.load("own", ckpt="tuned.pt", trust=True)
    assert torch.allclose(model(IDS).logits, 2 * tuned(IDS).logits)

    hg.regauge(model, save="gauged")
    hg.prune("gauged", IDS, heads="L0H0,L0H4", refit=False, save="cut", trust=True)
    Path("own/code.py").unlink()
    expected = 2 * oracle.masked(tuned, ["L0H0", "L0H4"])(IDS).logits.detach()
    by_auto = transformers.AutoModelForCausalLM.from_pretrained("cut", trust_remote_code=True)
    for cut in (hg.load("cut", trust=True), by_auto):
        assert oracle.distance(cut(IDS).logits.detach(), expected) < 1e-4
    with pytest.raises(hg.HeadgaugeError, match="trust=True"):
        hg.load("cut")


def test_a_processor_with_its_own_code(folders):
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained("own")
    Path("own/code.py").write_text(CODE)
    change(
        "own/preprocessor_config.json",
        image_processor_type="OwnImageProcessor",
        auto_map={"AutoImageProcessor": "code.OwnImageProcessor"},
    )
    attached = hg.attach(folders["vit"], processor="own", trust=True)
    assert type(attached.spec.processor).__name__ == "OwnImageProcessor"


class Doubled(transformers.GPT2LMHeadModel):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        output = super().forward(input_ids, attention_mask=attention_mask, **kwargs)
        output.logits = 2 * output.logits
        return output


def test_a_subclass_of_the_callers_is_read_back_as_itself():
    model = tiny.sharpen(Doubled(tiny.build("gpt2").config))
    hg.regauge(model, save="gauged")
    again = Doubled.from_pretrained("gauged")
    assert oracle.distance(oracle.output(again), oracle.output(model)) < 1e-4
    cut, _ = hg.prune(model, IDS, heads="L0H1", refit=False, save="cut")
    assert oracle.distance(oracle.output(cut), oracle.output(oracle.masked(model, ["L0H1"]))) < 1e-5


def test_an_attached_model_takes_a_new_layout_and_weights_take_an_example():
    model = tiny.build("gpt2")
    attached = hg.attach(model)
    assert hg.attach(attached, architecture=attached.architecture).layout.startswith("declared")
    with pytest.raises(hg.HeadgaugeError, match="nope"):
        hg.attach(attached, architecture=hg.Architecture(blocks="nope", qkv="x", n_heads=3))
    model.save_pretrained("model")
    ranks = oracle.flat(hg.measure_weights(model).geometry.ov_rank)
    for source in (model, "model"):
        with_example = hg.measure_weights(source, example=IDS[:2]).geometry.ov_rank
        assert oracle.flat(with_example) == pytest.approx(ranks)
