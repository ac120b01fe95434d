"""The costs and the repair, against `numpy.linalg.lstsq` and trying every unit."""

import numpy as np
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.running.held_runs import HeldRuns
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.running.shortcuts import Shortcuts
from headgauge.models.attached.points import Point
from headgauge.pruning.choosing.costs import LeastSquaresCosts
from headgauge.pruning.choosing.orders import removal_order
from headgauge.pruning.choosing.statistics import Statistics, Weighting
from headgauge.pruning.draft import Draft
from headgauge.pruning.repairing.fit import fit_reader
from headgauge.pruning.units import units_at

D_HEAD, D_MODEL = 6, 20  # Of `tiny.uneven`.
IDS = torch.randint(5, tiny.VOCAB, (30, 12), generator=torch.Generator().manual_seed(0))
UNSHRUNK = Weighting(torch.ones(0), 0)


def columns(units, width=D_HEAD):
    return [unit * width + i for unit in units for i in range(width)]


def fit(x, target, weights):
    """The weighted least-squares rows and bias, and what they leave of `target`."""
    x, roots = np.c_[x, np.ones(len(x))], np.sqrt(weights)[:, None]
    solution = np.linalg.lstsq(x * roots, target * roots, rcond=None)[0]
    return solution[:-1], solution[-1], target - x @ solution


@pytest.mark.parametrize("repair", [True, False])
@pytest.mark.parametrize(("kind", "count", "width"), [("z", 5, D_HEAD), ("mlp", 28, 1)])
def test_costs_and_the_order_equal_brute_force(kind, count, width, repair, monkeypatch):
    monkeypatch.setattr(Statistics, "weighting", lambda _: UNSHRUNK)
    random = np.random.default_rng(0)
    net = tiny.uneven()
    units = units_at(hg.attach(net), Point(1, kind))
    values = random.normal(size=(300, 50)) @ random.normal(size=(50, count * width)) + 1
    gradient = random.normal(size=(300, D_MODEL)) * random.uniform(0.2, 2, D_MODEL)
    statistics = Statistics(units)
    everywhere = torch.ones(300, 1, dtype=torch.bool)  # With one position, nothing adds up.
    reader = net.blocks[1].attn.wo if kind == "z" else net.blocks[1].mlp[2]
    rows = reader.weight.detach().double().numpy().T
    effects = (gradient @ rows.T * values).reshape(300, count, width).sum(2)
    statistics.add(*(torch.tensor(x[:, None]) for x in (values, gradient, effects)), everywhere)
    weights = np.linalg.norm(gradient, axis=1)

    def loss(error):
        return np.average(((error @ gradient.T) ** 2).sum(1), weights=weights)

    def loss_with(kept):
        return loss(fit(values[:, columns(kept, width)], values @ rows, weights)[2])

    def cost(kept, unit):
        if repair:
            return loss_with([other for other in kept if other != unit]) - loss_with(kept)
        return loss(values[:, columns([unit], width)] @ rows[columns([unit], width)])

    kept = [*range(count)]
    order = removal_order(units, LeastSquaresCosts(units, statistics, repair=repair))
    for step in order[:4]:
        costs = {unit: cost(kept, unit) for unit in kept}
        cheapest = min(costs, key=costs.get)
        assert step.removal == {units.point: (cheapest,)}
        assert step.cost == pytest.approx(costs[cheapest], rel=2e-3)
        kept.remove(cheapest)


def written_by(reader, values, kept):
    weight, bias = (t.detach().double().numpy() for t in (reader.weight, reader.bias))
    return values[:, kept] @ weight[:, kept].T + bias


def fit_by_shares(x, intact_stream, stream_before, written):
    """Fits what the reader should write, with each error relative to the larger stream."""
    sizes = np.maximum((intact_stream**2).sum(1), ((stream_before + written) ** 2).sum(1))
    return fit(x, intact_stream - stream_before, 1 / sizes)


def assert_fits(draft, point, expected):
    model = draft.model
    passes = Passes.over(model, read_data(IDS, model.spec, DataOptions()))
    with model.evaluating():
        runs = HeldRuns(Runner(model, shortcuts=Shortcuts(resume=True)))
    refit = next(fit_reader(draft, point, passes, runs, UNSHRUNK))
    rows, bias = draft.with_refit(point, refit).kept_rows(point)
    np.testing.assert_allclose(rows, expected[0], atol=4e-3)
    np.testing.assert_allclose(bias, expected[1], atol=4e-3)


@pytest.mark.parametrize("loudness", [1, 40])
def test_a_repair_is_the_least_squares_fit_to_the_intact_stream(loudness):
    """As in ViT, a few positions may be many times as large as the rest."""
    net = tiny.uneven()
    net.tokens.weight.data[IDS[0, :2]] *= loudness
    model = hg.attach(net)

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
    kept, wo = columns([0, 2, 3]), net.blocks[1].attn.wo
    expected = fit_by_shares(z[:, kept], intact_x + written, x, written_by(wo, z, kept))
    assert_fits(Draft(model, {Point(0): [2], Point(1): [1, 4]}), Point(1), expected)


def test_a_down_projection_is_fitted_to_the_intact_stream_after_heads_have_gone():
    model, kept = hg.attach(net := tiny.uneven()), [n for n in range(28) if n % 4]

    @torch.no_grad()
    def stream_and_neurons(silenced):
        block, keep = net.blocks[0], (torch.arange(18) // D_HEAD != silenced).float()
        with block.attn.wo.register_forward_pre_hook(lambda _, args: args[0] * keep):
            x = net.tokens(IDS) + block.attn(block.norm(net.tokens(IDS)))
        return [t.flatten(0, 1).double().numpy() for t in (x, block.mlp[:2](x), block.mlp(x))]

    (intact_x, _, written), (x, neurons, _) = stream_and_neurons(-1), stream_and_neurons(2)
    left = written_by(net.blocks[0].mlp[2], neurons, kept)
    expected = fit_by_shares(neurons[:, kept], intact_x + written, x, left)
    draft = Draft(model, {Point(0): [2], Point(0, "mlp"): range(0, 28, 4)})
    assert_fits(draft, Point(0, "mlp"), expected)


@pytest.mark.parametrize(("kind", "count", "width"), [("z", 5, D_HEAD), ("mlp", 28, 1)])
def test_the_cost_of_a_pooled_unit_is_the_change_of_the_pooled_output(kind, count, width):
    """Where a unit writes the same at all positions, a mean over them does not average it away."""
    random = np.random.default_rng(0)
    n_examples, length, n_real = 2000, 9, 7
    net = tiny.uneven()
    units = units_at(hg.attach(net), Point(1, kind))
    reader = net.blocks[1].attn.wo if kind == "z" else net.blocks[1].mlp[2]
    rows = reader.weight.detach().double().numpy().T
    real = (torch.arange(length) < n_real).expand(n_examples, length)
    direction = random.choice([-1.0, 1.0], (n_examples, 1, D_MODEL))
    gradient = np.repeat(direction / n_real, length, axis=1)

    for n_distinct in (1, length):
        values = random.normal(size=(n_examples, n_distinct, count * width))
        values = np.broadcast_to(values, (n_examples, length, count * width)).copy()
        effects = (gradient @ rows.T * values).reshape(n_examples, length, count, width).sum(3)
        statistics = Statistics(units)
        statistics.add(*map(torch.tensor, (values, gradient, effects)), real)
        costs = LeastSquaresCosts(units, statistics, repair=False)

        pooled = values[:, :n_real].mean(1)
        for unit, cost in enumerate(costs.of_each(range(count))):
            own = columns([unit], width)
            squared_change = ((pooled[:, own] @ rows[own]) ** 2).sum()
            assert cost == pytest.approx(squared_change, rel=0.1)


def test_heads_whose_effects_cancel_over_positions_cost_no_less():
    """The effects of zeroing cancel in GPT-2's second layer, but its heads are not spare."""
    random = np.random.default_rng(0)
    n_examples, length = 2000, 8
    net = tiny.uneven()
    units = units_at(hg.attach(net), Point(1))
    rows = net.blocks[1].attn.wo.weight.detach().double().numpy().T
    gradient = np.repeat(random.choice([-1.0, 1.0], (n_examples, 1, D_MODEL)), length, axis=1)
    alternating = (-1.0) ** np.arange(length)[:, None]
    values = random.normal(size=(n_examples, 1, 5 * D_HEAD)) * alternating
    effects = (gradient @ rows.T * values).reshape(n_examples, length, 5, D_HEAD).sum(3)
    statistics = Statistics(units)
    real = torch.ones(n_examples, length, dtype=torch.bool)
    statistics.add(*map(torch.tensor, (values, gradient, effects)), real)

    costs = LeastSquaresCosts(units, statistics, repair=False).of_each(range(5))
    assert costs == pytest.approx((effects**2).sum((0, 1)), rel=0.1)
