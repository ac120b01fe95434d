"""Neurons go beside heads: planted ones first, cut like masked, and to a wanted speed."""

from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.data.text import SAMPLE
from headgauge.engine.running import held_runs
from headgauge.engine.running.runner import Runner
from headgauge.pruning.choosing import orders
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.repairing import repair

IDS = torch.stack(tiny.token_rows([24] * 30))


def gpt2():
    return tiny.build("gpt2", n_inner=40)


def n_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def widths(model):
    return [block.mlp.c_fc.weight.numel() // 32 for block in model.transformer.h]


@torch.no_grad()
def test_copied_neurons_go_first_from_whichever_block_and_are_made_up_for():
    model = gpt2()
    up = model.transformer.h[1].mlp.c_fc
    up.weight[:, 28:], up.bias[28:] = up.weight[:, :12], up.bias[:12]
    smaller, results = hg.prune(model, IDS, mlp_fraction=0.1)
    gone = results.pruning.removed_neurons  # A neuron that hardly matters may beat a copy.
    assert sum(gone) == 12 and gone[1] >= 10 and widths(smaller) == [40 - n for n in gone]
    assert results.pruning.removed == () and widths(model) == [40, 40, 40]
    assert smaller.transformer.h[1].mlp.c_fc.weight.unique(dim=1).shape[1] == 28  # Only copies go.
    unmended = hg.prune(model, IDS, mlp_fraction=0.1, refit=False)[0]
    errors = [oracle.distance(oracle.output(m), oracle.output(model)) for m in (smaller, unmended)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("family", ["phi3", "distilbert", "t5"])
def test_cutting_heads_and_neurons_equals_zeroing_them_and_repair_helps(family):
    model = hg.attach(tiny.build(family))
    data = oracle.examples_for(model, [24] * 30)
    shares = {"fraction": 0.25, "mlp_fraction": 0.3}
    smaller, results = hg.prune(model, data, **shares)
    unmended, _ = hg.prune(model, data, **shares, refit=False, method="random")
    zeroed, _ = hg.prune(model, data, **shares, refit=False, method="random", keep_shape=True)
    gone = results.pruning.removed_neurons
    assert sum(gone) == round(0.3 * 40 * len(gone))
    assert n_parameters(smaller) < n_parameters(zeroed) == n_parameters(model.module)
    if family != "phi3":  # Shared keys bind a cut, and not a mask.
        assert oracle.distance(oracle.output(unmended), oracle.output(zeroed)) < 1e-5
    inputs = {key: torch.cat([one[key] for one in data]) for key in data[0] if key != "labels"}
    inputs |= {"decoder_input_ids": IDS} if family == "t5" else {}
    intact, *outputs = (oracle.output(m, inputs) for m in (model.module, smaller, unmended))
    assert oracle.distance(outputs[0], intact) < oracle.distance(outputs[1], intact)


def test_the_new_model_shares_no_tensor_with_the_callers():
    model = gpt2()
    before = oracle.state_of(model)
    smaller, _ = hg.prune(model, IDS, mlp_fraction=0.25)
    for parameter in smaller.parameters():
        parameter.data.zero_()
    assert oracle.state_of(model) == before


def test_in_place_gives_the_same_model():
    model = gpt2()
    smaller, _ = hg.prune(model, IDS, fraction=0.25, mlp_fraction=0.25)
    assert hg.prune(model, IDS, fraction=0.25, mlp_fraction=0.25, inplace=True)[0] is model
    assert widths(model) == widths(smaller) and sum(widths(model)) == 90
    assert oracle.distance(oracle.output(model), oracle.output(smaller)) < 1e-6


def test_experts_keep_their_neurons():
    model = hg.attach(tiny.build("mixtral"))
    _, results = hg.prune(model, IDS, fraction=0.25, mlp_fraction=0.25)
    assert results.pruning.removed and results.pruning.removed_neurons == (0, 0, 0)
    assert any("mixture of experts" in note for note in results.run.notes)
    with pytest.raises(hg.Unsupported, match=r"mixture of experts.*fraction="):
        hg.prune(model, IDS, mlp_fraction=0.25)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("llama", {}), ("distilbert", {}), ("llama", {"stock": True})],
)
def test_room_for_one_points_statistics_or_for_all_gives_the_same_model(
    family, options, monkeypatch
):
    # On oneDNN the two runs round differently, and the fits magnify that.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = hg.attach(tiny.build(family))
    group_sizes, gather = [], orders.gather_statistics

    def counted(engine, ids, group, **keywords):
        group_sizes.append(len(group))
        return gather(engine, ids, group, **keywords)

    monkeypatch.setattr(orders, "gather_statistics", counted)
    together, expected = hg.prune(model, IDS, fraction=0.5, mlp_fraction=0.25, **options)
    monkeypatch.setattr(orders, "spare_bytes", lambda _model: 1)
    apart, results = hg.prune(model, IDS, fraction=0.5, mlp_fraction=0.25, **options)
    assert group_sizes == [6, 1, 1, 1, 1, 1, 1]
    assert results.pruning.removed == expected.pruning.removed
    torch.testing.assert_close(apart.state_dict(), together.state_dict())


def test_a_head_that_writes_next_to_nothing_goes_first():
    model = gpt2()
    model.transformer.h[2].attn.c_proj.weight.data[8:16] *= 1e-3
    assert hg.prune(model, IDS, fraction=1 / 12)[1].pruning.removed == ("L2H1",)


def test_a_head_whose_output_is_always_zero_goes_first():
    model = gpt2()
    attention = model.transformer.h[1].attn.c_attn
    attention.weight.data[:, 80:88] = attention.bias.data[80:88] = 0
    assert hg.prune(model, IDS, fraction=1 / 12)[1].pruning.removed == ("L1H2",)


def test_a_killed_run_goes_on_and_ends_the_same(monkeypatch):
    model, shares = hg.attach(gpt2()), {"fraction": 0.25, "mlp_fraction": 0.25}
    whole, expected = hg.prune(model, IDS, **shares)
    fitted, fit = [], repair.fit_reader

    def counted(draft, point, *rest):
        fitted.append(point)
        if len(fitted) == 4:
            raise KeyboardInterrupt
        return fit(draft, point, *rest)

    monkeypatch.setattr(repair, "fit_reader", counted)
    with pytest.raises(KeyboardInterrupt):
        hg.prune(model, IDS, **shares, out="out")
    monkeypatch.setattr(orders, "gather_statistics", None)
    resumed, results = hg.prune(model, IDS, **shares, out="out")
    assert len(fitted) == len(set(fitted)) + 1
    assert results.pruning.removed == expected.pruning.removed
    assert oracle.distance(oracle.output(resumed), oracle.output(whole)) < 1e-6
    assert not [*Path("out").glob("journal*")]


def pretended_seconds(module, per_head):
    """Less than in proportion to the widths, as on a real processor."""
    heads = sum(block.attn.c_proj.weight.numel() for block in module.transformer.h) / (8 * 32)
    return 0.2 + per_head * heads + (sum(widths(module)) / 120) ** 0.7


@pytest.fixture
def clock(monkeypatch):
    def set_up(per_head):
        def seconds(_, models):
            def once(context):
                with context() as model:
                    return pretended_seconds(model.module, per_head)

            return np.array([[once(model) for model in models]] * 3)

        monkeypatch.setattr(Stopwatch, "seconds", seconds)

    return set_up


def test_a_speedup_is_reached_with_the_units_that_take_the_time(clock):
    model, n_heads = hg.attach(gpt2()), []
    for per_head in (0.002, 0.3):
        clock(per_head)
        smaller, results = hg.prune(model, IDS, speedup=1.6)
        times = [pretended_seconds(module, per_head) for module in (model.module, smaller)]
        assert 1.58 < times[0] / times[1] < 1.85
        n_heads.append(len(results.pruning.removed))
    assert n_heads[0] <= 1 and n_heads[1] >= 4


def test_a_speedup_is_reached_with_heads_where_neurons_cannot_be_cut(clock):
    clock(0.3)
    module = gpt2()
    for block in module.transformer.h:
        width = block.mlp.c_proj.weight.shape[0]
        block.mlp.act.register_forward_hook(lambda *call, n=width: call[2] * torch.ones(n))
    smaller, results = hg.prune(module, IDS, speedup=1.3)
    assert results.pruning.removed and widths(smaller) == widths(module)
    assert "No single neurons are cut." in " ".join(results.run.notes)


def test_a_speedup_out_of_reach_is_refused_before_the_work(clock, monkeypatch):
    clock(0.1)
    monkeypatch.setattr(orders, "gather_statistics", None)
    with pytest.raises(
        hg.HeadgaugeError, match=r"speedup=20.*cannot be reached.*runs 12\.00 times"
    ):
        hg.prune(gpt2(), IDS, speedup=20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speedup": 1}, "above 1"),
        ({"speedup": 2, "fraction": 0.5}, "exactly one"),
        ({"speedup": 2, "mlp_fraction": 0.5}, "decides how many"),
        ({"speedup": 2, "keep_shape": True}, "no faster"),
        ({"speedup": 2, "latency_shape": "8 by 9"}, "such as 8x128"),
        ({"speedup": 2, "latency_shape": "1x999"}, "at most 80"),
        ({"speedup": 2, "max_drop": 0.1}, "exactly one"),
        ({"max_drop": 1}, "one point is 0.01"),
        ({"max_drop": 0.1, "method": "norm"}, "cannot choose for max_drop"),
        ({"fraction": 0.5, "distill": True}, "number of steps"),
        ({"fraction": 0.5, "int8": True}, "needs onnx"),
        ({"mlp_fraction": 1}, "between 0 and 1"),
        ({"mlp_fraction": 0.001}, "would remove none"),
        ({"mlp_fraction": 0.5, "method": "similarity"}, "cannot choose for neurons"),
        ({"mlp_fraction": 0.5, "onnx": True}, "needs a folder"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(hg.HeadgaugeError, match=message):
        hg.prune(gpt2(), IDS, **options)


class Skipping(tiny.HomeMade):
    def forward(self, ids):
        x = first = self.tokens(ids)
        for block in self.blocks:
            x = block(x + first)
        return self.readout(x)


@pytest.mark.parametrize("family", ["gpt2", "t5", "skipping"])
def test_tapes_that_are_thinned_or_dropped_give_the_same_repair(family, monkeypatch):
    torch.manual_seed(0)
    module = tiny.sharpen(Skipping()) if family == "skipping" else tiny.build(family)
    model = hg.attach(module.double())  # The two runs round differently, which the fits magnify.
    with model.evaluating():
        assert held_runs.HeldRuns(Runner(model)).may_thin == (family != "skipping")
    data, options = oracle.examples_for(model, [24] * 16), {"fraction": 0.25, "batch_size": 4}
    expected = oracle.output(hg.prune(model, data, **options)[0])
    monkeypatch.setattr(held_runs, "spare_bytes", lambda _model: 50_000)
    assert oracle.distance(oracle.output(hg.prune(model, data, **options)[0]), expected) < 1e-6


def test_text_is_taken_in_proportion_to_the_neurons_and_gaps_in_the_data_are_named(make_tokenizer):
    model = tiny.build("gpt2", n_inner=200, num_hidden_layers=1)
    ample = hg.prune(model, SAMPLE, mlp_fraction=0.2, seq_len=48, tokenizer=make_tokenizer())[1].run
    assert ample.data.n_examples == 12 * 200 // 48
    assert not any("calibration data" in note for note in ample.notes)
    notes = " ".join(hg.prune(model, IDS[:20], mlp_fraction=0.2)[1].run.notes)
    assert "384 positions, which is few" in notes and "at most 24 tokens long" in notes
