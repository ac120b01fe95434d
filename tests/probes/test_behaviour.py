"""Heads that behave alike, in one model and in two."""

import numpy as np
import oracle
import pytest
import tiny
import torch
from probes.test_probes import P, Planted
from probes.test_track import IDS

import headgauge as hg


def twins():
    """Both heads of the second layer do induction, each with half of the voice."""
    model = Planted()
    second = model.layers[1]
    with torch.no_grad():
        for layer in (second.wq, second.wk, second.wv):
            layer.weight[P:] = layer.weight[:P]
        second.wo.weight[:, P:] = second.wo.weight[:, :P]
        second.wo.weight /= 2
    return model


def test_heads_that_do_one_job_are_found_to_back_each_other_up():
    def loss(*names):
        return oracle.loss(oracle.masked(twins(), names), [{"input_ids": IDS}], "causal")

    def by_means(names):
        swept = hg.ablate(twins(), IDS, heads=names, together=True, mode="mean").ablation
        return swept.joint.delta, swept.joint.sum_of_singles

    results = hg.audit(twins(), IDS, skip_probe=True, draws=1)
    pair = results.redundancy.groups[0]
    assert pair.heads == ("L1H0", "L1H1") and pair.backs_up
    assert (pair.attention, pair.output) == pytest.approx((1, 1), abs=1e-5)
    assert (pair.delta, pair.sum_of_singles) == pytest.approx(by_means(pair.heads), abs=1e-4)
    group = hg.ablate(twins(), IDS, heads="L1H0", together=True).ablation.joint
    whole = loss("L0H0", "L0H1", "L1H0", "L1H1") - loss()
    assert group.recovered == pytest.approx(1 - (loss("L1H0") - loss()) / whole, abs=1e-4)
    assert "L1H0 and L1H1 attend alike and back each other up" in repr(results)
    assert "back each other up" not in repr(hg.audit(Planted(), IDS, draws=1))


def test_no_gauge_moves_the_likeness_of_behaviour():
    model, rows = tiny.build("gpt2"), tiny.token_rows()
    first, second = (
        hg.audit(one, rows, skip_probe=True, draws=1).redundancy
        for one in (model, hg.regauge(model)[0])
    )
    np.testing.assert_allclose(first.likeness, second.likeness, atol=1e-4)
    np.testing.assert_allclose(
        *([g.output for g in own.groups] for own in (first, second)), atol=1e-4
    )


def test_matches_of_unrelated_weights_are_called_chance():
    models = [tiny.build("gpt2", seed) for seed in range(9)]
    verdicts = [hg.compare(models[0], other) for other in models[1:]]
    assert not any(results.comparison.beyond_chance for results in verdicts)
    assert "no better than chance" in repr(verdicts[0])
    with torch.no_grad():
        for mine, other in zip(models[1].parameters(), models[0].parameters(), strict=True):
            mine += other / 2
    assert hg.compare(models[0], models[1]).comparison.beyond_chance


def test_data_matches_heads_by_behaviour_and_checkpoints_are_named(folders):
    other = Planted()
    with torch.no_grad():  # The heads trade places.
        for layer in other.layers:
            for linear in (layer.wq, layer.wk, layer.wv):
                linear.weight.copy_(linear.weight.roll(P, 0))
            layer.wo.weight.copy_(2 * layer.wo.weight.roll(P, 1))
    found = hg.compare(Planted(), other, IDS).comparison
    alike = {(match.a, match.b) for match in found.matches if match.likeness > 0.99}
    assert found.matched_by == "behaviour" and alike == {("L0H1", "L0H0"), ("L1H0", "L1H1")}
    torch.save(tiny.build("gpt2", 1).state_dict(), "late.pt")
    assert " at late.pt are not" in repr(
        hg.compare(folders["gpt2"], folders["gpt2"], ckpt_b="late.pt")
    )
