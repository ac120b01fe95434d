"""Intervals for counts, ties in a race, and the controls of a group."""

import itertools

import numpy as np
import oracle
import pytest
import tiny
import torch
from scipy import stats

import headgauge as hg
from headgauge.ablation.estimate import estimate
from headgauge.engine.scoring.metrics import METRICS
from headgauge.engine.scoring.totals import Totals, reduce_examples

IDS = torch.stack(tiny.token_rows([9] * 32))


def coverage(n_examples, n_tokens, broken, mended):
    """Of 2,000 samples in which each answer turns wrong, or right, at those rates."""
    rates = [broken, mended, 1 - broken - mended]
    drawn = np.random.default_rng(0).multinomial(n_tokens, rates, (2000, 1, n_examples))
    before, after = torch.tensor(drawn[..., 0]).double(), torch.tensor(drawn[..., 1]).double()
    sums = reduce_examples(after, before, torch.full((1, n_examples), float(n_tokens)))
    found = estimate(METRICS["accuracy"].info, Totals(sums.numpy()))
    assert ((found.low <= found.delta) & (found.delta <= found.high)).all()
    assert (found.low < found.high).all() and found.high.max() <= 1
    return np.mean((found.low <= broken - mended) & (broken - mended <= found.high))


@pytest.mark.parametrize(("n_examples", "n_tokens"), [(8, 1), (32, 1), (100, 1), (4, 60), (16, 20)])
def test_intervals_of_accuracy_cover_the_truth(n_examples, n_tokens):
    rates = itertools.product((0.002, 0.01, 0.03, 0.1, 0.3, 0.7), (0, 0.01, 0.1))
    covered = [coverage(n_examples, n_tokens, *each) for each in rates]
    assert min(covered) > 0.93
    assert min(covered) < 0.99  # They are not wide for nothing.


def test_accuracy_gets_the_interval_of_paired_counts_in_sweeps_and_groups():
    def expected(*names):
        wrong = int((oracle.masked(model, names)(IDS).logits.argmax(1) != labels).sum())
        changes = np.array([1] * (wrong + 1) + [-1] + [0] * (32 - wrong))
        error = changes.std() / np.sqrt(34) * np.sqrt(32 / 31)
        return stats.t.interval(0.95, 31, changes.mean(), error)

    def is_right(output, batch):
        return (output.argmax(1) == batch.targets).float()

    model = tiny.build("distilbert")
    oracle.zero_head(hg.attach(model).sites[2], 0)
    labels, heads = model(IDS).logits.argmax(1), ("L2H0", "L0H1")
    for metric in ({"metric": "accuracy"}, {"metric": is_right, "higher_is_better": True}):
        found = hg.ablate(model, (IDS, labels), heads=heads, together=True, **metric).ablation
        assert found.delta[2][0] == 0 < found.high[2][0]
        np.testing.assert_allclose([found.low[2][0], found.high[2][0]], expected("L2H0"))
        np.testing.assert_allclose([found.joint.low, found.joint.high], expected(*heads))


def test_a_race_names_twin_heads_as_tied_and_a_clear_winner_not():
    model = tiny.build("gpt2", num_hidden_layers=1).requires_grad_(False)
    attention = model.transformer.h[0].attn
    for packed in (attention.c_attn.weight, attention.c_attn.bias):
        by_head = packed.unflatten(-1, (3, 4, 8))
        by_head[..., 2, :] = by_head[..., 1, :]
    written = attention.c_proj.weight.unflatten(0, (4, 8))
    written[2] = written[1]
    written *= torch.tensor([2, 0.3, 0.301, 0.01])[:, None, None]
    one, two = (hg.ablate(model, IDS, metric="kl", top=k) for k in (1, 2))
    assert one.ablation.tied == () and "tie" not in repr(one)
    assert two.ablation.tied == ("L0H2", "L0H1")
    assert "L0H2 (inside) cannot be told from L0H1 (outside)" in repr(two)


@pytest.mark.parametrize(
    ("heads", "n_others"), [("L0H0", 2), ("L0H0,L0H2", 2), ("L0H0,L0H1,L0H2", 0)]
)
def test_controls_are_distinct_and_named(heads, n_others):
    def loss(names):
        return oracle.loss(oracle.masked(model, names), [{"input_ids": IDS[:3]}], "causal")

    model = tiny.sharpen(tiny.HomeMade((3,)))
    results = hg.ablate(model, IDS[:3], heads=heads, together=True)
    joint = hg.read_results(results.save("out").parent).ablation.joint
    assert len({*joint.control_heads} - {joint.heads}) == len(joint.controls) == n_others
    expected = [loss(names) - loss(()) for names in joint.control_heads]
    np.testing.assert_allclose(joint.controls, expected, atol=1e-5)
    assert ("no other group" in repr(results)) == (not n_others)
