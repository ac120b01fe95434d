"""Adapted, offloaded and quantised weights act as those of an ordinary model do."""

import copy
import shutil

import accelerate
import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from torch import nn

import headgauge as hg

IDS = torch.stack(tiny.token_rows((9,) * 3))
MANY = torch.stack(tiny.token_rows((24,) * 10))
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
HEADS = "L0H1,L1H2"


def build(family="qwen2", **changes):
    sizes = {"num_hidden_layers": 2} if family == "gpt2" else SMALL
    return tiny.build(family, **sizes | changes)


def lora(model, targets, **settings):
    peft = pytest.importorskip("peft")
    settings = {"r": 2, "lora_alpha": 2, "task_type": "CAUSAL_LM"} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **settings))
    generator = torch.Generator().manual_seed(2)
    for weight in (p for p in adapted.parameters() if p.requires_grad):
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return adapted.eval()


def adapted_everywhere(dtype):
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    model = lora(build(), targets, modules_to_save=["input_layernorm"], lora_dropout=0.3)
    return model.to(dtype), copy.deepcopy(model).merge_and_unload()


def adapted_conv1d(dtype):
    model = lora(build("gpt2"), ["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    return model.to(dtype), copy.deepcopy(model).merge_and_unload()


def on_disk(dtype):
    build("gpt2").save_pretrained("whole")
    places = dict.fromkeys(["transformer.wpe", "transformer.h.0", "transformer.ln_f"], "cpu")
    places |= dict.fromkeys(["transformer.wte", "transformer.h.1", "lm_head"], "disk")
    model = transformers.GPT2LMHeadModel.from_pretrained(
        "whole", device_map=places, offload_folder="offloaded", dtype=dtype
    )
    return model, build("gpt2")


def on_cpu(dtype):
    return accelerate.cpu_offload(build().to(dtype), torch.device("cpu")), build()


def quantised(settings, dequantise, dtype):
    build().save_pretrained("whole")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "whole", quantization_config=settings, device_map="cpu", dtype=dtype
    )
    dense = build()
    for path, module in dense.model.named_modules():
        if isinstance(module, nn.Linear):
            module.weight.data = dequantise(model.model.get_submodule(path).weight).float()
    return model, dense


def int8(dtype):
    pytest.importorskip("bitsandbytes")
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    return quantised(settings, lambda w: w.data * w.SCB[:, None] / 127, dtype)


def nf4(dtype):
    functional = pytest.importorskip("bitsandbytes").functional
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return quantised(settings, lambda w: functional.dequantize_4bit(w.data, w.quant_state), dtype)


def torchao_int8(dtype):
    quantization = pytest.importorskip("torchao.quantization")
    settings = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
    return quantised(settings, lambda w: w.dequantize(), dtype)


# How far the model's own arithmetic is from the dense one, and why it cannot be rewritten.
KINDS = {
    adapted_everywhere: (1e-4, None),
    adapted_conv1d: (1e-4, None),
    on_disk: (1e-5, "offloaded"),
    on_cpu: (1e-5, "offloaded"),
    int8: (0.1, "quantised"),
    nf4: (0.1, "quantised"),
    torchao_int8: (1e-3, "quantised"),
}


def close(actual, expected, tolerance):
    np.testing.assert_allclose(oracle.flat(actual), oracle.flat(expected), atol=tolerance)


@pytest.mark.parametrize("make", KINDS)
def test_weights_are_measured_gauged_and_compared_as_they_act(make):
    (model, dense), (tolerance, _) = make(torch.float32), KINDS[make]
    model, dense = hg.attach(model), hg.attach(dense)
    actual, expected = (
        hg.measure_weights(m, fold_norms=True, composition=True).geometry for m in (model, dense)
    )
    close(actual.ov_rank, expected.ov_rank, min(10 * tolerance, 0.02))
    close(actual.copying_score, expected.copying_score, min(tolerance, 1e-3))
    close(actual.composition.k, expected.composition.k, min(tolerance, 1e-3))
    assert hg.flip_gauge(model, kind="value", scale=8, draws=1).gauge.sweep[0].output_error < 1e-4
    comparison = hg.compare(model, dense).comparison
    assert comparison.equivalent or tolerance > 1e-4, comparison.reasons
    assert not any("one model only" in reason for reason in comparison.reasons)
    assert max(comparison.other_weights.values(), default=0) < 0.01
    assert max(match.ov_distance for match in comparison.matches) < 0.01
    verdict = hg.check_invariance(model, lambda w: w.W_O.norm(dim=(1, 2)), kind="value", draws=1)
    assert not verdict["value"].invariant


@pytest.mark.parametrize("make", KINDS)
def test_heads_are_ablated_recorded_and_edited(make):
    (module, dense), (tolerance, _) = make(torch.float32), KINDS[make]
    model, dense = hg.attach(module), hg.attach(dense)
    results = hg.audit(model, IDS, draws=1, probes=[], markers={"seen": int(IDS[0, 3])})
    assert results.gauge and results.geometry and "seen" in results.probes
    close(results.ablation.delta, hg.ablate(dense, IDS).ablation.delta, tolerance)
    for mode in ("mean", "resample"):
        actual, expected = (hg.ablate(m, IDS, mode=mode, heads=HEADS) for m in (model, dense))
        close(actual.ablation.delta, expected.ablation.delta, tolerance)
    actual, expected = (hg.record(m, IDS[:1], heads="L1H2")["L1H2"] for m in (model, dense))
    for name in ("z", "output", "pattern"):
        ours, theirs = (torch.as_tensor(getattr(r, name)) for r in (actual, expected))
        assert oracle.distance(ours, theirs) < 3 * tolerance
    with hg.edit(module, {"L0H1": 0}), torch.no_grad():
        edited = module(IDS, labels=IDS).loss.item()
    masked = oracle.masked(dense.module, ["L0H1"])(IDS, labels=IDS).loss.item()
    assert edited == pytest.approx(masked, abs=tolerance)


@pytest.mark.parametrize("make", KINDS)
def test_in_bfloat16(make):
    model, dense = make(torch.bfloat16)
    actual, expected = (hg.ablate(m, IDS, heads=HEADS).ablation for m in (model, dense))
    close(actual.delta, expected.delta, 0.2)
    assert 0 < actual.noise_floor < 0.2


@pytest.mark.parametrize("make", KINDS)
def test_a_new_model_is_made_or_refused_before_the_work(make):
    (model, dense), (_, why) = make(torch.float32), KINDS[make]
    model = hg.attach(model)
    if why:
        with pytest.raises(hg.HeadgaugeError, match=why):
            hg.regauge(model)
        with pytest.raises(hg.HeadgaugeError, match=why):
            hg.prune(model, IDS, fraction=0.5)
        with pytest.raises(hg.HeadgaugeError, match=why):
            hg.check_invariance(model, lambda m: [p.numel() for p in m.parameters()], of="model")
        return
    hg.regauge(model, save="gauged")
    assert oracle.distance(oracle.output("gauged"), oracle.output(dense)) < 1e-4
    hg.prune(model, MANY, heads="L0H0,L0H2", refit=False, save="cut")
    masked = oracle.masked(dense, ["L0H0", "L0H2"])
    assert oracle.distance(oracle.output("cut"), oracle.output(masked)) < 1e-4
    assert oracle.distance(oracle.output(model), oracle.output(dense)) < 1e-4
    with pytest.raises(hg.HeadgaugeError, match="merge it first"):
        hg.prune(model, IDS, fraction=0.5, inplace=True)


def test_an_adapter_on_a_tied_embedding_leaves_the_unembedding_alone():
    model = lora(build(tie_word_embeddings=True), ["embed_tokens"])
    hg.regauge(model, save="gauged")
    assert oracle.distance(hg.load("gauged")(IDS).logits.data, model(IDS).logits.data) < 1e-4


@pytest.mark.parametrize("beside", [False, True])
def test_a_folder_with_an_adapter(beside, make_tokenizer):
    build().save_pretrained("base")
    make_tokenizer().save_pretrained("base")
    adapted = lora(transformers.AutoModelForCausalLM.from_pretrained("base"), ["v_proj", "o_proj"])
    adapted.save_pretrained("tuned")
    if beside:
        shutil.copytree("base", "tuned", dirs_exist_ok=True)
        shutil.rmtree("base")
    attached = hg.attach("tuned")
    assert attached.spec.tokenizer is not None
    loss = adapted(IDS, labels=IDS).loss.item()
    assert hg.ablate(attached, IDS, heads=HEADS).ablation.baseline == pytest.approx(loss, abs=1e-5)
    actual, expected = (hg.measure_weights(m) for m in ("tuned", adapted.merge_and_unload()))
    close(actual.geometry.ov_rank, expected.geometry.ov_rank, 1e-4)


def test_an_adapter_brings_its_classifier_or_says_that_its_base_is_gone():
    build().save_pretrained("base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=5)
    adapted = lora(base, ["v_proj"], task_type="SEQ_CLS")
    adapted.save_pretrained("tuned")
    assert torch.allclose(hg.load("tuned")(IDS).logits, adapted(IDS).logits, atol=1e-6)
    adapted.peft_config["default"].base_model_name_or_path = "./no/such/base"
    adapted.peft_config["default"].save_pretrained("tuned")
    with pytest.raises(hg.HeadgaugeError, match="Correct base_model_name_or_path"):
        hg.load("tuned")


def test_activated_lora_is_on_after_its_tokens():
    build().save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    adapted = lora(base, ["q_proj", "v_proj", "up_proj"], alora_invocation_tokens=[3, 4])
    adapted.save_pretrained("tuned")
    ids = IDS.clone()
    ids[:, :5] = torch.tensor([7, 3, 4, 8, 9])
    ids[::2, 6:8] = torch.tensor([3, 4])  # The last invocation counts, so the prefixes differ.
    loss = adapted(ids, labels=ids).loss.item()
    assert abs(loss - base(ids, labels=ids).loss.item()) > 0.01
    zeroed = copy.deepcopy(adapted)
    zeroed.get_base_model().model.layers[0].self_attn.o_proj.weight.data[:, 16:32] = 0
    damage = zeroed(ids, labels=ids).loss.item() - loss
    wide = hg.ablate(hg.attach(adapted), ids, heads="L0H1", dtype="float64")
    assert wide.ablation.delta[0][1] == pytest.approx(damage, abs=1e-5)
    for model in (adapted, "tuned"):
        results = hg.audit(model, ids, skip_probe=True)
        assert results.ablation.baseline == pytest.approx(loss, abs=1e-5)
        assert results.ablation.delta[0][1] == pytest.approx(damage, abs=1e-5)
        assert "no fixed weights" in results.skipped["geometry"]
    for rewrite in (hg.regauge, lambda model: hg.prune(model, ids, heads="L0H0,L0H2")):
        with pytest.raises(hg.HeadgaugeError, match="no fixed weights"):
            rewrite(adapted)
    recorded = hg.record(adapted, ids, heads="L0H1")["L0H1"]
    with pytest.raises(hg.HeadgaugeError, match="read its patterns"):
        _ = recorded.pattern
    assert adapted(ids, labels=ids).loss.item() == loss
    assert not any(module._forward_pre_hooks for module in adapted.modules())


def test_a_dispatched_model_is_copied_and_never_changed():
    model = accelerate.dispatch_model(build(), {"": "cpu"}, force_hooks=True)
    before, expected = oracle.state_of(model), oracle.output(build())
    gauged, _ = hg.regauge(model)
    wide = hg.attach(model, dtype="float64").module
    cut, _ = hg.prune(model, MANY, heads="L0H0,L0H2", save="cut")
    gauged.to(torch.float64)
    assert oracle.state_of(model) == before
    assert cut.dtype == torch.float32 and gauged.dtype == wide.dtype == torch.float64
    assert all(oracle.distance(oracle.output(new), expected) < 1e-4 for new in (gauged, wide))


def test_an_offloaded_model_is_converted_and_gathered_as_a_copy():
    model, dense = on_disk(torch.float32)
    wide, gathered = hg.attach(model, dtype="float64"), hg.attach(model, device="cpu")
    assert wide.weights(1).W_V.dtype == torch.float64 and model.dtype == torch.float32
    assert model.lm_head.weight.is_meta
    assert gathered.module.lm_head.weight is gathered.module.transformer.wte.weight
    for new in (wide, hg.regauge(gathered)[0]):
        assert oracle.distance(oracle.output(new), oracle.output(dense)) < 1e-4
