import numpy as np
import oracle
import pytest
import tiny
import torch
from scipy import stats
from torch.nn import functional

import headgauge as hg
from headgauge.engine import engine
from headgauge.engine.running import tape

ROWS = tiny.token_rows()
EXAMPLES = [{"input_ids": row[None]} for row in ROWS]
SQUARE = torch.stack(tiny.token_rows([9] * 6))


@pytest.fixture
def model():
    return tiny.build("gpt2")


def head_outputs(model, ids):
    seen = []
    with model.transformer.h[1].attn.c_proj.register_forward_pre_hook(
        lambda _, a: seen.append(a[0])
    ):
        model(ids)
    return seen[0].detach()[..., 16:24]


@torch.no_grad()
def losses(model, ids, value=None):
    """For each row, with L1H2 replaced by `value`."""

    def replace(_, args):
        z = args[0].clone()
        z[..., 16:24] = z[..., 16:24] if value is None else value
        return (z,)

    with model.transformer.h[1].attn.c_proj.register_forward_pre_hook(replace):
        logits = model(ids).logits
    return functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none").mean(1)


def test_the_mean_is_over_real_tokens(model):
    mean = torch.cat([head_outputs(model, row[None])[0] for row in ROWS]).mean(0)
    changes = [float(losses(model, r[None], mean) - losses(model, r[None])) for r in ROWS]
    expected = np.average(changes, weights=[len(row) - 1 for row in ROWS])
    assert hg.ablate(model, ROWS, mode="mean").ablation.delta[1][2] == pytest.approx(
        expected, abs=1e-5
    )


def test_resampling_takes_another_example(model):
    pair = SQUARE[:2]
    expected = (losses(model, pair, head_outputs(model, pair.flip(0))) - losses(model, pair)).mean()
    found = hg.ablate(model, pair, mode="resample").ablation
    assert found.delta[1][2] == pytest.approx(float(expected), abs=1e-5)


def test_the_interval_is_students_on_paired_differences(model):
    changes = (losses(model, SQUARE, 0) - losses(model, SQUARE)).numpy()
    expected = stats.ttest_1samp(changes, 0).confidence_interval()
    found = hg.ablate(model, SQUARE).ablation
    np.testing.assert_allclose([found.low[1][2], found.high[1][2]], expected, atol=1e-5)
    assert np.isnan(hg.ablate(model, SQUARE[:1]).ablation.low[1][2])


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_splitting_batches_changes_nothing(family, mode, folders):
    whole, split = (
        hg.ablate(folders[family], ROWS, mode=mode, batch_size=n).ablation for n in (5, 2)
    )
    np.testing.assert_allclose(oracle.flat(whole.delta), oracle.flat(split.delta), atol=1e-5)


def test_left_padding_scores_as_the_rows_do_alone(model):
    ids = torch.nn.utils.rnn.pad_sequence(ROWS, batch_first=True, padding_side="left")
    padded = hg.ablate(model, {"input_ids": ids, "attention_mask": (ids > 0).long()}).ablation
    assert padded.baseline == pytest.approx(oracle.loss(model, EXAMPLES, "causal"), abs=1e-5)


def test_shared_prefixes_change_nothing(model):
    ids = SQUARE.clone()
    ids[:, :5] = ids[0, :5]
    expected = float((losses(model, ids, 0) - losses(model, ids)).mean())
    assert hg.ablate(model, ids).ablation.delta[1][2] == pytest.approx(expected, abs=1e-5)


def test_groups_with_their_singles_controls_and_restored_heads(model):
    def damage(*names):
        return oracle.loss(oracle.masked(model, names), EXAMPLES, "causal") - intact

    intact, group = oracle.loss(model, EXAMPLES, "causal"), ("L0H1", "L1H2", "L2H0")
    found = hg.ablate(model, ROWS, heads=",".join(group), together=True).ablation
    assert found.joint.delta == pytest.approx(damage(*group), abs=1e-5)
    assert found.joint.sum_of_singles == pytest.approx(sum(map(damage, group)), abs=1e-5)
    assert found.joint.restored["L0H1"] == pytest.approx(
        damage(*group) - damage(*group[1:]), abs=1e-5
    )
    assert len(set(found.joint.controls)) > 1 and np.isnan(found.delta[0][0])
    others = [f"L{i}H{h}" for i in range(3) for h in range(4) if f"L{i}H{h}" not in group]
    kept = hg.ablate(model, ROWS, heads=group, keep_only=True, mode="zero").ablation
    assert kept.joint.delta == pytest.approx(damage(*others), abs=1e-5)
    assert hg.ablate(model, ROWS, heads=group, keep_only=True).ablation.mode == "mean"


def test_a_callable_metric_and_its_sign(model):
    def first_logit(output, batch):
        return output[:, 0, 0]

    masked = oracle.masked(model, ["L1H2"])
    expected = (masked(SQUARE).logits - model(SQUARE).logits)[:, 0, 0].mean().item()
    found = hg.ablate(model, SQUARE, metric=first_logit, higher_is_better=True).ablation
    assert found.delta[1][2] == pytest.approx(-expected, abs=1e-5)


def test_classifiers_with_and_without_labels_and_regression():
    model, labels = tiny.build("distilbert"), torch.arange(6) % 3
    before, after = (m(SQUARE).logits.detach() for m in (model, oracle.masked(model, ["L0H1"])))
    labelled = hg.ablate(model, (SQUARE, labels)).ablation
    assert labelled.accuracy == pytest.approx(float((before.argmax(1) == labels).float().mean()))
    kl = functional.kl_div(after.log_softmax(1), before.softmax(1), reduction="batchmean")
    assert hg.ablate(model, SQUARE).ablation.delta[0][1] == pytest.approx(float(kl), abs=1e-6)
    single = tiny.build("distilbert", num_labels=1)
    error = (single(SQUARE).logits[:, 0] - labels).square().mean().item()
    assert hg.ablate(single, (SQUARE, labels)).ablation.baseline == pytest.approx(error, abs=1e-5)


def test_a_non_finite_result_is_named_and_not_ranked(model):
    def fragile(output, batch):
        return output[:, 0, 0] / ((output - broken).abs().amax((1, 2)) > 1e-3)

    broken = oracle.masked(model, ["L1H1"])(SQUARE[:1]).logits.detach()
    found = hg.ablate(model, SQUARE[:1], metric=fragile).ablation
    assert found.non_finite == ("L1H1",) and "L1H1" not in found.top()


def test_a_faulty_shortcut_is_caught_and_replaced(model, monkeypatch):
    monkeypatch.setattr(tape, "_copy", lambda value: tape.map_tensors(torch.zeros_like, value))
    found = hg.ablate(model, ROWS).ablation
    assert found.runner == "plain forward passes"
    np.testing.assert_allclose(
        oracle.flat(found.delta), oracle.flat(oracle.damages(model, EXAMPLES)), atol=1e-5
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("kernel", ["default", "onednn", "onednn-packed"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "llama", "distilbert"])
def test_every_kernel_gives_the_same_map(family, kernel, monkeypatch):
    monkeypatch.setattr(engine, "choose_kernel", lambda *_: kernel)
    model = tiny.build(family)
    examples = oracle.examples_for(hg.attach(model))
    found = hg.ablate(model, examples).ablation
    assert f"{kernel} linear" in found.runner
    np.testing.assert_allclose(
        oracle.flat(found.delta), oracle.flat(oracle.damages(model, examples)), atol=1e-5
    )


def test_a_batch_that_does_not_fit_is_halved(model):
    def small_device(_, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError

    expected = hg.ablate(model, SQUARE).ablation.delta
    with model.transformer.h[2].register_forward_pre_hook(small_device):
        found = hg.ablate(model, SQUARE).ablation.delta
    np.testing.assert_allclose(oracle.flat(found), oracle.flat(expected), atol=1e-5)


def test_a_race_finds_the_top_and_spends_less_on_the_rest(model):
    ids = torch.randint(5, tiny.VOCAB, (96, 70), generator=torch.Generator().manual_seed(0))
    exact, raced = (hg.ablate(model, ids, metric="kl", top=k).ablation for k in (None, 3))
    assert set(raced.top(3)) == set(exact.top(3))
    assert oracle.flat(raced.n).sum() < oracle.flat(exact.n).sum() / 2
    assert (oracle.flat(raced.high) > oracle.flat(raced.low)).all()


def test_bfloat16_reports_a_noise_floor_of_the_right_size(model):
    narrow = hg.ablate(model, ROWS, dtype="bfloat16")
    wide = hg.ablate(model.bfloat16().float(), ROWS).ablation
    gaps = np.abs(oracle.flat(narrow.ablation.delta) - oracle.flat(wide.delta))
    assert np.median(gaps) < narrow.ablation.noise_floor <= gaps.max() + 1e-5
    assert wide.noise_floor is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("L3H0", "L0 to L2, counted from zero"),
        ("L0H4", "H0 to H3, counted from zero"),
        ("5.1", "like L0H0"),
    ],
)
def test_a_wrong_head_name_gives_the_range(model, name, message):
    with pytest.raises(hg.HeadgaugeError, match=message):
        hg.ablate(model, ROWS, heads=name)


def test_a_group_says_what_is_left_and_prompts_get_a_row_each(make_tokenizer):
    model, tokenizer = tiny.build("gpt2"), make_tokenizer()
    rows = [{"prompt": prompt, "answer": "good"} for prompt in ("the a", "of the and the")]
    results = hg.ablate(model, rows, heads="L0H0,L1H1", together=True, tokenizer=tokenizer)
    good = tokenizer.convert_tokens_to_ids("good")

    def logits(names=()):
        ids = (torch.tensor([[1, *tokenizer.encode(row["prompt"])]]) for row in rows)
        return torch.stack([oracle.masked(model, names)(x).logits[0, -1].detach() for x in ids])

    left = -float(logits(["L0H0", "L1H1"]).log_softmax(1)[:, good].mean())
    joint = results.ablation.joint
    assert joint.left == pytest.approx(left, abs=1e-4)
    for row, own, given in zip(results.prompts, logits(), rows, strict=True):
        assert (row.prompt, row.top_token) == (given["prompt"], tokenizer.decode(own.argmax()))
        assert row.answer_rank == own.argsort(descending=True).tolist().index(good) + 1
    resampled = hg.ablate(model, rows, heads="L0H0", mode="resample", tokenizer=tokenizer)
    assert "values that it has on the other examples" in repr(resampled)
