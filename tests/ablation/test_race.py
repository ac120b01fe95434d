"""The race for the top heads, with the gradient's help."""

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.ablation.control import Draws
from headgauge.ablation.race import run_rounds
from headgauge.engine.running import kernels


def test_a_race_finds_the_exact_top_with_few_passes_and_honest_intervals():
    random, counts = np.random.default_rng(0), np.full(64, 128.0)
    sizes = np.exp(random.normal(size=(100, 1)))
    guesses = sizes * random.normal(size=(100, 64))
    exact = guesses + sizes * random.lognormal(sigma=0.4, size=(100, 64))
    exact[0], guesses[0] = exact[0] + 50, 0  # The gradient misses the largest head.
    truth, found = exact.sum(1) / counts.sum(), []
    for seed in range(40):
        draws = Draws.of(np.arange(64), guesses, counts, np.random.default_rng(seed))
        found.append(run_rounds(draws, lambda heads, at: exact[np.ix_(heads, at)], 5))
    right = [{*np.argsort(-one.change)[:5]} == {*np.argsort(-truth)[:5]} for one in found]
    assert np.mean(right) > 0.8 and np.mean([one.n_exact for one in found]) < 5
    assert np.mean([abs(one.change - truth) <= one.margin for one in found]) > 0.93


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
