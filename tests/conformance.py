"""What each family must show, stated from how it is built, and the checks that it goes through."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import oracle
import pytest
import torch
from transformers import GenerationMixin

import headgauge as hg
from headgauge.errors import Unsupported
from headgauge.models.attached.patterns import read_pattern
from headgauge.models.hooking.tracing import record_flow

OTHER_GAUGES = ("query-key", "permutation", "norm")


@dataclass(frozen=True)
class Expected:
    """The defaults are those of `tiny.TEXT` as a pre-norm decoder: a width of 32 over 4 heads."""

    task: str = "causal"
    layers: str = "L0 L1 L2"
    n_heads: int = 4
    n_kv_heads: int = 4
    d_head: int = 8
    value_gauge: str = "full"
    lacks: tuple[str, ...] = ()  # Among `OTHER_GAUGES`.
    cut: bool = True


GROUPED = Expected(n_kv_heads=2)
WIDE = replace(GROUPED, d_head=12)
# ALiBi gives each place in a layer its own slope, so heads cannot trade places.
ALIBI = Expected(lacks=("permutation",))
# Blocks 0 and 2 have no softmax attention. An elementwise gate stands between the values and W_O,
# and only a diagonal matrix passes through it.
GATED = replace(GROUPED, layers="L1 L3", d_head=16, value_gauge="diagonal")
# The norm's output is the residual stream itself, so its scale cannot be undone in its readers.
POST_NORM = Expected(task="masked", lacks=("norm",))
TOWERS = Expected(task="embed", layers="text.L0 text.L1 text.L2 vision.L0 vision.L1")
PAIRED = Expected(task="seq2seq", layers="enc.L0 enc.L1 dec.L0 dec.L1 cross.L0 cross.L1")

# Rotary positions leave a query-key gauge of one turn for each pair of coordinates, and an RMS
# norm on Q and K still leaves the pair's sign.
EXPECTED = {
    "gpt2": Expected(),
    "gpt_neox": Expected(),
    "gptj": Expected(),
    "opt": Expected(),
    "bloom": ALIBI,
    "falcon": Expected(n_kv_heads=1),  # Multi-query unless told otherwise.
    "falcon-grouped": GROUPED,
    "falcon-alibi": ALIBI,
    "llama": replace(GROUPED, n_heads=8, d_head=4),
    "llama-one-kv": Expected(n_kv_heads=1),
    "mistral": WIDE,
    "mixtral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": WIDE,
    "qwen3_next": GATED,
    "qwen3_5": GATED,
    "gemma": WIDE,
    "gemma2": WIDE,
    "gemma3": replace(WIDE, layers="L0 L1 L2 L3"),
    "gemma3-multimodal": WIDE,  # Its language model.
    # No norm before attention. Q and K are normalised over all heads, so none can be taken out.
    "olmo2": replace(GROUPED, lacks=("norm",), cut=False),
    "gpt_oss": WIDE,
    "phi": GROUPED,
    # LayerNorm subtracts the mean of a head's Q or K, which even a change of sign moves.
    "phi-qk-norm": replace(GROUPED, lacks=("query-key",)),
    "phi3": WIDE,
    # Each head has values of `v_head_dim`. Q, K and V read latents, and not the block's norm.
    "deepseek_v3": Expected(d_head=10, lacks=("norm",)),
    "bert": POST_NORM,
    "bert-bare": replace(POST_NORM, task="embed"),
    "roberta": POST_NORM,
    "distilbert": replace(POST_NORM, task="classify"),
    "modernbert": Expected(task="masked"),
    "vit": Expected(task="classify", layers="L0 L1"),
    "dinov2": Expected(task="embed", layers="L0 L1"),
    "clip": TOWERS,
    "siglip": TOWERS,
    "t5": replace(PAIRED, d_head=6),  # Its position bias is a table, which moves with the heads.
    "bart": replace(PAIRED, lacks=POST_NORM.lacks),
    "whisper": PAIRED,
}


def the_heads_are_as_expected(attached, expected):
    assert attached.spec.task.name == expected.task
    assert sorted(layer.name for layer in attached.layers) == sorted(expected.layers.split())
    owners = np.arange(expected.n_kv_heads).repeat(expected.n_heads // expected.n_kv_heads)
    for layer in attached.layers:
        assert (layer.n_heads, layer.d_head) == (expected.n_heads, expected.d_head)
        assert list(layer.kv_head_of) == owners.tolist()
        assert layer.value_gauge == expected.value_gauge


def weights_rebuild_the_heads(attached):
    n_rows = len(next(iter(attached.example.values())))
    with attached.evaluating():
        calls = attached.record(attached.example)
        for position, site in enumerate(attached.sites):
            ends = site.rows["v"].projection.module, site.out.module
            flows = record_flow(ends, lambda: attached.run(attached.example))
            x, (real,) = flows[ends[0]][0].input, flows[ends[1]]
            w = attached.weights(position)
            values = torch.einsum("bsm,kmd->bksd", x.flatten(1, -2), w.W_V)
            values = values if w.b_V is None else values + w.b_V[:, None]
            pattern = read_pattern(site, calls[site.attention], n_rows=n_rows)
            z = (pattern @ values[:, w.kv_head_of]).transpose(1, 2)
            if site.value_gauge == "diagonal":  # What is left over must be a sigmoid gate.
                gate = real.input.view_as(z) / z
                assert ((gate > -0.01) & (gate < 1.01)).float().mean() > 0.995
                z = real.input.view_as(z)
            bias = site.out.read()[1]
            written = torch.einsum("bshd,hdm->bsm", z, w.W_O) + (0 if bias is None else bias)
            assert oracle.distance(written.view_as(real.output), real.output) < 1e-5


def gauges_keep_the_function(model, expected):
    intact, attached = oracle.output(model), hg.attach(model)
    for kind in ("value", "orthogonal", *OTHER_GAUGES):
        if kind in expected.lacks:
            with pytest.raises(Unsupported, match=f"no {kind} gauge"):
                hg.regauge(attached, kind=kind)
            continue
        changed, _ = hg.regauge(attached, kind=kind)
        pairs = zip(changed.parameters(), model.parameters(), strict=True)
        assert max(oracle.distance(a.detach(), b.detach()) for a, b in pairs) > 0.1, kind
        changed = hg.attach(changed)
        assert oracle.distance(oracle.output(changed), intact) < 1e-4, kind
        assert hg.compare(attached, changed).comparison.reasons == (), kind


@torch.no_grad()
def error_of_a_gauge(attached, rows, r):
    """Take `rows[kv_head]` of the first layer for its values, and gauge them by `r[kv_head]`."""
    site, model = attached.sites[0], attached.module
    intact, stored = oracle.output(attached), copy.deepcopy(model.state_dict())
    values, w_o = rows.projection.module, oracle.matrix(site.out.module)
    w_v = oracle.matrix(values)
    w_v[rows.index] = r.mT @ w_v[rows.index]
    if values.bias is not None:
        values.bias[rows.index] = (values.bias[rows.index][:, None] @ r)[:, 0]
    undo = torch.linalg.inv(r).repeat_interleave(w_o.shape[1] // rows.index.numel(), 0)
    w_o.copy_(w_o @ torch.block_diag(*undo).T)
    error = oracle.distance(oracle.output(attached), intact)
    model.load_state_dict(stored)
    return error


def only_the_right_slice_survives_a_gauge(attached, expected):
    generator, shape = torch.Generator().manual_seed(0), (expected.n_kv_heads, expected.d_head)
    diagonal = torch.diag_embed(4 ** (2 * torch.rand(shape, generator=generator) - 1))
    general = torch.linalg.qr(torch.randn(diagonal.shape, generator=generator)).Q @ diagonal
    right, keys = (attached.sites[0].rows[role] for role in "vk")
    assert error_of_a_gauge(attached, right, diagonal) < 1e-5
    error = error_of_a_gauge(attached, right, general)
    assert error < 1e-5 if expected.value_gauge == "full" else error > 1e-3

    wrong = {"coordinates backwards": replace(right, index=right.index.flip(1))}
    if keys.index.shape == shape:
        wrong["K for V"] = keys
    if expected.n_kv_heads > 1:
        wrong["heads interleaved"] = replace(right, index=right.index.reshape(shape[::-1]).T)
        wrong["the next head's rows"] = replace(right, index=right.index.roll(1, 0))
    for name, rows in wrong.items():
        assert error_of_a_gauge(attached, rows, diagonal) > 1e-3, name


def the_sweep_equals_zeroed_weights(model):
    examples = oracle.examples_for(hg.attach(model))
    expected, before = oracle.flat(oracle.damages(model, examples)), oracle.state_of(model)
    ablation = hg.ablate(model, examples).ablation
    assert ablation.runner.startswith("resumed")
    np.testing.assert_allclose(oracle.flat(ablation.delta), expected, atol=1e-5, rtol=0)
    assert np.median(np.abs(expected)) > 1e-3
    assert oracle.state_of(model) == before


def discovery_finds_the_same(model):
    def layout(attached):
        return [
            (
                s.attention,
                s.out,
                s.value_gauge,
                {r: (x.projection, x.index.tolist()) for r, x in s.rows.items()},
            )
            for s in attached.sites
        ]

    found = layout(hg.attach(model, discover=True))
    if model.config.model_type == "siglip":  # The table leaves out the attention that pools.
        assert found.pop()[0] is model.vision_model.head.attention
    assert found == layout(hg.attach(model))


def uneven_heads(attached):
    """All of the first layer, one group of the second, and one head from each group of the last."""
    names = []
    for at, layer in enumerate(attached.layers):
        owners = layer.kv_head_of
        group = [h for h in layer.present if owners[h] == owners[1]]
        one_each = [owners.index(owner) for owner in set(owners)]
        chosen = layer.present if at == 0 else group if at % 2 else one_each
        names += [
            f"{layer.name}H{h}"
            for h in (chosen if at == 0 or len(chosen) < len(owners) else [0, 2])
        ]
    return names


def cutting_equals_masking(model, folder, *, can_be_cut):
    attached = hg.attach(model)
    names, examples = uneven_heads(attached), oracle.examples_for(attached, (13, 11, 12) * 5)
    expected = oracle.output(oracle.masked(model, names))
    assert oracle.distance(oracle.output(attached), expected) > 1e-2
    if not can_be_cut:
        with pytest.raises(Unsupported, match="keep_shape=True"):
            hg.prune(attached, examples, heads=names, refit=False)
        kept, _ = hg.prune(attached, examples, heads=names, refit=False, keep_shape=True)
        assert oracle.distance(oracle.output(kept), expected) < 1e-5
        return
    cut, results = hg.prune(attached, examples, heads=names, refit=False, save=folder)
    assert oracle.distance(oracle.output(cut), expected) < 1e-5
    assert results.pruning.after.parameters < results.pruning.before.parameters
    assert {f"{x.name}H{h}" for x in hg.attach(cut).layers for h in x.removed} == set(names)
    if attached.spec.task.name in ("causal", "seq2seq"):
        assert torch.allclose(
            _generated(cut, examples[0], True), _generated(cut, examples[0], False), atol=1e-3
        )


@torch.no_grad()
def editing_equals_zeroed_weights(attached):
    model, names = attached.module, [f"{layer.name}H1" for layer in attached.layers]
    masked, before = oracle.masked(model, names), oracle.state_of(model)
    example, expected = oracle.examples_for(attached)[0], oracle.output(masked)
    with hg.edit(attached, dict.fromkeys(names, 0)) as module:
        assert oracle.distance(attached.run(attached.example), expected) < 1e-5
        if attached.spec.task.name in ("causal", "seq2seq"):
            edited, zeroed = (_generated(m, example, use_cache=True) for m in (module, masked))
            assert torch.allclose(edited, zeroed, atol=1e-4)
    assert oracle.distance(attached.run(attached.example), expected) > 1e-2
    for layer in range(len(attached.layers)):
        attached.set_weights(layer, attached.weights(layer))
    assert oracle.state_of(model) == before


@torch.no_grad()
def recorded_outputs_sum_to_the_layers(attached):
    examples = oracle.examples_for(attached, (11, 7))
    recording, outs = hg.record(attached, examples), [site.out.module for site in attached.sites]
    inputs = dict(examples[1])  # The shorter one, which was padded.
    labels = inputs.pop("labels", None)
    if attached.spec.task.name == "seq2seq":
        start = torch.tensor([[attached.module.config.decoder_start_token_id]])
        inputs["decoder_input_ids"] = torch.cat([start, labels[:, :-1]], dim=1)
    flows = record_flow(outs, lambda: attached.run(inputs))
    for layer, out in zip(attached.layers, outs, strict=True):
        heads = [recording[f"{layer.name}H{head}"] for head in layer.present]
        total = sum(head.output[1, head.mask[1]] for head in heads)
        real = flows[out][0].output[0] - (0 if out.bias is None else out.bias)
        assert oracle.distance(total, real) < 1e-5


def _generated(model, example, use_cache):
    inputs = {key: value for key, value in example.items() if key != "labels"}
    options = {"max_new_tokens": 5, "do_sample": False, "use_cache": use_cache}
    made = GenerationMixin.generate(
        model, **inputs, **options, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(made.logits)
