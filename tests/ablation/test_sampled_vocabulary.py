"""A loss from a sample of the vocabulary, against plain forward passes with all of it."""

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.scoring.sampled_vocabulary import N_TOKENS
from headgauge.models.attached.points import Point

ROWS = tiny.token_rows([9, 12, 3, 12, 7])
IDS = range(len(ROWS))


def faint_model(family, strength, **config):
    """Its vocabulary is large enough to be sampled, and its heads write with some `strength`."""
    model = hg.attach(tiny.build(family, vocab_size=9 * N_TOKENS + 5, **config))
    for site in model.sites:
        site.out.module.weight.data *= strength
    return model


def changes(model, ids=IDS, seed=0, **options):
    data = read_data(ROWS, model.spec, DataOptions())
    engine = Engine(model, data, choose_metrics(None, data), seed=seed)
    return engine.changes([(head,) for head in engine.heads], "", ids, **options)[:, :, 0, 0]


@pytest.mark.parametrize(
    ("family", "config"), [("gpt2", {}), ("gemma2", {"final_logit_softcapping": 3.0})]
)
def test_it_is_close_to_the_whole_vocabulary_and_has_no_bias(family, config):
    model = faint_model(family, 0.1, **config)
    whole = changes(model)
    errors = np.array([changes(model, seed=seed, sampled=True) - whole for seed in range(8)])
    assert 1e-6 < errors.std() < 0.05 * whole.std()
    by_seed = errors.mean((1, 2))
    assert abs(by_seed.mean()) < 4 * by_seed.std() / np.sqrt(len(by_seed) - 1)


def test_a_head_that_overturns_the_prediction_is_scored_on_every_token():
    model = faint_model("gpt2", 30, num_hidden_layers=2)
    model.module.transformer.ln_f.weight.data *= 5
    sampled = changes(model, sampled=True)
    examples = [{"input_ids": ROWS[1][None]}]
    intact = oracle.loss(model.module, examples, "causal")
    for head in range(4):
        with hg.edit(model, {f"L0H{head}": 0.0}) as without:
            damage = oracle.loss(without, examples, "causal") - intact
        assert sampled[head, 1] / 11 == pytest.approx(damage, abs=0.01)
    assert abs(sampled[:4, 1]).max() / 11 > 1


def test_an_examples_draws_do_not_depend_on_its_batch():
    model = faint_model("gpt2", 0.1)
    together = changes(model, sampled=True)
    np.testing.assert_allclose(changes(model, [3], sampled=True)[:, 0], together[:, 3], atol=2e-4)
    assert abs(changes(model, seed=1, sampled=True) - together).max() > 1e-3


def test_only_a_sweep_that_is_a_sample_anyway_uses_it():
    model = faint_model("gpt2", 0.1)
    deltas = [oracle.flat(hg.ablate(model, ROWS, seed=seed).ablation.delta) for seed in (0, 1)]
    np.testing.assert_allclose(*deltas, atol=1e-6)


def test_the_gradient_of_the_loss_is_that_of_the_whole_output():
    model = faint_model("gemma2", 1, final_logit_softcapping=3.0)
    data = read_data(ROWS[1:2], model.spec, DataOptions())
    engine = Engine(model, data, choose_metrics(None, data))
    run = engine.runner.on(data.batch([0]))
    point = Point(0)
    [ours] = run.gradients(lambda out: run.score(out).sum(), points=[point]).at[point]

    seen = []
    with model.sites[0].out.module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        logits = model.module(ROWS[1][None]).logits[0, :-1]
    loss = torch.nn.functional.cross_entropy(logits, ROWS[1][1:], reduction="sum")
    [expected] = torch.autograd.grad(loss, seen)
    torch.testing.assert_close(
        ours.gradient.flatten(2)[:, :11], expected[:, :11], atol=1e-4, rtol=1e-3
    )


def test_16_bits_use_the_whole_vocabulary():
    model = hg.attach(faint_model("gpt2", 0.1, num_hidden_layers=2).module.bfloat16())
    np.testing.assert_array_equal(changes(model, [1], sampled=True), changes(model, [1]))
