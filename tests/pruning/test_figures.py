"""Metrics, speed and sizes of a pruned model, and how the terminal and the card word them."""

import json
import math
import time
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.pruning.figures import stopwatch
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.report import terminal
from headgauge.report.card import pruning_card

ROWS = tiny.token_rows([9, 14, 11, 12] * 6)


def test_listed_heads_are_cut_with_no_data_and_no_tokenizer(command):
    (model := tiny.build("gpt2")).save_pretrained("bare")
    arguments = "--heads", "L0H1", "--no-refit", "--save", "cut", "--out", "out"
    status, out, error = command("prune", "bare", *arguments)
    assert status == 0, error
    found, expected = hg.read_results("out").pruning, oracle.masked(model, ["L0H1"])
    assert oracle.distance(oracle.output(hg.load("cut")), oracle.output(expected)) < 1e-5
    assert (found.evaluation, found.curve, found.after.heads) == ("no data", (), 11)
    assert math.isnan(found.after.loss) and math.isnan(found.after.latency_seconds)
    assert "nothing was measured" in Path("cut/README.md").read_text(encoding="utf-8")
    assert out.rstrip().endswith("\n".join(found.load_lines))


def test_a_function_of_which_more_is_better_keeps_its_sign():
    def confidence(logits, batch):
        return logits.softmax(1).amax(1)

    model = tiny.build("distilbert")
    options = {"metric": confidence, "higher_is_better": True, "eval_data": ROWS[:5]}
    cut, results = hg.prune(model, ROWS, fraction=0.25, **options)
    found = results.pruning
    for side, own in ((found.before, model), (found.after, cut)):
        each = [confidence(own(row[None]).logits, None).item() for row in ROWS[:5]]
        assert side.loss == pytest.approx(np.mean(each), abs=1e-5)
    assert all(1 / 3 < point.loss < 1 and 1 / 3 < point.random_loss < 1 for point in found.curve)
    assert "confidence, of which more is better" in repr(results)


@pytest.mark.parametrize(
    ("family", "metric", "name"),
    [
        ("distilbert", None, "KL distance"),
        ("bert-bare", None, "cosine distance"),
        ("bert-bare", "squared_error", "squared distance"),
    ],
)
def test_a_distance_is_never_called_a_loss(family, metric, name, capsys):
    results = hg.prune(tiny.build(family), ROWS, heads="L0H1", refit=False, metric=metric)[1]
    terminal.show(results)
    card = pruning_card(results.run.task, results.layers, results.pruning, (), "m", str)
    for text in (capsys.readouterr().out, card, results.plot().axes[0].get_ylabel()):
        assert name in " ".join(text.split()) and "loss" not in text.lower()


def test_speed_is_the_ratio_of_the_median_times_with_its_conditions(monkeypatch):
    seconds = np.array([[4, 2], [6, 2], [5, 5], [8, 2], [3, 2]]) / 1000
    monkeypatch.setattr(Stopwatch, "seconds", lambda *_: seconds)
    options = {"heads": "L0H1", "refit": False, "latency_shape": "3x17"}
    results = hg.prune(tiny.build("distilbert"), ROWS, **options)[1]
    found, before = results.pruning, results.pruning.before
    assert (found.speedup_low, found.speedup, found.speedup_high) == pytest.approx((1.5, 5 / 2, 3))
    assert (before.latency_low, before.latency_seconds, before.latency_high) == (4e-3, 5e-3, 6e-3)
    assert "a batch of 3 × 17 positions, on 1 thread" in repr(results)
    for wanted, short in ((2.9, False), (3.5, True)):
        asked = replace(results, pruning=replace(found, speedup_wanted=wanted))
        assert ("falls short" in repr(asked)) == short


def test_neurons_are_counted_and_drawn_for_each_block():
    cut, results = hg.prune(tiny.build("distilbert"), ROWS, heads="L1H0", mlp_fraction=0.3)
    widths = [block.ffn.lin1.weight.shape[0] for block in cut.distilbert.transformer.layer]
    results = hg.read_results(results.save("out").parent)
    assert (results.pruning.before.neurons, results.pruning.after.neurons) == (120, sum(widths))
    bars = [bar.get_height() for bar in results.plot().axes[0].patches]
    assert bars == pytest.approx([100, 75, 100, *(100 * width / 40 for width in widths)])
    card = pruning_card("classify", results.layers, results.pruning, (), "m", str)
    assert f"| L1 | 3 of 4 | {widths[1]} of 40 |" in card


def test_the_card_keeps_users_text_as_text():
    from markdown_it import MarkdownIt

    stored = hg.read_results(Path(__file__).parents[1] / "fixtures/results-1-prune.json")
    name, lines = "<b>*a*</b> [x](y) `z`\n# |", (f"load({json.dumps('```')})", "```")
    found = replace(stored.pruning, evaluation=name, load_lines=lines)
    tokens = MarkdownIt().parse(pruning_card("causal", stored.layers, found, (), name, str))
    assert [t.content for t in tokens if t.type == "fence"] == ["\n".join(lines) + "\n"]
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "softbreak"}
    assert sum(" ".join(name.split()) in child.content for child in inline) == 3


@pytest.mark.parametrize(("save", "dtype"), [("pruned", torch.bfloat16), (None, torch.float32)])
def test_speed_is_one_figure_in_the_dtype_that_the_user_gets(save, dtype, monkeypatch):
    tiny.build("llama").bfloat16().save_pretrained("source")
    timed_dtypes, forward = set(), torch.nn.Linear.forward
    is_timing = False

    def clock():
        nonlocal is_timing
        is_timing = not is_timing
        return time.perf_counter()

    def noting(self, x):
        timed_dtypes.update([self.weight.dtype] * (is_timing and len(x) > 1))
        return forward(self, x)

    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(torch.nn.Linear, "forward", noting)
    model, results = hg.prune("source", tiny.token_rows([9] * 12), fraction=0.5, save=save)
    pruning = results.pruning
    assert timed_dtypes == {dtype} and model.dtype == torch.float32
    assert f"in {pruning.after.latency_dtype}" in repr(results)
    assert f"torch.{pruning.after.latency_dtype}" == str(dtype)
    ratio = pruning.before.latency_seconds / pruning.after.latency_seconds
    assert pruning.speedup_low <= pruning.speedup == pytest.approx(ratio)
