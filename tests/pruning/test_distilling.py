"""Distilling brings the cut model closer, never makes it worse, and repeats itself."""

import copy
import itertools
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers
from torch.nn import functional

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.metrics import METRICS
from headgauge.pruning.distilling import trainer, training
from headgauge.pruning.distilling.lessons import lessons
from headgauge.pruning.units import unit_points, units_at

DEEP_CUT = {"fraction": 0.8, "mlp_fraction": 0.9}


@pytest.fixture(scope="module")
def unlabelled(voting_rows):
    return torch.stack([row["input_ids"] for row in voting_rows(200, seed=0)])


@torch.no_grad()
def divergence(intact, pruned, ids):
    before, after = (model(ids).logits.log_softmax(-1) for model in (intact, pruned))
    return float(functional.kl_div(after, before, log_target=True, reduction="batchmean"))


def test_it_wins_back_much_of_a_deep_cut_on_new_rows_and_leaves_the_source(
    voter, voting_rows, unlabelled
):
    before = oracle.state_of(voter)
    repaired, _ = hg.prune(voter, unlabelled, **DEEP_CUT)
    distilled, results = hg.prune(voter, unlabelled, **DEEP_CUT, distill=60, save="cut")
    new_rows = torch.stack([row["input_ids"] for row in voting_rows(1000, seed=1)])
    assert divergence(voter, distilled, new_rows) < 0.7 * divergence(voter, repaired, new_rows)
    assert oracle.state_of(voter) == before
    summary = results.pruning.distillation
    assert summary.steps == 60 and summary.distance_after < summary.distance_before
    assert "no training" not in Path("cut/README.md").read_text(encoding="utf-8")


def test_training_that_does_harm_is_thrown_away(voter, unlabelled, monkeypatch):
    monkeypatch.setattr(training, "_share_of_peak_rate", lambda *_: 1e4)
    repaired, _ = hg.prune(voter, unlabelled, **DEEP_CUT)
    distilled, results = hg.prune(voter, unlabelled, **DEEP_CUT, distill=5)
    assert oracle.state_of(distilled)[1] == oracle.state_of(repaired)[1]
    assert results.pruning.distillation.best_step == 0 and "did not help" in repr(results)


def test_a_killed_run_goes_on_from_its_last_check_and_ends_the_same(voter, unlabelled, monkeypatch):
    options = {"heads": "L0H0,L0H1,L1H2", "refit": False, "distill": 20}
    whole, _ = hg.prune(voter, unlabelled, **options)
    steps, learn = itertools.count(1), trainer.Trainer.learn

    def counted(*arguments):
        if next(steps) == 14:
            raise KeyboardInterrupt
        learn(*arguments)

    monkeypatch.setattr(trainer.Trainer, "learn", counted)
    with pytest.raises(KeyboardInterrupt):
        hg.prune(voter, unlabelled, **options, out="out")
    resumed, _ = hg.prune(voter, unlabelled, **options, out="out")
    assert next(steps) == 14 + 8 + 1 and not [*Path("out").glob("journal*")]
    assert oracle.state_of(resumed)[1] == oracle.state_of(whole)[1]
    other_seed, _ = hg.prune(voter, unlabelled, **options, seed=1)
    assert oracle.state_of(other_seed)[1] != oracle.state_of(whole)[1]


def test_zeroed_heads_stay_zero_and_the_model_changes_in_place(voter, unlabelled):
    model = copy.deepcopy(voter)
    options = {"heads": "L0H0,L0H1,L0H2", "keep_shape": True, "refit": False, "distill": 20}
    returned, results = hg.prune(model, unlabelled, **options, inplace=True)
    assert returned is model and results.pruning.distillation.best_step
    old, new = (m.distilbert.transformer.layer[0].attention.out_lin.weight for m in (voter, model))
    assert not new[:, :24].any() and not torch.equal(new[:, 24:], old[:, 24:])


@pytest.mark.parametrize("family", ["llama", "bert", "bert-bare", "vit", "t5", "whisper", "own"])
def test_every_kind_of_model_comes_closer(family):
    model = tiny.uneven() if family == "own" else tiny.build(family)
    attached = hg.attach(model.bfloat16() if family == "llama" else model)
    examples = oracle.examples_for(attached, (13, 11, 12) * 8)
    options = {"mlp_fraction": 0.5, "method": "random", "refit": False, "batch_size": 8}
    cut, results = hg.prune(attached, examples, **options, distill=10)
    summary = results.pruning.distillation
    assert summary.distance_after < summary.distance_before
    assert {parameter.dtype for parameter in cut.parameters()} == {attached.dtype}


def test_lessons_keep_special_tokens_and_bring_new_ones(folders):
    model = hg.attach(folders["distilbert"])
    data = read_data(["the good of a bad", "it is not in the na na"], model.spec, DataOptions())
    engine = Engine(model, data, [METRICS["kl"]])
    lesson = next(lessons(engine, [(data, 0), (data, 1)], n_steps=10, seed=0))
    rows = [lesson.data.get(i).inputs["input_ids"].tolist() for i in range(lesson.data.size)]
    assert all(row[0] == 1 and row[-1] == 2 and min(row[1:-1]) > 4 for row in rows)
    assert len({token for row in rows for token in row}) > 60


@pytest.mark.parametrize("n_heads", [1, 3])
def test_a_step_removes_the_same_share_of_its_own_error_after_any_cut(
    voter, unlabelled, n_heads, monkeypatch
):
    learn, shares = trainer.Trainer.learn, []

    def learn_a_hundredth(self, lesson, _share_of_peak_rate):
        def errors():
            (both,) = lesson.map(lambda batch: self._student.gradients(batch, None)[0])
            return torch.stack(both)

        before = errors()
        learn(self, lesson, 0.01)
        of_output, of_states = (1 - errors() / before).tolist()
        shares.append(0.2 * of_output + 0.8 * of_states)

    monkeypatch.setattr(trainer, "_MOST_RATE", 1)
    monkeypatch.setattr(trainer.Trainer, "learn", learn_a_hundredth)
    heads = [f"L0H{head}" for head in range(n_heads)]
    hg.prune(voter, unlabelled, heads=heads, refit=False, distill=1)
    assert shares == pytest.approx([0.006], rel=0.1)


def test_a_slight_cut_is_trained_gently_enough_to_gain(voter, unlabelled):
    results = hg.prune(voter, unlabelled, mlp_fraction=0.05, distill=20)[1]
    summary = results.pruning.distillation
    assert summary.distance_after < summary.distance_before


@pytest.mark.parametrize("family", ["gpt2", "olmo"])
def test_a_model_with_no_matrix_left_is_trained_as_far_as_it_can_be(family):
    sizes = {"vocab_size": tiny.VOCAB, "hidden_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
    config.update({"n_inner": 40, "intermediate_size": 40, "eos_token_id": 2, "bos_token_id": 1})
    model = hg.attach(transformers.AutoModelForCausalLM.from_config(config))
    everything = {p: tuple(range(units_at(model, p).count)) for p in unit_points(model)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headgauge.pruning.plan._steps_for_counts", lambda _: [everything])
        options = {"heads": "L0H0", "mlp_fraction": 0.5, "refit": False, "distill": 2}
        found = hg.prune(model, tiny.token_rows([12] * 20), **options)[1].pruning
    assert found.after.heads == 0 and bool(found.distillation) == (family == "gpt2")
