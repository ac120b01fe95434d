"""Tests the ways of writing attention that discovery and the proof must see through."""

import copy

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn import functional

import headgauge as hg

WIDTH, N_HEADS, D_HEAD = 20, 6, 4
ROWS = tiny.token_rows((9, 7))
PLENTY = tiny.token_rows((12,) * 8)
EXAMPLES = [{"input_ids": row[None]} for row in ROWS]


class Mixer(nn.Module):
    """Attends with six heads. Each word of `style` changes one thing about how."""

    def __init__(self, style):
        super().__init__()
        self.style, self.n_heads = style, N_HEADS
        inner = N_HEADS * D_HEAD
        shared = 2 * D_HEAD if "tiled" in style else inner
        layers = [nn.Linear(WIDTH, n) for n in (inner, shared, shared)] + [nn.Linear(inner, WIDTH)]
        if "dict" in style:
            self.w, self.names = nn.ModuleDict(zip("qkvo", layers, strict=True)), "qkvo"
        else:
            self.w = nn.Sequential(*layers) if "sequential" in style else nn.ModuleList(layers)
            self.names = range(4)
        self.talk = nn.Parameter(torch.ones(N_HEADS, N_HEADS))
        self.gate = nn.Linear(WIDTH, inner) if "gated" in style else None
        self.judge = nn.Linear(D_HEAD, 1) if "judged" in style else None

    def project(self, role, x):
        layer = self.w[self.names["qkvo".index(role)]]
        return layer.forward(x) if "all-direct" in self.style else layer(x)

    def forward(self, x, store):
        def heads(role):
            by_head = self.project(role, x).unflatten(2, (-1, D_HEAD)).transpose(1, 2)
            return by_head.repeat(1, self.n_heads // by_head.shape[1], 1, 1)

        q = heads("q")
        if not ("reused" in self.style and store):
            k = heads("k")
            store[:] = k, k if "tied" in self.style else heads("v")
        k, v = store
        scores = q @ k.mT / 2
        if self.judge:
            scores = scores + self.judge(v).mT.tanh()
        if "before" in self.style:
            scores = torch.einsum("bhqk,hg->bgqk", scores, self.talk)
        future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
        pattern = scores.masked_fill(future, -torch.inf).softmax(-1)
        if "after" in self.style:
            pattern = torch.einsum("bhqk,hg->bgqk", pattern, self.talk)
        z = (pattern @ v).transpose(1, 2).flatten(2)
        return self.project("o", z * self.gate(x).sigmoid() if self.gate else z)


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.norm, self.mixer, self.direct = nn.LayerNorm(WIDTH), Mixer(style), "direct" in style

    def forward(self, x, store):
        return x + (self.mixer.forward if self.direct else self.mixer)(self.norm(x), store)


class Net(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.embed, self.readout = nn.Embedding(tiny.VOCAB, WIDTH), nn.Linear(WIDTH, tiny.VOCAB)
        self.blocks = nn.ModuleList(Block(style) for _ in range(2))

    def forward(self, ids):
        x, store = self.embed(ids), []
        for block in self.blocks:
            x = block(x, store)
        return self.readout(x)


def build(style):
    torch.manual_seed(0)
    return tiny.sharpen(Net(style))


def layout(**changes):
    """Declares the layout of a `Net`, for tests that are not about discovery."""
    paths = {"q": "w.0", "k": "w.1", "v": "w.2", "out": "w.3", "d_head": D_HEAD}
    return hg.Architecture(**{"blocks": "blocks", "attention": "mixer"} | paths | changes)


REUSING = [
    layout(blocks=("blocks.0",)),
    layout(blocks=("blocks.1",), fusion="reused", k=None, v=None),
]


def outputs_of(model):
    return [block.mixer.w[block.mixer.names[3]] for block in model.blocks]


def without(model, heads):
    zeroed = copy.deepcopy(model)
    for layer, head in (map(int, name[1:].split("H")) for name in heads):
        outputs_of(zeroed)[layer].weight.data.split(D_HEAD, dim=1)[head].zero_()
    return zeroed


@torch.no_grad()
def damages(model, outputs, n_heads):
    """Returns the rise in loss from zeroing each head's columns of these output projections."""
    intact = oracle.loss(model, EXAMPLES, "causal")
    rises = []
    for output in outputs:
        for columns in oracle.matrix(output).chunk(n_heads, dim=1):
            original = columns.clone()
            columns.zero_()
            rises.append(oracle.loss(model, EXAMPLES, "causal") - intact)
            columns.copy_(original)
    assert np.abs(rises).max() > 1e-3
    return rises


@pytest.mark.parametrize(
    "style",
    [
        *("dict direct", "sequential all-direct", "before", "after"),
        *("reused tied", "reused tiled"),
    ],
)
def test_every_head_is_found_and_swept(style):
    model = build(style)
    before, attached = oracle.state_of(model), hg.attach(model)
    measured = hg.ablate(attached, ROWS).ablation
    assert oracle.state_of(model) == before and measured.runner.startswith("resumed")
    expected = damages(model, outputs_of(model), N_HEADS)
    np.testing.assert_allclose(oracle.flat(measured.delta), expected, atol=1e-5)
    reads = (0, 1) * 3 if "tiled" in style else tuple(range(N_HEADS))
    assert [layer.kv_head_of for layer in attached.layers] == [reads, reads]
    pasted = [eval(f"hg.{stack}") for stack in attached.architecture]
    assert hg.attach(model, architecture=pasted).layers == attached.layers


def test_an_edit_reaches_a_projection_whose_forward_is_called_directly():
    model = build("all-direct")
    expected = without(model, ["L1H2"])(ROWS[0][None])
    assert oracle.distance(model(ROWS[0][None]).detach(), expected.detach()) > 1e-3
    with hg.edit(model, {"L1H2": 0}, architecture=layout()):
        torch.testing.assert_close(model(ROWS[0][None]), expected)


def test_talking_heads_are_never_one_wide_head():
    with pytest.raises(hg.HeadgaugeError, match="it is several heads"):
        hg.attach(build("before"), architecture=layout(d_head=N_HEADS * D_HEAD))
    with pytest.raises(hg.HeadgaugeError, match="scores are mixed across heads"):
        hg.attach(build("after gated"), architecture=layout())


@pytest.mark.parametrize("size", [0, 1, 100])
def test_heads_with_the_same_weights_are_never_one_wide_head(size):
    model = build("list")
    for layer in (layer for block in model.blocks for layer in block.mixer.w[:3]):
        for weight in layer.parameters():
            weight.data = torch.cat([weight.data[:D_HEAD]] * N_HEADS)
    for weight in model.blocks[0].mixer.w[0].parameters():
        weight.data *= size
    assert [layer.n_heads for layer in hg.attach(model).layers] == [N_HEADS] * 2
    with pytest.raises(hg.HeadgaugeError, match="the head size is wrong"):
        hg.attach(model, architecture=layout(q=None, k=None, d_head=N_HEADS * D_HEAD))


def test_values_that_also_steer_the_scores_prove_no_gauge():
    with pytest.raises(hg.HeadgaugeError, match="did not carry through"):
        hg.attach(build("judged"), architecture=layout(q=None, k=None))


def test_tiled_groups_are_measured_gauged_and_cut_by_their_own_pairing():
    model, ids = build("tiled"), ROWS[0][None]
    attached = hg.attach(model, architecture=layout(grouping="tiled"))
    _, _, v, o = (layer.weight.detach().double() for layer in model.blocks[0].mixer.w)
    circuits = torch.stack([o.chunk(6, 1)[h] @ v.chunk(2)[h % 2] for h in range(6)])
    unit = functional.normalize(circuits.flatten(1))
    measured = hg.measure_weights(attached).geometry.ov_circuit_similarity[0]
    np.testing.assert_allclose(measured, unit @ unit.T, atol=1e-9)

    torch.testing.assert_close(hg.regauge(attached)[0](ids), model(ids), atol=1e-3, rtol=0)
    moved = hg.attach(copy.deepcopy(model), architecture=attached.architecture)
    moved.set_weights(0, moved.weights(0).with_order([3, 0, 5, 4, 1, 2]))
    torch.testing.assert_close(moved.module(ids), model(ids))

    for heads in (["L0H2", "L0H3"], ["L0H0", "L0H2", "L0H4"]):
        cut = hg.prune(attached, PLENTY, heads=heads, refit=False)[0]
        torch.testing.assert_close(cut(ids), without(model, heads)(ids))
    with pytest.raises(hg.HeadgaugeError, match="would read the wrong ones"):
        hg.prune(attached, PLENTY, heads=["L0H0", "L0H3"], refit=False)


def test_what_reused_values_rule_out_is_unmeasured_or_refused():
    model = build("reused")
    attached = hg.attach(model, architecture=REUSING)
    geometry = hg.measure_weights(attached).geometry
    norms = [part.norm().item() for part in outputs_of(model)[1].weight.chunk(N_HEADS, 1)]
    np.testing.assert_allclose(geometry.output_norm[1], norms, rtol=1e-5)
    assert np.isnan(geometry.ov_rank[1]).all() and np.isfinite(geometry.ov_rank[0]).all()
    for head, why in {"L0H1": "later layers reuse", "L1H1": "from an earlier layer"}.items():
        with pytest.raises(hg.HeadgaugeError, match=why):
            hg.prune(attached, PLENTY, heads=[head], refit=False)
        masked = hg.prune(attached, PLENTY, heads=[head], refit=False, keep_shape=True)[0]
        expected = without(model, [head])
        torch.testing.assert_close(masked(ROWS[0][None]), expected(ROWS[0][None]))


SHARING = tiny.WIDE | {
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": 5,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "hidden_size_per_layer_input": 8,
}
GEMMAS = {
    "Gemma3n": {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 3},
    "Gemma4": {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
}


@pytest.mark.parametrize("name", GEMMAS)
def test_gemmas_that_reuse_keys_and_values_are_audited_whole(name):
    config = getattr(transformers, f"{name}TextConfig")(**SHARING | GEMMAS[name])
    torch.manual_seed(0)
    model = tiny.sharpen(getattr(transformers, f"{name}ForCausalLM")(config))
    measured = hg.audit(model, ROWS, skip_probe=True, draws=1).ablation
    expected = damages(model, [layer.self_attn.o_proj for layer in model.model.layers], 4)
    np.testing.assert_allclose(oracle.flat(measured.delta), expected, atol=1e-4)
    assert measured.runner.startswith("resumed")


def test_a_leak_into_later_examples_is_noticed():
    class Leaky(Net):
        def forward(self, ids):
            return super().forward(ids).cumsum(0)

    with pytest.raises(hg.HeadgaugeError, match="depends on the others in the batch"):
        hg.attach(tiny.sharpen(Leaky("list")), architecture=layout())


def test_a_model_that_drops_the_axis_of_a_single_example_is_refused():
    class Squeezing(Net):
        def forward(self, ids):
            return super().forward(ids)[:, -1].squeeze(0)

    with pytest.raises(hg.HeadgaugeError, match="first axis of its input and output is the batch"):
        hg.attach(tiny.sharpen(Squeezing("list")), architecture=layout())


ADAPTED = {
    "table": (lambda: tiny.build("gpt2"), ["c_attn", "c_proj", "c_fc"]),
    "hand-written": (lambda: tiny.sharpen(tiny.HomeMade((3,), 3)), r".*(w[qkvo]|mlp\.[02])"),
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ADAPTED)
def test_heads_are_found_under_adapters_on_every_layer(name):
    peft = pytest.importorskip("peft")
    make, targets = ADAPTED[name]
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(make(), settings).eval()
    merged = copy.deepcopy(adapted).merge_and_unload()
    measured = hg.ablate(adapted, ROWS).ablation.delta
    expected = oracle.damages(merged, EXAMPLES)
    np.testing.assert_allclose(oracle.flat(measured), oracle.flat(expected), atol=1e-4)
    attached = hg.attach(adapted)
    assert [mlp.name for mlp in attached.mlps] == [f"{site.name}MLP" for site in attached.sites]


class LowRank(nn.Module):
    def __init__(self, base, between):
        super().__init__()
        self.base, self.between = base, between
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.between(self.down(x)))


def with_own_adapters(names, between):
    model = tiny.HomeMade((3, 3), 3)
    for block in model.blocks:
        for name in names:
            setattr(block.attn, name, LowRank(getattr(block.attn, name), between))
    return tiny.sharpen(model)


@pytest.mark.parametrize("names", [("wo",), ("wq", "wk", "wv", "wo")])
def test_an_adapter_written_by_hand_is_part_of_its_layer(names):
    model = with_own_adapters(names, nn.Identity())
    measured, intact = hg.ablate(model, ROWS).ablation.delta, oracle.loss(model, EXAMPLES, "causal")
    keep = (torch.arange(9) // 3 != 1).float()
    with model.blocks[0].attn.wo.register_forward_pre_hook(lambda _, args: args[0] * keep):
        assert measured[0][1] == pytest.approx(
            oracle.loss(model, EXAMPLES, "causal") - intact, 1e-3
        )


def test_adapters_that_cannot_be_seen_through_ask_to_be_merged():
    with pytest.raises(hg.HeadgaugeError, match="an adapter reads the heads"):
        hg.attach(with_own_adapters(["wo"], nn.ReLU()))
    peft = pytest.importorskip("peft")
    for target in ("self_attn", "out_proj"):
        layer = nn.TransformerEncoderLayer(12, 2, 20)
        with pytest.raises(hg.HeadgaugeError, match="merge the adapter"):
            hg.attach(peft.get_peft_model(layer, peft.LoraConfig(r=2, target_modules=[target])))


class HeadByHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(tiny.Attention(WIDTH, 1, D_HEAD, out=False) for _ in range(3))
        self.wo = nn.Linear(3 * D_HEAD, WIDTH)

    def forward(self, x):
        return self.wo(torch.cat([head(x) for head in self.heads], dim=2))


class BesideTheMlp(nn.Module):
    """Takes an MLP's neurons, three queries, one key and one value from one projection."""

    def __init__(self):
        super().__init__()
        self.wide, self.down = nn.Linear(WIDTH, 7 + 5 * D_HEAD), nn.Linear(7, WIDTH)
        self.wo = nn.Linear(3 * D_HEAD, WIDTH)

    def forward(self, x):
        neurons, rest = self.wide(x).tensor_split([7], dim=2)
        q, k, v = rest.unflatten(2, (5, D_HEAD)).transpose(1, 2).split([3, 1, 1], dim=1)
        z = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(z.transpose(1, 2).flatten(2)) + self.down(neurons.relu())


def made_of(attention):
    model = tiny.HomeMade((1, 1))
    for block in model.blocks:
        block.attn = attention()
    return tiny.sharpen(model)


@pytest.mark.parametrize("attention", [HeadByHead, BesideTheMlp])
def test_projections_that_are_more_or_less_than_one_layer(attention):
    model, ids = made_of(attention), ROWS[0][None]
    attached = hg.attach(model)
    expected = damages(model, [block.attn.wo for block in model.blocks], 3)
    measured = hg.ablate(attached, ROWS).ablation.delta
    np.testing.assert_allclose(oracle.flat(measured), expected, atol=1e-5)
    gauged = hg.regauge(attached)[0]
    torch.testing.assert_close(gauged(ids), model(ids), atol=1e-3, rtol=0)
    assert not torch.allclose(gauged.blocks[0].attn.wo.weight, model.blocks[0].attn.wo.weight)
    with pytest.raises(hg.HeadgaugeError, match="cannot be cut out; keep_shape"):
        hg.prune(attached, PLENTY, heads=["L0H1"], refit=False)


def test_the_pattern_and_queries_of_a_head_that_is_a_module():
    model = made_of(HeadByHead)
    attached, head = hg.attach(model), model.blocks[0].attn.heads[2]
    x = model.blocks[0].norm(model.tokens(ROWS[0]))
    future = torch.full((len(x), len(x)), -torch.inf).triu(1)
    expected = (head.wq(x) @ head.wk(x).T / 3 + future).softmax(1)
    measured = hg.record(attached, ROWS[:1], heads="L0H2")["L0H2"].pattern[0]
    torch.testing.assert_close(measured, expected)
    assert torch.equal(attached.weights(0).W_Q[2], head.wq.weight.T)


class HandingOver(nn.Module):
    """Hands its layers' weights to torch without calling them, and leaves one bias out."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.wo = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        x, future = x.transpose(0, 1), torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        biases = torch.cat([self.q.bias, self.k.bias, self.v.bias])
        output, _ = functional.multi_head_attention_forward(
            *(x, x, x, WIDTH, 5, None, biases, None, None, False, 0.0, self.wo.weight, None),
            attn_mask=future,
            use_separate_proj_weight=True,
            q_proj_weight=self.q.weight,
            k_proj_weight=self.k.weight,
            v_proj_weight=self.v.weight,
        )
        return output.transpose(0, 1)


def test_layers_whose_weights_are_handed_to_torch():
    model, ids = made_of(HandingOver), ROWS[0][None]
    before, attached = oracle.state_of(model), hg.attach(model)
    measured = hg.ablate(attached, ROWS).ablation
    assert oracle.state_of(model) == before
    assert measured.baseline == pytest.approx(oracle.loss(model, EXAMPLES, "causal"), abs=1e-5)
    expected = damages(model, [block.attn.wo for block in model.blocks], 5)
    np.testing.assert_allclose(oracle.flat(measured.delta), expected, atol=1e-5)
    assert torch.equal(attached.weights(1).W_K[2], model.blocks[1].attn.k.weight[8:12].T)
    with hg.edit(attached, {"L0H1": 0}):
        edited = model(ids)
    with pytest.raises(hg.HeadgaugeError, match="keep_shape"):
        hg.prune(attached, PLENTY, heads="L0H1", refit=False)
    model.blocks[0].attn.wo.weight.data[:, 4:8] = 0
    torch.testing.assert_close(edited, model(ids))


class Conv1D(nn.Module):
    """Keeps no record of its input's width, as in copies of GPT-2's code."""

    def __init__(self, n_in, nf):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.zeros(n_in, nf))

    def forward(self, x):
        return x @ self.weight


def test_a_layer_named_conv1d_may_be_linear_or_a_convolution():
    model = tiny.HomeMade((3, 3), 3)
    for attention in (block.attn for block in model.blocks):
        attention.wv, attention.wo = Conv1D(WIDTH, 9), Conv1D(9, WIDTH)
    model.unused = type("Conv1D", (nn.Conv1d,), {})(2, 3, 1)
    attached = hg.attach(tiny.sharpen(model))
    assert torch.equal(attached.weights(1).W_V[2], attention.wv.weight[:, 6:])
    measured, intact = hg.ablate(attached, ROWS).ablation, oracle.loss(model, EXAMPLES, "causal")
    attention.wo.weight.data[3:6] = 0
    assert measured.delta[1][1] == pytest.approx(
        oracle.loss(model, EXAMPLES, "causal") - intact, 1e-3
    )


def test_bare_parameters_are_named_as_the_reason():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkvo = nn.Parameter(torch.zeros(4, 3, WIDTH, D_HEAD))

        def forward(self, x):
            q, k, v = torch.einsum("bsm,rhmd->rbhsd", x, self.qkvo[:3])
            z = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return torch.einsum("bhsd,hmd->bsm", z, self.qkvo[3])

    with pytest.raises(hg.HeadgaugeError, match=r"blocks\.0\.attn projects by bare parameters"):
        hg.attach(made_of(Bare))


class WithMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.wo = nn.Linear(WIDTH, 9 * D_HEAD), nn.Linear(3 * D_HEAD, WIDTH)
        self.keys, self.values = (nn.Parameter(torch.ones(1, 3, 2, D_HEAD)) for _ in range(2))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 3, D_HEAD)).permute(2, 0, 3, 1, 4)
        k, v = (
            torch.cat([memory.expand(len(x), -1, -1, -1), projected], dim=2)
            for memory, projected in ((self.keys, k), (self.values, v))
        )
        future = torch.full((x.shape[1], k.shape[2]), -torch.inf).triu(3)
        self.pattern = (q @ k.mT / 2 + future).softmax(3)
        return self.wo((self.pattern @ v).transpose(1, 2).flatten(2))


def test_heads_that_also_attend_to_a_learned_memory():
    model = made_of(WithMemory)
    attached = hg.attach(model)
    expected = damages(model, [block.attn.wo for block in model.blocks], 3)
    measured = hg.ablate(attached, ROWS).ablation.delta
    np.testing.assert_allclose(oracle.flat(measured), expected, atol=1e-5)
    pattern = hg.record(attached, ROWS[:1], heads="L1H2")["L1H2"].pattern
    model(ROWS[0][None])
    torch.testing.assert_close(pattern, model.blocks[1].attn.pattern[:, 2, :, 2:])


@pytest.mark.parametrize(("style", "stacks"), [("gated", layout()), ("gated reused", REUSING)])
def test_the_pattern_of_a_gated_layer_leaves_the_gate_out(style, stacks):
    model = build(style)
    block = model.blocks[0]
    x = block.norm(model.embed(ROWS[0]))
    q, k = (layer(x)[:, D_HEAD : 2 * D_HEAD] for layer in block.mixer.w[:2])
    future = torch.full((len(x), len(x)), -torch.inf).triu(1)
    expected = (q @ k.T / 2 + future).softmax(1)

    recording = hg.record(model, ROWS[:1], heads="L0H1", architecture=stacks)

    torch.testing.assert_close(recording["L0H1"].pattern[0], expected)
