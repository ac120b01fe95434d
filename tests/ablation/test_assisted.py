"""Sweeps in which the gradient speaks for most examples, and a few exact ones correct it."""

import numpy as np
import oracle
import pytest
import tiny
import torch
from scipy import stats

import headgauge as hg
from headgauge.ablation.budget import spend_budget
from headgauge.ablation.slopes import slopes
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics

ROWS = tiny.token_rows([9, 12, 7] * 8)


def draws(exact, guesses, counts, n_exact, count=300):
    def measure(heads, examples):
        return exact[np.ix_(heads, examples)]

    found = [
        spend_budget(guesses, counts, measure, n_exact, np.random.default_rng(seed))
        for seed in range(count)
    ]
    return (np.array([getattr(f, key) for f in found]) for key in ("change", "margin", "n_exact"))


def planted(size=60):
    """Six heads are estimated well, one not at all, and one with the wrong sign."""
    random = np.random.default_rng(0)
    counts = random.integers(5, 30, size).astype(float)
    exact = 0.2 * counts + random.normal(size=(8, size)) * np.sqrt(counts)
    guesses = exact - 0.02 * counts + 0.2 * random.normal(size=(8, size)) * np.sqrt(counts)
    guesses[6], guesses[7] = 0, -exact[7]
    return exact, guesses, counts


@pytest.mark.parametrize("n_exact", [4, 10, 45])
def test_the_correction_is_unbiased_and_its_intervals_cover(n_exact):
    exact, guesses, counts = planted()
    changes, margins, sizes = draws(exact, guesses, counts, n_exact)
    truth = exact.sum(1) / counts.sum()
    assert (abs(changes.mean(0) - truth) < 3.5 * changes.std(0) / len(changes) ** 0.5 + 1e-12).all()
    assert (abs(changes - truth) <= margins).mean(0).min() > 0.92
    assert 0.9 * n_exact <= sizes.mean() <= n_exact
    of_all = 2 * (exact - truth[:, None] * counts).std(1) * np.sqrt(len(counts)) / counts.sum()
    assert (np.median(margins, 0) < 1.5 * of_all)[:6].all()


def test_exact_passes_go_to_the_heads_that_are_estimated_badly():
    sizes = [*draws(*planted(), 12, 40)][2].mean(0)
    assert sizes[6:].min() > 1.5 * sizes[:6].max()


def test_perfect_estimates_give_the_interval_of_all_the_data():
    exact = np.random.default_rng(0).normal(size=(3, 20))
    changes, margins, _ = draws(exact, exact, np.ones(20), 4, 1)
    np.testing.assert_allclose(changes[0], exact.mean(1))
    np.testing.assert_allclose(margins[0], stats.t.ppf(0.975, 19) * stats.sem(exact, axis=1))


@pytest.mark.parametrize("family", ["llama", "distilbert", "t5"])
def test_an_estimate_is_the_slope_of_the_loss_as_the_head_fades(family):
    model = hg.attach(tiny.build(family).double())
    examples = oracle.examples_for(model)
    data = read_data(examples, model.spec, DataOptions())
    engine = Engine(model, data, choose_metrics(None, data))
    heads = engine.heads[1::7]
    found = slopes(engine, heads, "main", range(data.size))
    intact = oracle.loss(model.module, examples[1:2], model.spec.task.name)
    assert found.intact[0, 1] / found.counts[1] == pytest.approx(intact, abs=1e-5)
    for head, changes in zip(heads, found.changes, strict=True):
        with hg.edit(model, {f"{model.layers[head.layer].name}H{head.number}": 0.999}) as faded:
            slope = (oracle.loss(faded, examples[1:2], model.spec.task.name) - intact) / 0.001
        assert changes[1] / found.counts[1] == pytest.approx(slope, rel=0.03, abs=2e-3)


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
def test_a_metric_that_is_linear_in_a_head_needs_no_correction(mode):
    class Linear(tiny.HomeMade):
        def forward(self, ids):
            return self.readout(self.blocks[0].attn(self.tokens(ids)))

    def first_logit(output, _batch):
        return output[..., 0]

    model = tiny.sharpen(Linear((3,)))
    options = {"mode": mode, "metric": first_logit, "higher_is_better": True}
    whole, helped = (hg.ablate(model, ROWS, exact=n, **options).ablation for n in (None, 4))
    assert helped.baseline == pytest.approx(whole.baseline, abs=1e-6)
    assert (helped.n_scored, helped.n_exact[0].tolist()) == (whole.n_scored, [4, 4, 4])
    for key in ("delta", "low", "high", "n"):
        np.testing.assert_allclose(getattr(helped, key), getattr(whole, key), atol=1e-5)


def test_all_the_data_is_the_exact_sweep_and_every_output_says_how_it_measured(command):
    model = tiny.build("gpt2")
    before = oracle.state_of(model)
    whole, same, helped = (hg.ablate(model, ROWS, exact=n) for n in (None, len(ROWS), 8))
    assert oracle.state_of(model) == before and whole.ablation.n_exact is None
    assert whole.to_frame().equals(same.to_frame().drop(columns="n_exact"))
    assert "gradient" not in repr(same) and "gradient's estimates on 24 examples" in repr(helped)
    frame, truth = helped.to_frame(), whole.to_frame().delta
    assert ((frame.low <= truth) & (truth <= frame.high)).mean() > 0.8
    assert (frame.n == 24).all() and 7 < frame.n_exact.mean() <= 8
    stored = hg.read_results(helped.save("out").parent).ablation
    assert oracle.flat(stored.n_exact).tolist() == frame.n_exact.tolist()
    assert "Exact" in command("report", "out", "--verbose")[1]


def test_each_probe_gets_exact_examples_of_its_own():
    model = tiny.build("gpt2", num_hidden_layers=1)
    rows = [row.where(row != 7, 8) for row in ROWS]
    rows[3][2] = rows[11][4] = 7
    options = {"data": rows, "markers": {"seven": 7}, "probe_batches": 2}
    whole, helped = (hg.probe(model, ["dup"], exact=n, **options).probes for n in (None, 4))
    assert helped["seven"].n_exact[0].tolist() == [2] * 4  # So few are all measured.
    np.testing.assert_allclose(helped["seven"].delta, whole["seven"].delta, atol=1e-5)
    dup = helped["dup"]
    assert (dup.n_examples, dup.n_exact[0].tolist()) == (16, [4] * 4)
    assert dup.baseline == pytest.approx(whole["dup"].baseline, abs=1e-5)


def rounded(output, _batch):
    return output[..., 0].round()


def through_numpy(output, _batch):
    return torch.from_numpy(output[..., 0].numpy())


@pytest.mark.parametrize("metric", ["kl", "accuracy", rounded, through_numpy])
def test_without_a_gradient_the_sweep_is_exact_and_says_so(metric):
    model = tiny.build("gpt2", num_hidden_layers=1)
    whole, asked = (hg.ablate(model, ROWS, metric=metric, exact=n) for n in (None, 4))
    np.testing.assert_allclose(asked.ablation.delta, whole.ablation.delta, atol=1e-9)
    assert (asked.ablation.n_exact[0] == len(ROWS)).all()
    assert any("Every example is measured exactly" in note for note in asked.run.notes)


def test_too_few_are_raised_and_contradictions_refused():
    model = tiny.build("gpt2", num_hidden_layers=1)
    with torch.inference_mode():
        results = hg.ablate(model, ROWS, exact=1)
    assert (results.ablation.n_exact[0] == 4).all() and "needs 4" in " ".join(results.run.notes)
    for options, reason in (({"exact": 0}, "exact"), ({"exact": 4, "top": 2}, "leave out exact")):
        with pytest.raises(hg.HeadgaugeError, match=reason):
            hg.ablate(model, ROWS, **options)


def test_only_the_bundled_sample_gets_the_gradient_unasked_and_findings_come_early(folders, capsys):
    sampled = hg.audit(folders["gpt2"], draws=1, progress=True).ablation
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Found:")]
    layer, head = np.unravel_index(np.argmax(sampled.beyond_mean.delta), (3, 4))
    assert len(said) == 3 and "induction" in said[0] and f"L{layer}H{head} ranks first" in said[2]
    assert sampled.n_scored == 192 * 31 and oracle.flat(sampled.n_exact).mean() <= 7
    for options in ({"data": ROWS}, {"metric": "kl"}):
        found = hg.audit(folders["gpt2"], draws=1, skip_probe=True, **options).ablation
        assert found.n_exact is None and found.n_scored < 600


def test_an_audit_of_many_heads_estimates_its_probes_and_agrees_with_exact_sweeps():
    model = tiny.build("gpt2", num_hidden_layers=12)
    audit = hg.audit(model, ROWS, draws=1)
    exact = hg.probe(model, probe_batches=1).probes
    for name, probe in audit.probes.items():
        assert probe.n_examples == 8 and 1 <= oracle.flat(probe.n_exact).mean() <= 1.5
        assert probe.baseline == pytest.approx(exact[name].baseline, abs=1e-4)
        low, high, truth = map(oracle.flat, (probe.low, probe.high, exact[name].delta))
        assert np.mean((low <= truth) & (truth <= high)) > 0.85
    assert len(audit.gauge.layers) == 4
    assert all(0 < flip.output_error < 1e-9 for flip in audit.gauge.sweep)
