"""The audit parts a head's work from its constant output, on models in which both are planted."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from probes.test_behaviour import twins
from probes.test_probes import P, V
from probes.test_track import IDS
from torch.nn import functional

import headgauge as hg
from headgauge.probes.builtin import ProbeMaker
from headgauge.report.findings import findings, main_findings
from headgauge.report.tables import tables
from headgauge.results.layers import per_layer
from headgauge.results.probes import Cover

FIXTURES = Path(__file__).parents[1] / "fixtures"


@torch.no_grad()
def damage_by_a_hook(model, ids, heads, mode, scored=slice(None), fed=slice(None)):
    """Puts zero, or the mean over all of the input, in the place of `(layer, head)` pairs."""

    def loss(replaced):
        handles = [
            layer.wo.register_forward_pre_hook(lambda _, args, i=i: replaced(i, args[0]))
            for i, layer in enumerate(model.layers)
        ]
        logits = model(ids[:, fed])[:, : ids.shape[1] - 1].double()
        for handle in handles:
            handle.remove()
        return float(functional.cross_entropy(logits[:, scored].mT, ids[:, 1:][:, scored]))

    def keep_mean(layer, z):
        means[layer] = z.mean((0, 1))

    def ablate(layer, z):
        z = z.clone()
        for head in (head for at, head in heads if at == layer):
            columns = slice(head * P, (head + 1) * P)
            z[..., columns] = means[layer][columns] if mode == "mean" else 0
        return z

    means = {}
    intact = loss(keep_mean)
    return loss(ablate) - intact


def constant_twins():
    """The twins look where induction heads do, but fetch nothing.

    Each writes one constant, which holds down the tokens that neither text nor probes ever use.
    """
    model = twins()
    second = model.layers[1]
    with torch.no_grad():
        second.wv.weight.zero_()
        second.wv.bias.view(2, P)[:, :5] = -1
        second.wo.bias[2 * V : 2 * V + 5] = 1.05
    return model


TEXT = IDS.clamp_min(5)


@pytest.fixture(scope="module")
def constant():
    return hg.audit(constant_twins(), TEXT, probes="dup", draws=1)


@pytest.fixture(scope="module")
def working():
    return hg.audit(twins(), IDS, probes="dup", draws=1)


def said(results):
    return " ".join(sentence for topic in findings(results).values() for sentence in topic)


def test_heads_that_only_write_a_constant_neither_lead_nor_back_each_other_up(constant):
    pair = [(1, 0), (1, 1)]
    alone, both = (damage_by_a_hook(constant_twins(), TEXT, h, "zero") for h in (pair[:1], pair))
    assert both > 2 * alone > 1  # Under zeroing they look just like backups.
    assert constant.ablation.delta[1][0] == pytest.approx(alone, abs=1e-4)
    np.testing.assert_allclose(constant.ablation.beyond_mean.delta, 0, atol=1e-5)
    assert constant.redundancy.mode == constant.role_evidence["induction"].mode == "mean"
    assert constant.redundancy.groups and not any(g.backs_up for g in constant.redundancy.groups)
    assert "does not clearly matter" in main_findings(constant)[0]
    for sentence in (
        "With its mean in place it costs nothing, so the constant output is about all of the",
        "The work is clearly above zero for 0 of 4 heads and clearly below for 0",
        "Replacing the induction heads by their means does no clear damage",
    ):
        assert sentence in said(constant)
    assert "back each other up" not in said(constant) and "correlates" not in said(constant)


def test_heads_that_work_lead_and_cover_for_one_another_on_repeats(working):
    model, work = twins(), working.ablation.beyond_mean
    by_hand = [[damage_by_a_hook(model, IDS, [(i, h)], "mean") for h in (0, 1)] for i in (0, 1)]
    np.testing.assert_allclose(work.delta, by_hand, atol=1e-4)
    assert main_findings(working)[0].startswith("L0H1 matters most: with its output replaced by")
    assert "most of the damage is the loss of its work" in said(working)

    repeats = ProbeMaker(hg.attach(model).spec, count=None, seed=0).repeats().ids
    alone, both = (
        damage_by_a_hook(model, repeats, heads, "mean", scored=slice(24, None), fed=slice(-1))
        for heads in ([(1, 0)], [(1, 0), (1, 1)])
    )
    evidence = working.role_evidence["induction"]
    assert evidence.joint.delta == evidence.cover.delta == pytest.approx(both, abs=1e-4)
    assert evidence.joint.sum_of_singles == pytest.approx(2 * alone, abs=1e-4)
    assert "On repeated tokens, the 2 induction heads back each other up" in repr(working)


def test_the_work_is_in_the_files_and_the_tables(working):
    page = working.save("out").read_text()
    work = hg.read_results("out").to_dict()["ablation"]["beyond_mean"]
    row = list(csv.DictReader(Path("out/heads.csv").read_text().splitlines()))[2]
    for key in ("delta", "low", "high"):
        assert float(row[f"beyond_mean.{key}"]) == work[key][1][0] != float(row[key])
    assert ">Damage</option>" in page and ">Work</option>" in page
    table = tables(working)["work"]
    shown = dict(zip(table.header, table.rows[0], strict=True))
    assert shown["Head"] == "L0H1"
    assert float(shown["Work"]) == pytest.approx(work["delta"][0][1], abs=0.05)
    assert float(shown["Zeroed"]) == pytest.approx(working.ablation.delta[0][1], abs=0.05)


def test_estimated_work_is_that_of_a_sweep_by_the_mean():
    model, rows = hg.attach(tiny.uneven()), tiny.token_rows([9] * 12)
    work = hg.audit(model, rows, exact=4, skip_probe=True, draws=1).ablation.beyond_mean
    alone = hg.ablate(model, rows, exact=4, mode="mean").ablation
    for key in ("delta", "low", "high", "n_exact"):
        both = (np.concatenate(getattr(sweep, key)) for sweep in (work, alone))
        np.testing.assert_allclose(*both, atol=1e-5)
    assert np.concatenate(work.n_exact).min() < 12


def test_another_mode_keeps_the_constant_output_by_itself():
    results = hg.audit(twins(), IDS, mode="resample", probes="dup", draws=1)
    assert results.ablation.beyond_mean is None and "constant output" not in said(results)
    assert results.redundancy.mode == results.role_evidence["induction"].mode == "resample"
    assert "back each other up: resampling both costs" in said(results)


def test_results_that_only_zeroed_claim_no_work_and_no_backup(working):
    def as_before(mode):
        evidence = replace(working.role_evidence["induction"], mode=None, cover=None)
        return replace(
            working,
            ablation=replace(working.ablation, mode=mode, beyond_mean=None),
            redundancy=replace(working.redundancy, mode=None),
            probes={"dup": replace(working.probes["dup"], mode=mode)},
            role_evidence={"induction": evidence},
        )

    zeroed = as_before("zero")
    assert "may not be the role's effect" in said(zeroed)
    assert {row[-1] for row in tables(zeroed)["backups"].rows} == {"not measured"}
    for results in (zeroed, hg.read_results(FIXTURES / "results-1-audit.json")):
        assert "did not measure how much of a damage is only that" in said(results)
        assert "back each other up" not in said(results) and "mean in" not in said(results)
        assert "work" not in tables(results)
    assert "L1H0 and L1H1 attend alike and back each other up" in said(as_before("mean"))


def test_a_candidate_for_induction_must_work_on_the_repeats(monkeypatch):
    def candidates(model):
        # The text has only the tokens that the constants hold down, so they help only on dup.
        return hg.probe(model, "dup", data=IDS % 5).roles.induction_candidates

    monkeypatch.setattr("headgauge.api.probing.patterns_on_dup", lambda *_: {})
    assert "L0H1" in candidates(twins()) and candidates(constant_twins()) == ()


def test_a_head_whose_removal_helps_is_no_backup():
    group = Cover(
        heads=("L0H0", "L0H1"),
        delta=0.5,
        low=0.4,
        high=0.6,
        singles=(1.0, -1.0),
        sum_of_singles=0,
        excess_low=0.4,
        excess_high=0.6,
    )
    assert not group.backs_up and replace(group, singles=(0.0, 0.0)).backs_up


@pytest.mark.parametrize(("cosine", "is_alike"), [(0.9, True), (0.1, False)])
def test_backups_attend_alike_only_if_they_do(working, cosine, is_alike):
    groups = (replace(working.redundancy.groups[0], attention=cosine),)
    text = said(replace(working, redundancy=replace(working.redundancy, groups=groups)))
    assert ("L1H0 and L1H1 attend alike and back" if is_alike else "L1H0 and L1H1 back") in text


def test_repeats_that_were_compared_with_nothing_rule_out_no_head(working):
    dup = replace(working.probes["dup"], selectivity=per_layer(working.layers, {}))
    blind = replace(working, patterns=None, roles=type(working.roles)(), probes={"dup": dup})
    assert "compared with no other data" in findings(blind)["Jobs"][0]
