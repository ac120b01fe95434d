"""What the report says of results that are planted in stored ones, and the manual of keys."""

import math
import re
import typing
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import headgauge as hg
from headgauge.report import terminal
from headgauge.report.findings import findings
from headgauge.report.words import byte_size
from headgauge.results.ablation import MetricInfo
from headgauge.results.circuits import Circuit, Edge
from headgauge.results.geometry import MEASURES

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_pruning_with_no_data_says_that_nothing_was_measured(capsys):
    stored = hg.read_results(FIXTURES / "results-1-prune.json")
    unknown = {"loss": math.nan, "latency_seconds": math.nan}
    blind = replace(
        stored.pruning,
        before=replace(stored.pruning.before, **unknown),
        after=replace(stored.pruning.after, **unknown),
        loss_increase_low=math.nan,
        loss_increase_high=math.nan,
        curve=(),
        evaluation="no data",
    )
    page = replace(stored, pruning=blind).save("out")
    terminal.show(hg.read_results("out"), verbose=True)
    for text in (capsys.readouterr().out, page.read_text().partition("<script")[0]):
        assert "nothing was measured" in text and f"{blind.after.parameters:,}" in text
        assert not any(word in text for word in ("nan", "n/a", "Perplexity", "Latency", "<svg"))


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("causal", "Perplexity"),
        ("tag", "Loss per token"),
        ("span", "Start and end loss"),
        ("binary", "Binary cross-entropy"),
    ],
)
def test_the_loss_is_named_for_its_task(task, name, capsys):
    stored = hg.read_results(FIXTURES / "results-1-prune.json")
    terminal.show(replace(stored, run=replace(stored.run, task=task)), verbose=True)
    out = capsys.readouterr().out
    assert name in out and ("Perplexity" in out) == (task == "causal")


@pytest.mark.parametrize("name", ["audit", "prune"])
def test_results_of_a_task_from_a_later_release_open_and_draw(name, capsys):
    stored = hg.read_results(FIXTURES / f"results-1-{name}.json")
    page = replace(stored, run=replace(stored.run, task="forecast")).save("out")
    reopened = hg.read_results("out")
    terminal.show(reopened, verbose=True)
    out = " ".join(capsys.readouterr().out.split())
    assert reopened.run.task == "forecast" and "<dd>Forecast" in page.read_text()
    assert "he loss " in out and "erplexity" not in out


def planted_damages(by_head, margin, **changes):
    """Returns the stored audit with a damage for the first heads of L0, and none for the others."""
    stored = hg.read_results(FIXTURES / "results-1-audit.json")
    delta = [np.full(layer.n_heads, np.nan) for layer in stored.layers]
    delta[0][: len(by_head)] = by_head
    ablation = replace(
        stored.ablation,
        baseline=3.0,
        delta=tuple(delta),
        low=tuple(row - margin for row in delta),
        high=tuple(row + margin for row in delta),
        ranking=tuple(f"L0H{number}" for number in np.argsort(by_head)[::-1]),
        **changes,
    )
    return replace(stored, ablation=ablation)


@pytest.mark.parametrize(
    ("damages", "margin", "claim"),
    [
        ([0.1, 2.0, 0.2], 0.5, "L0H1 costs most: with its output zeroed, the loss rises by 2.0"),
        ([1.8, 2.0, 0.2], 0.5, "L0H1 ranks first, but is not clearly ahead"),
        ([0.1, 0.4, 0.2], 0.5, "L0H1 ranks first, but does not clearly matter"),
        (
            [-3.0, -2.0, -4.0],
            0.5,
            "does not clearly matter: with its output zeroed, the loss falls",
        ),
    ],
)
def test_the_leading_head_is_called_no_more_than_its_interval_allows(damages, margin, claim):
    sentence = findings(planted_damages(damages, margin))["Damage"][0]
    assert sentence.startswith("Of the 3 heads measured, ") and claim in sentence


@pytest.mark.parametrize(
    ("top", "ending"), [(1, "from 3.0."), (2, "Next comes L0H2."), (3, "Next come L0H2 and L0H0.")]
)
def test_a_race_names_as_many_heads_as_were_asked_for(top, ending):
    results = planted_damages([0.1, 2.0, 0.2], 0.5, raced_top=top)
    assert findings(results)["Damage"][0].endswith(ending)


@pytest.mark.parametrize(("drift", "is_recommended"), [(1e-16, True), (0.02, False)])
def test_the_product_is_recommended_only_if_the_gauge_left_it_alone(drift, is_recommended):
    stored = hg.read_results(FIXTURES / "results-1-audit.json")
    sweep = tuple(replace(flip, circuit_drift=drift) for flip in stored.gauge.sweep)
    sentence = findings(replace(stored, gauge=replace(stored.gauge, sweep=sweep)))["Gauge"][1]
    assert f"{drift:.0e}" in sentence and ("prefer" in sentence) == is_recommended


@pytest.mark.parametrize("total_edges", [2, 50])
def test_the_edge_with_the_largest_effect_may_be_one_that_works_against_the_task(total_edges):
    stored = hg.read_results(FIXTURES / "results-1-audit.json")
    edges = (
        Edge(source="L1H0", target="output", input=None, estimate=1, delta=1, low=0.5, high=1.5),
        Edge(source="L0H1", target="L1H0", input="k", estimate=-2, delta=-2, low=-2.5, high=-1.5),
    )
    circuit = Circuit(
        metric=MetricInfo(name="logit_diff", unit="", higher_is_better=True),
        baseline=3.0,
        counterfactual=0.0,
        gap_low=2.5,
        gap_high=3.5,
        n_examples=8,
        n_held_out=0,
        tokens=(),
        by_position=(),
        edges=edges,
        total_edges=total_edges,
    )
    _, chain, patched = findings(replace(stored, circuit=circuit))["Circuit"]
    assert chain == "L1H0 feeds the model's output directly."
    assert "from L0H1 to the keys of L1H0 has the largest effect: a cost of -2.0" in patched
    assert ("estimates" in patched) == (total_edges > len(edges))


def test_no_size_is_rounded_to_nothing():
    sizes = [byte_size(n) for n in (1, 48, 1500, 2_500_000)]
    assert sizes == ["1 byte", "48 bytes", "1.5 kB", "2.5 MB"]


def test_the_manual_names_every_key_of_the_results():
    def keys(kind):
        for inner in typing.get_args(kind):
            yield from keys(inner)
        for field in fields(kind) if is_dataclass(kind) else ():
            yield field.metadata.get("key", field.name)
            yield from keys(typing.get_type_hints(kind)[field.name])

    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text(encoding="utf-8")
    named = re.findall(r"\w+", " ".join(re.findall("`(.+?)`", manual)))
    assert {*keys(hg.Results)} - {*named, *MEASURES} == set()
