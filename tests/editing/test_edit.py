import copy
import dataclasses

import numpy as np
import oracle
import pytest
import tiny
import torch
from torch import nn

import headgauge as hg

ROWS = tiny.token_rows()
IDS = torch.stack(tiny.token_rows([9] * 3))


@pytest.fixture
def model():
    return tiny.build("gpt2")


def with_hook(model, change):
    """The logits with L1H2 changed by hand."""

    def hook(_, args):
        z = args[0].clone()
        z[..., 16:24] = change(args[0][..., 16:24])
        return z

    with model.transformer.h[1].attn.c_proj.register_forward_pre_hook(hook):
        return model(IDS).logits


VECTOR = torch.linspace(-2, 2, 8)


@pytest.mark.parametrize(
    ("change", "by_hand"),
    [
        (2.5, lambda z: 2.5 * z),
        (np.float32(-1), lambda z: -z),
        (VECTOR.double(), lambda z: VECTOR),
        (
            VECTOR * torch.arange(3.0)[:, None, None],
            lambda z: VECTOR * torch.arange(3.0)[:, None, None],
        ),
        (lambda z: z.flip(1), lambda z: z.flip(1)),
        (lambda z: z.mean(1, keepdim=True), lambda z: z.mean(1, keepdim=True)),
        (lambda z: z.mul_(3), lambda z: 3 * z),
    ],
)
def test_numbers_tensors_and_functions_equal_a_hook(model, change, by_hand):
    before, expected = oracle.state_of(model), with_hook(model, by_hand)
    with hg.edit(model, {"L1H2": change}) as module:
        assert module is model and torch.allclose(model(IDS).logits, expected, atol=1e-5)
    assert oracle.state_of(model) == before
    assert not torch.allclose(model(IDS).logits, expected, atol=1e-2)


def test_edits_nest_the_outer_first(model):
    with hg.edit(model, {"L1H2": VECTOR}), hg.edit(model, {"L1H2": 2}):
        inner = model(IDS).logits
    assert torch.allclose(inner, with_hook(model, lambda z: 2 * VECTOR), atol=1e-5)


def test_gradients_pass_through_and_training_mode_is_kept(model):
    gate, masked = torch.ones((), requires_grad=True), oracle.masked(model, ["L0H1"])
    masked(IDS, labels=IDS).loss.backward()
    with hg.edit(model, {"L0H1": 0, "L1H2": lambda z: gate * z}):
        model(IDS, labels=IDS).loss.backward()
    assert torch.allclose(model.lm_head.weight.grad, masked.lm_head.weight.grad, atol=1e-5)
    out = masked.transformer.h[1].attn.c_proj.weight
    assert float(gate.grad) == pytest.approx(
        float((out * out.grad)[16:24].detach().sum()), abs=1e-5
    )
    with hg.edit(model.train(), {"L0H1": 0}):
        assert model.training and torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"L0H0": 0, "L7H0": 0}, "no head L7H0.*L0 to L2"),
        ({"L1H2": torch.ones(5)}, r"L1H2 has the shape \[5\].*\[batch, seq, 8\]"),
        ({"L1H2": torch.ones(4, 8)}, r"L1H2 has the shape \[4, 8\].*\[3, 9, 8\]"),
        ({"L1H2": lambda z: z[..., :1]}, r"L1H2 returned the shape \[3, 9, 1\].*\[3, 9, 8\]"),
        ({"L1H2": lambda z: z.mean(0)}, r"L1H2 returned the shape \[9, 8\].*\[3, 9, 8\]"),
        ({"L1H2": lambda z: None}, r"L1H2 returned a NoneType.*\[3, 9, 8\]"),
        ({"L1H2": "zero"}, "L1H2 must be a finite number"),
        (["L1H2"], "a dict"),
    ],
)
def test_a_wrong_edit_is_refused_and_the_model_comes_back(model, edits, message):
    before = oracle.state_of(model)
    with pytest.raises(hg.HeadgaugeError, match=message), hg.edit(model, edits):
        model(IDS)
    assert oracle.state_of(model) == before


def test_an_audit_of_an_edited_model_measures_the_edit(model):
    masked = oracle.masked(model, ["L0H1"])
    expected, bare = (hg.audit(m, ROWS, draws=1) for m in (masked, model))
    with hg.edit(model, {"L0H1": 0}):
        edited = hg.audit(model, ROWS, draws=1)
        with pytest.raises(hg.HeadgaugeError, match="L0H1 are no part of the weights"):
            hg.regauge(model)
    for pick in (lambda r: r.ablation.delta, lambda r: r.patterns["induction"]):
        np.testing.assert_allclose(
            oracle.flat(pick(edited)), oracle.flat(pick(expected)), atol=1e-5
        )
    np.testing.assert_allclose(edited.geometry.ov_rank, bare.geometry.ov_rank)
    assert any("L0H1 are in force" in note for note in edited.run.notes)


@pytest.mark.parametrize(
    "change", [VECTOR, lambda z: z.flip(1), lambda z: z.flip(0)], ids=["tensor", "seq", "batch"]
)
def test_a_sweep_under_any_edit_gives_each_example_as_it_is_alone(model, change):
    examples, masked = [{"input_ids": row[None]} for row in ROWS], oracle.masked(model, ["L1H2"])
    with hg.edit(model, {"L0H1": change}), hg.edit(masked, {"L0H1": change}):
        ablation = hg.ablate(model, ROWS).ablation
        intact, without = (oracle.loss(m, examples, "causal") for m in (model, masked))
    assert ablation.baseline == pytest.approx(intact, abs=1e-5)
    assert ablation.delta[1][2] == pytest.approx(without - intact, abs=1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_encoder_is_edited_and_recorded(batch_first):
    layer = nn.TransformerEncoderLayer(12, 2, 20, batch_first=batch_first)
    model = tiny.sharpen(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    x, zeroed = (
        torch.randn(3, 5, 12, generator=torch.Generator().manual_seed(0)),
        copy.deepcopy(model),
    )
    zeroed.layers[0].self_attn.out_proj.weight.data[:, 6:] = 0
    given, shapes = x if batch_first else x.transpose(0, 1), []
    with torch.no_grad(), hg.edit(model, {"L0H1": lambda z: (shapes.append(z.shape), 0 * z)[1]}):
        assert torch.allclose(model(given), zeroed(given), atol=1e-5) and shapes == [(3, 5, 6)]
    pattern = model.layers[0].self_attn(given, given, given, average_attn_weights=False)[1]
    assert torch.allclose(hg.record(model, x)["L0H1"].pattern, pattern[:, 1], atol=1e-5)


def test_wrapped_pruned_and_projectionless_models_are_edited(model):
    expected, compiled = with_hook(model, lambda z: 0 * z), torch.compile(model, backend="eager")
    with hg.edit(compiled, {"L1H2": 0}) as module:
        assert module is compiled and torch.allclose(module(IDS).logits, expected, atol=1e-5)
    cut, _ = hg.prune(model, IDS.repeat(9, 1), heads="L1H0", refit=False)
    with hg.edit(cut, {"L1H2": 0}):
        both = oracle.masked(model, ["L1H0", "L1H2"])
        assert torch.allclose(cut(IDS).logits, both(IDS).logits, atol=1e-4)
    bare, keep = tiny.no_output_projection(), (torch.arange(24) // 6 != 2).float()
    with bare.blocks[1].attn.register_forward_hook(lambda _, __, z: z * keep):
        expected = bare(IDS)
    with hg.edit(bare, {"L1H2": 0}):
        assert torch.allclose(bare(IDS), expected, atol=1e-5)


def test_set_weights_writes_what_weights_reads_and_refuses_the_rest(model):
    attached, expected = hg.attach(model), oracle.masked(model, ["L1H2"])(IDS).logits
    weights, before = attached.weights(1), oracle.state_of(model)
    for wrong, message in (
        ({"W_O": weights.W_O.mT}, r"W_O of L1 must have the shape \[4, 8, 32\], not \[4, 32, 8\]"),
        ({"W_V": 2 * weights.W_V, "b_K": weights.b_K / 0}, "b_K for L1 holds NaN"),
    ):
        with pytest.raises(hg.HeadgaugeError, match=message):
            attached.set_weights(1, dataclasses.replace(weights, **wrong))
    with pytest.raises(hg.HeadgaugeError, match="no layer 3"):
        attached.set_weights(3, weights)
    assert oracle.state_of(model) == before
    weights.W_O[2] = 0
    attached.set_weights(1, dataclasses.replace(weights.to(torch.float64), W_Q=None))
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize("build", [lambda: tiny.build("gpt2"), tiny.uneven])
def test_an_attached_model_follows_pruning_in_place(build):
    model, data = build(), IDS.repeat(9, 1)
    for given, head in ((attached := hg.attach(model), "L1H0"), (model, "L1H2")):
        hg.prune(given, data, heads=head, inplace=True)
    assert attached.layers[1].removed == (0, 2)
    stale, fresh = (oracle.flat(hg.ablate(m, IDS).ablation.delta) for m in (attached, model))
    np.testing.assert_allclose(stale, fresh, atol=1e-6)


@pytest.mark.parametrize("vector", [torch.arange(8.0), np.arange(8.0), list(range(8))])
def test_a_shift_is_added(model, vector):
    with hg.edit(model, {"L1H2": hg.Shift(vector)}):
        logits = model(IDS).logits
    torch.testing.assert_close(logits, with_hook(model, lambda z: z + torch.arange(8.0)))


def test_a_distance_inside_an_edit_is_taken_from_the_unedited_model(model):
    def kl(edits):
        return float(by_token(edits).mean())

    def by_token(edits):
        intact = model(IDS).logits[:, :-1].detach().log_softmax(2)
        with hg.edit(model, edits):
            edited = model(IDS).logits[:, :-1].detach().log_softmax(2)
        return (intact.exp() * (intact - edited)).sum(2)

    edits = {"L1H2": hg.Shift(torch.ones(8))}
    with hg.edit(model, edits):
        results = hg.ablate(model, IDS, metric="kl")
        passage = hg.explain(model, "L2H0", IDS, metric="kl").explanations["L2H0"].examples[0]
    ablation = results.ablation
    assert "KL divergence to the unedited model rises by" in " ".join(repr(results).split())
    at = passage.example, passage.position
    expected = by_token(edits | {"L2H0": 0})[at] - by_token(edits)[at]
    assert passage.delta == pytest.approx(float(expected), abs=1e-4)
    assert ablation.baseline == pytest.approx(kl(edits), rel=1e-4) and ablation.baseline > 1e-3
    assert ablation.delta[2][0] == pytest.approx(kl(edits | {"L2H0": 0}) - kl(edits), abs=1e-5)
