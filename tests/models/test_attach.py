"""Tests attaching to hand-written, wrapped, adapted and stored models."""

import argparse
import copy
from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn import functional

import headgauge as hg


class FusedAttention(nn.Module):
    """Attends with one projection for Q, K and V, and with torch's own kernel."""

    def __init__(self, interleaved):
        super().__init__()
        self.interleaved, self.mix, self.back = interleaved, nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        if self.interleaved:
            q, k, v = self.mix(x).unflatten(2, (3, 3, 8)).permute(3, 0, 2, 1, 4)
        else:
            q, k, v = self.mix(x).unflatten(2, (3, 3, 8)).permute(2, 0, 3, 1, 4)
        z = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.back(z.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(24, 48), nn.Linear(24, 48), nn.Linear(48, 24)

    def forward(self, x):
        return x + self.down(self.up(x) * functional.silu(self.gate(x)))


def stacked(*blocks):
    layers = nn.Embedding(tiny.VOCAB, 24), nn.Sequential(*blocks), nn.Linear(24, tiny.VOCAB)
    return tiny.sharpen(nn.Sequential(*layers))


HOME_MADE = {
    "separate and uneven": (tiny.uneven, [3, 5, 2]),
    "concatenated": (
        lambda: stacked(FusedAttention(False), GatedMlp(), FusedAttention(False)),
        [3, 3],
    ),
    "interleaved": (
        lambda: stacked(FusedAttention(True), FusedAttention(True), GatedMlp()),
        [3, 3],
    ),
}


@pytest.mark.parametrize("name", HOME_MADE)
def test_a_home_made_model_is_discovered_swept_and_left_bit_for_bit(name):
    build, head_counts = HOME_MADE[name]
    model = build().train()
    before, attached = oracle.state_of(model), hg.attach(model)
    assert [layer.n_heads for layer in attached.layers] == head_counts
    examples = oracle.examples_for(attached)
    measured = hg.ablate(model, examples).ablation.delta
    np.testing.assert_allclose(
        oracle.flat(measured), oracle.flat(oracle.damages(model, examples)), atol=1e-5
    )
    assert oracle.state_of(model) == before
    pasted = eval(f"[{', '.join(f'hg.{stack}' for stack in attached.architecture)}]")
    assert hg.attach(model, architecture=pasted).layers == attached.layers


def test_a_gated_mlp_is_not_mistaken_for_attention():
    with pytest.raises(hg.HeadgaugeError, match=r"No attention heads could be proved.*tried"):
        hg.attach(stacked(GatedMlp(), GatedMlp()))


class FusedMlp(nn.Module):
    """Has five neurons, whose gates and inputs `pair_up` takes from one layer's ten rows."""

    def __init__(self, pair_up, between):
        super().__init__()
        self.attention = FusedAttention(False)
        self.pair_up, self.between = pair_up, between
        self.wide, self.down = nn.Linear(24, 10), nn.Linear(5, 24)

    def forward(self, x):
        x = self.attention(x)
        gate, up = self.pair_up(self.wide(x))
        return x + self.down(self.between(functional.silu(gate) * up))


def in_halves(rows):
    return rows[..., :5], rows[..., 5:]


@pytest.mark.parametrize(
    ("pair_up", "between", "rows_of_second_neuron"),
    [
        (in_halves, torch.clone, [[1, 6]]),
        (lambda rows: (rows[..., 0::2], rows[..., 1::2]), torch.clone, [[2, 3]]),
        (lambda rows: (rows[..., :5], rows[..., 5:].flip(-1)), torch.clone, []),
        (in_halves, lambda neurons: neurons.cumsum(-1), []),
        (in_halves, torch.ones_like, []),
    ],
    ids=["halves", "alternate rows", "other pairs", "neurons mix", "neurons unread"],
)
def test_an_mlp_counts_only_with_the_rows_that_make_each_neuron(
    pair_up, between, rows_of_second_neuron
):
    mlps = hg.attach(stacked(FusedMlp(pair_up, between))).mlps
    assert [mlp.writers[0].index[1].tolist() for mlp in mlps] == rows_of_second_neuron


@pytest.mark.parametrize("wrong", [{"fusion": "grouped"}, {"d_head": 4}, {"d_head": 24}])
def test_a_wrong_declaration_is_refused(wrong):
    model = stacked(FusedAttention(False), FusedAttention(False))
    right = {"blocks": "1", "qkv": "mix", "out": "back", "d_head": 8}
    assert len(hg.attach(model, architecture=hg.Architecture(**right)).layers) == 2
    with pytest.raises(hg.HeadgaugeError, match="does not fit"):
        hg.attach(model, architecture=hg.Architecture(**right | wrong))


def test_without_an_output_projection_all_runs_but_the_gauge():
    model, rows = tiny.no_output_projection(), tiny.token_rows()
    results = hg.audit(model, rows)
    assert "no output projection" in results.skipped["gauge"]
    assert results.geometry.ov_rank is None and results.geometry.value_rank[0].shape == (4,)
    assert "value" in results.geometry.survives["value_rank"]
    assert results.probes["dup"].n_scored
    examples = [{"input_ids": row[None]} for row in rows]
    intact = oracle.loss(model, examples, "causal")
    keep = torch.ones(4, 6).index_fill(0, torch.tensor(2), 0).flatten()
    with model.blocks[1].attn.register_forward_hook(lambda _, __, z: z * keep):
        expected = oracle.loss(model, examples, "causal") - intact
    assert results.ablation.delta[1][2] == pytest.approx(expected, abs=1e-5)
    assert abs(expected) > 1e-3


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_encoder_in_eval_mode_with_padding(batch_first):
    layer = nn.TransformerEncoderLayer(12, 2, 20, batch_first=batch_first)
    model = tiny.sharpen(nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first))
    rows = [torch.randn(1, n, 12, generator=torch.Generator().manual_seed(n)) for n in (5, 9, 7)]
    zeroed = copy.deepcopy(model)
    zeroed.layers[0].self_attn.out_proj.weight.data[:, 6:] = 0

    def pooled(m):
        return torch.cat([m(x[0])[None].mean(1) for x in rows]).detach()

    expected = float((1 - functional.cosine_similarity(pooled(model), pooled(zeroed))).mean())
    assert hg.ablate(model, rows).ablation.delta[0][1] == pytest.approx(expected, abs=1e-5)
    assert expected > 1e-3


def test_wrappers_are_seen_through(tmp_path):
    model, rows = tiny.build("llama"), tiny.token_rows()
    expected = oracle.flat(oracle.damages(model, [{"input_ids": row[None]} for row in rows]))
    unwrapped = oracle.flat(hg.ablate(model, rows).ablation.delta)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for wrapped in (torch.compile(model), nn.parallel.DistributedDataParallel(model)):
            measured = oracle.flat(hg.ablate(wrapped, rows).ablation.delta)
            np.testing.assert_allclose(measured, unwrapped)
            np.testing.assert_allclose(measured, expected, atol=1e-5)
    finally:
        torch.distributed.destroy_process_group()


def test_the_weights_of_an_adapter_count():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["v_proj", "o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.build("llama"), settings)
    merged = copy.deepcopy(adapted).merge_and_unload()
    measured, expected, bare = (
        hg.audit(model, tiny.token_rows(), skip_probe=True, draws=1)
        for model in (adapted, merged, tiny.build("llama"))
    )
    for pick in (lambda r: r.geometry.ov_rank, lambda r: r.ablation.delta):
        np.testing.assert_allclose(
            oracle.flat(pick(measured)), oracle.flat(pick(expected)), atol=1e-4
        )
        assert np.abs(oracle.flat(pick(measured)) - oracle.flat(pick(bare))).max() > 1e-2


class Packed(nn.Module):
    """Holds integer weights with a scale, as quantised layers do."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = nn.Parameter((linear.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return functional.linear(x, self.weight.to(x.dtype) / 100)


def test_quantised_weights_are_read_as_they_act_and_never_rewritten():
    model = tiny.build("llama")
    attention = model.model.layers[0].self_attn
    attention.v_proj = Packed(attention.v_proj)
    measured = hg.attach(model).weights(0).W_V
    assert torch.allclose(measured.mT.flatten(0, 1), attention.v_proj.weight / 100)
    with pytest.raises(hg.HeadgaugeError, match="cannot be rewritten"):
        hg.regauge(model)


def test_a_head_that_the_checkpoint_lacked_is_scored_with_a_note_unless_a_task_is_named(folders):
    fresh = transformers.AutoModelForSequenceClassification.from_pretrained(folders["bert"])
    attached = hg.attach(fresh)
    assert attached.spec.task.name == "classify" and "task='embed'" in attached.notes[0]
    assert hg.attach(fresh, task="embed").spec.task.name == "embed"
    assert hg.attach(folders["distilbert"]).spec.task.name == "classify"


def test_a_model_comes_back_as_it_was_after_an_error():
    model, calls = tiny.build("gpt2").train(), []
    before = oracle.state_of(model)

    def failing(output, batch):
        calls.append(1)
        if len(calls) >= 20:
            raise ZeroDivisionError
        return output.mean((1, 2))

    with pytest.raises(ZeroDivisionError):
        hg.ablate(model, tiny.token_rows(), metric=failing)
    assert oracle.state_of(model) == before


def test_non_finite_weights_are_refused():
    model = tiny.build("gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = torch.nan
    with pytest.raises(hg.HeadgaugeError, match=r"h\.1\.mlp\.c_fc\.weight hold NaN"):
        hg.attach(model)


def test_checkpoints_as_trainers_save_them():
    Path("net.py").write_text(
        "import tiny\ndef build(d_head):\n    return tiny.HomeMade(d_head=d_head)"
    )
    state = tiny.uneven().state_dict()
    wrapped = {f"module._orig_mod.{key}": value for key, value in state.items()}
    extras = {"args": argparse.Namespace(lr=1), "best": np.float32(2), "log": np.ones(2)}

    def load(content, **options):
        torch.save(content, "c.pt")
        return hg.load("net.py:build", ckpt="c.pt", model_args={"d_head": 6}, **options)

    for content in (state, {"model": wrapped, **extras}, {"state_dict": state}):
        assert torch.equal(load(content).readout.weight, state["readout.weight"])
    assert torch.equal(load({"ema": state}, ckpt_key="ema").readout.bias, state["readout.bias"])
    with pytest.raises(hg.HeadgaugeError, match="trust=True"):
        load({"model": state, "other": Path("x").stat})
    state["surplus"] = state.pop("readout.bias")
    with pytest.raises(
        hg.HeadgaugeError, match=r"missing keys: readout\.bias; unexpected keys: surplus"
    ):
        load(state)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "vit", "bert", "t5", "qwen3_5", "clip", "gemma2"]
)
def test_weights_read_from_shards_equal_those_of_the_built_model(family):
    model = tiny.build(family)
    model.save_pretrained("sharded", max_shard_size="20KB")
    streamed, built = (hg.measure_weights(m, fold_norms=True) for m in ("sharded", model))
    assert "read from the files" in streamed.run.layout
    assert streamed.layers == built.layers
    assert streamed.geometry.measures.keys() == built.geometry.measures.keys()
    for name, values in built.geometry.measures.items():
        np.testing.assert_allclose(
            oracle.flat(streamed.geometry.measures[name]), oracle.flat(values), atol=1e-9
        )


def test_a_linear_subclass_that_returns_more_keeps_the_fast_path():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    model = tiny.uneven()
    model.blocks[0].mlp[0] = tiny.sharpen(Router(20, 28))
    model.blocks[0].mlp[1].register_forward_pre_hook(lambda _, args: args[0][0])
    runner = hg.ablate(model, tiny.token_rows()).ablation.runner
    assert runner.startswith("resumed")
    assert runner == hg.ablate(tiny.uneven(), tiny.token_rows()).ablation.runner


def test_what_multihead_attention_rules_out_is_refused():
    class Across(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(12, 3, kdim=5, vdim=5, batch_first=True)

        def forward(self, x):
            return self.attention(x, x[..., :5], x[..., :5])[0]

    features = torch.randn(20, 7, 12, generator=torch.Generator().manual_seed(0))
    with pytest.raises(hg.HeadgaugeError, match="kdim or vdim"):
        hg.attach(Across(), example=features[:2])
    layer = tiny.sharpen(nn.TransformerEncoderLayer(12, 3, 20, batch_first=True))
    with pytest.raises(hg.HeadgaugeError, match="keep_shape"):
        hg.prune(layer, features, heads="L0H1")


def test_a_model_that_needs_a_second_tensor():
    class Shifted(tiny.HomeMade):
        def forward(self, ids, shift):
            return super().forward((ids + shift) % tiny.VOCAB)

    model, ids = tiny.sharpen(Shifted((3, 3), 3)), torch.stack(tiny.token_rows((9,) * 4))
    data = {"input_ids": ids, "shift": ids.flip(0)}

    def loss():
        return nn.functional.cross_entropy(model(*data.values())[:, :-1].mT, ids[:, 1:]).item()

    measured, intact = hg.ablate(model, data, example=data).ablation, loss()
    model.blocks[1].attn.wo.weight.data[:, :3] = 0
    assert (measured.baseline, measured.delta[1][0]) == pytest.approx(
        (intact, loss() - intact), abs=1e-5
    )


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_the_data_chooses_the_towers_that_are_swept(family):
    model = hg.attach(tiny.build(family))
    swept = {}
    for keys in (("input_ids",), ("pixel_values",), ("input_ids", "pixel_values")):
        data = {key: torch.cat([model.example[key], model.example[key].flip(-1)]) for key in keys}
        delta = hg.ablate(model, data).ablation.delta
        pairs = zip(model.layers, delta, strict=True)
        swept[keys] = {layer.stack for layer, row in pairs if np.isfinite(row).any()}
    assert list(swept.values()) == [{"text"}, {"vision"}, {"text", "vision"}]
