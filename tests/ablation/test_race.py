"""Checks the race for the top heads, with the gradient's help and without."""

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.ablation.estimator import Estimator, means
from headgauge.ablation.race import run_rounds
from headgauge.engine.running import kernels


def race_on_table(exact, first_order, counts, k, seed, **options):
    def measure_changes(heads, examples):
        return exact[np.ix_(heads, examples)]

    estimator = Estimator(first_order, counts, measure_changes, np.random.default_rng(seed))
    return means(estimator, run_rounds(estimator, k, **options))


def test_a_race_finds_the_exact_top_with_few_passes_and_honest_intervals():
    random, counts = np.random.default_rng(0), np.full(64, 128.0)
    sizes = np.exp(random.normal(size=(100, 1)))
    guesses = sizes * random.normal(size=(100, 64))
    exact = guesses + sizes * random.lognormal(sigma=0.4, size=(100, 64))
    exact[0], guesses[0] = exact[0] + 50, 0  # The gradient misses the largest head.
    truth = exact.sum(1) / counts.sum()
    found = [race_on_table(exact, guesses, counts, 5, seed) for seed in range(40)]
    right = [{*np.argsort(-one.change)[:5]} == {*np.argsort(-truth)[:5]} for one in found]
    assert np.mean(right) > 0.95 and np.mean([one.n_exact for one in found]) < 8
    assert np.mean([abs(one.change - truth) <= one.margin for one in found]) > 0.93


@pytest.mark.parametrize("sign", [1, -1])
def test_a_race_without_estimates_finds_the_top_among_examples_of_any_length(sign):
    random = np.random.default_rng(0)
    counts = random.integers(20, 200, 64).astype(float)
    damage = np.exp(random.normal(size=(40, 1))) * random.lognormal(0, 0.4, (40, 64)) * counts
    truth = damage.sum(1) / counts.sum()
    races = [
        race_on_table(sign * damage, 0 * damage, counts, 5, seed, higher_is_better=sign < 0)
        for seed in range(30)
    ]
    top = set(np.argsort(-truth)[:5])
    assert np.mean([set(np.argsort(-sign * race.change)[:5]) == top for race in races]) > 0.95
    assert np.mean([race.n_exact for race in races]) < 14
    assert np.mean([abs(sign * race.change - truth) <= race.margin for race in races]) > 0.93


def test_a_head_that_breaks_the_output_leaves_the_others_their_race():
    exact = np.arange(8.0)[:, None] + np.random.default_rng(0).normal(0, 0.2, (8, 50))
    exact[2], exact[3] = np.nan, np.inf
    race = race_on_table(exact, np.zeros((8, 50)), np.full(50, 100.0), 2, 0)
    assert np.flatnonzero(np.isnan(race.change)).tolist() == [2, 3]
    assert np.argsort(-race.change)[:2].tolist() == [7, 6] and race.n_exact.max() < 50
    assert np.isfinite(np.delete(race.margin, [2, 3])).all()


def test_a_race_on_accuracy_gives_an_interval_to_a_head_that_changes_no_answer():
    model = tiny.build("distilbert", num_hidden_layers=1)
    oracle.zero_head(hg.attach(model).sites[0], 0)
    ids = torch.randint(5, tiny.VOCAB, (80, 9), generator=torch.Generator().manual_seed(0))
    data = ids, model(ids).logits.argmax(1)
    exact, raced = (hg.ablate(model, data, metric="accuracy", top=k).ablation for k in (None, 1))
    assert raced.delta[0][0] == 0 and raced.high[0][0] >= exact.high[0][0] > 0
    assert oracle.flat(exact.delta).max() == exact.delta[0][int(raced.top(1)[0][3:])] > 0
    assert raced.baseline == 1 and raced.n_exact is None


def test_a_race_on_a_classifier_agrees_with_the_exact_sweep():
    model = tiny.build("distilbert")
    ids = torch.randint(5, tiny.VOCAB, (80, 9), generator=torch.Generator().manual_seed(0))
    data = ids, model(ids).logits.argmax(1)
    exact, raced = (hg.ablate(model, data, top=k).ablation for k in (None, 3))
    assert {*raced.top(3)} == {*exact.top(3)} and raced.baseline == pytest.approx(exact.baseline)
    assert oracle.flat(raced.n_exact).mean() < 50 and (oracle.flat(raced.n) == 80).all()
    gaps = abs(oracle.flat(raced.accuracy_delta) - oracle.flat(exact.accuracy_delta))
    assert gaps.max() < 0.3 and oracle.flat(exact.accuracy_delta).max() > 0.05


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN here")
@pytest.mark.parametrize("kernel", ["onednn", "onednn-packed"])
def test_the_tuned_kernel_has_the_plain_gradient(kernel):
    x, weight, bias = torch.randn(2, 7, 5, requires_grad=True), torch.randn(3, 5), torch.randn(3)
    slopes = [
        torch.autograd.grad(kernels.linear(name, weight, bias, ("swish", ""))(x).square().sum(), x)
        for name in (kernel, "default")
    ]
    torch.testing.assert_close(*slopes)
