"""The costs and the repair, against `numpy.linalg.lstsq` and trying every head."""

import numpy as np
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.data.dataset import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.running.passes import Passes
from headgauge.heads import Head
from headgauge.models.attached.model import Point
from headgauge.pruning.choosing import costs as choose
from headgauge.pruning.choosing.neurons import neuron_steps
from headgauge.pruning.choosing.statistics import Sensitivity, Weighting
from headgauge.pruning.draft import Draft
from headgauge.pruning.repairing import repair
from headgauge.pruning.repairing.replay import Tapes

N_HEADS, D_HEAD, WIDTH = 5, 6, 20  # Of the second layer of `tiny.uneven`.
IDS = torch.randint(5, tiny.VOCAB, (30, 12), generator=torch.Generator().manual_seed(0))


def columns(heads):
    return [head * D_HEAD + i for head in heads for i in range(D_HEAD)]


def fit(x, target, weights):
    """The weighted least-squares rows and bias, and what they leave of `target`."""
    x, roots = np.c_[x, np.ones(len(x))], np.sqrt(weights)[:, None]
    solution = np.linalg.lstsq(x * roots, target * roots, rcond=None)[0]
    return solution[:-1], solution[-1], target - x @ solution


@pytest.mark.parametrize("refit", [True, False])
def test_costs_and_the_greedy_order_equal_brute_force(refit, monkeypatch):
    monkeypatch.setattr(choose, "_SHRINKAGES", (0.0,))
    random, draft = np.random.default_rng(0), Draft(hg.attach(tiny.uneven()))
    z = random.normal(size=(200, 30)) @ random.normal(size=(30, 30)) + 1
    gradient = random.normal(size=(200, WIDTH)) * random.uniform(0.2, 2, WIDTH)
    statistics = Sensitivity.of(Point(1))
    twice = [torch.from_numpy(np.stack([values, values])) for values in (z, gradient)]
    statistics.add(*twice, torch.ones(2, 200, dtype=torch.bool), torch.arange(2))
    out = draft.model.module.blocks[1].attn.wo
    rows, bias = out.weight.detach().double().numpy().T, out.bias.detach().numpy()
    weights, second = np.linalg.norm(gradient, axis=1), 2 * gradient.T @ gradient

    def loss(kept):
        x = z[:, columns(kept)]
        left = fit(x, z @ rows, weights)[2] if refit else z @ rows - x @ rows[columns(kept)]
        return np.average(((left @ second) * left).sum(1), weights=weights)

    costs, kept = choose.LeastSquaresCosts(draft, 1, statistics, repair=refit), [*range(N_HEADS)]
    for _ in range(3):
        expected = [loss([h for h in kept if h != head]) - loss(kept) for head in kept]
        assert [costs.cost([head]) for head in kept] == pytest.approx(expected, rel=1e-4)
        moves = choose.cheapest(
            draft.model.sites, {1: costs}, 1, 1, grouping=choose.Grouping(even=True)
        )
        assert moves == [(Head(1, kept.pop(np.argmin(expected))),)]
        draft = draft.without(moves[0])
    if refit:
        right = fit(z[:, columns(kept)], z @ rows + bias, weights)
        for mine, theirs in zip(costs.written_into(draft, 1).output(Point(1)), right, strict=False):
            np.testing.assert_allclose(mine, theirs, atol=1e-4)


def test_a_repair_is_the_least_squares_fit_to_the_intact_stream(monkeypatch):
    monkeypatch.setattr(repair, "_LEAST_SHRINKAGE", 0)
    model = hg.attach(net := tiny.uneven())

    @torch.no_grad()
    def entering_and_heads(silenced):
        """The stream before the second block, and its heads' output."""
        first, second, seen = net.blocks[0], net.blocks[1], []
        keep = (torch.arange(18) // D_HEAD != silenced).float()
        with first.attn.wo.register_forward_pre_hook(lambda _, args: args[0] * keep):
            x = first(net.tokens(IDS))
        with second.attn.wo.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            written = second.attn(second.norm(x))
        return [t.flatten(0, 1).double().numpy() for t in (x, seen[0], written)]

    (intact_x, _, written), (x, z, _) = entering_and_heads(-1), entering_and_heads(2)
    expected = fit(z[:, columns([0, 2, 3])], intact_x + written - x, np.ones(len(z)))
    draft = Draft(model).without([Head(0, 2), Head(1, 1), Head(1, 4)])
    data = read_data(IDS, model.spec, DataOptions())
    assert_fits(draft, Point(1), data, expected)


def assert_fits(draft, point, data, expected):
    unweighted = Weighting(torch.ones(0), 0)
    fit = repair._Fit(draft, point, Passes.over(draft.model, data), Tapes(draft.model), unweighted)
    for mine, theirs in zip(next(fit.candidates()).output(point), expected, strict=False):
        np.testing.assert_allclose(mine, theirs, atol=4e-3)


def test_a_down_projection_is_fitted_to_the_intact_stream_after_heads_have_gone():
    model, kept = hg.attach(net := tiny.uneven()), [n for n in range(28) if n % 4]

    @torch.no_grad()
    def stream_and_neurons(silenced):
        block, keep = net.blocks[0], (torch.arange(18) // D_HEAD != silenced).float()
        with block.attn.wo.register_forward_pre_hook(lambda _, args: args[0] * keep):
            x = net.tokens(IDS) + block.attn(block.norm(net.tokens(IDS)))
        return [t.flatten(0, 1).double().numpy() for t in (x, block.mlp[:2](x), block.mlp(x))]

    (intact_x, _, written), (x, neurons, _) = stream_and_neurons(-1), stream_and_neurons(2)
    expected = fit(neurons[:, kept], intact_x + written - x, np.ones(len(x)))
    draft = Draft(model).without([Head(0, 2)]).without({Point(0, "mlp"): range(0, 28, 4)})
    assert_fits(draft, Point(0, "mlp"), read_data(IDS, model.spec, DataOptions()), expected)


@pytest.mark.parametrize("refit", [True, False])
def test_the_costs_and_order_of_neurons_equal_brute_force(refit, monkeypatch):
    monkeypatch.setattr(Sensitivity, "weighting", lambda _: Weighting(torch.ones(0), 0))
    random, draft, point = (
        np.random.default_rng(0),
        Draft(hg.attach(tiny.uneven())),
        Point(1, "mlp"),
    )
    neurons = random.normal(size=(300, 40)) @ random.normal(size=(40, 28)) + 1
    gradient = random.normal(size=(300, WIDTH)) * random.uniform(0.2, 2, WIDTH)
    statistics, once = Sensitivity.of(point), (torch.tensor(x[None]) for x in (neurons, gradient))
    statistics.add(*once, torch.ones(1, 300, dtype=torch.bool), torch.arange(1))
    rows = draft.model.module.blocks[1].mlp[2].weight.detach().double().numpy().T
    weights, second = np.linalg.norm(gradient, axis=1), gradient.T @ gradient

    def loss(left):
        return np.average(((left @ second) * left).sum(1), weights=weights)

    def cost(kept, neuron):
        if not refit:  # Each on its own: many small errors are taken not to add up.
            return loss(neurons[:, [neuron]] @ rows[[neuron]])
        before, after = kept, [n for n in kept if n != neuron]
        lost = (loss(fit(neurons[:, own], neurons @ rows, weights)[2]) for own in (after, before))
        return next(lost) - next(lost)

    kept = [*range(28)]
    steps = neuron_steps(draft, point, statistics, 0.25, repair=refit)
    assert len(steps) == 7
    for found, (gone,) in steps:
        costs = {neuron: cost(kept, neuron) for neuron in kept}
        assert gone == min(costs, key=costs.get) and found == pytest.approx(costs[gone], rel=2e-3)
        kept.remove(gone)
