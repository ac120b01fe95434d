"""The report as a reader meets it: in a terminal and as figures."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import headgauge as hg
from headgauge.report import terminal
from headgauge.report.charts import available
from headgauge.report.scale import ColourScale
from headgauge.results.columns import HeadColumn


def test_users_text_stays_text_in_the_terminal_and_the_csv(results, capsys):
    terminal.show(results)
    out = capsys.readouterr().out
    assert "[red]" in out and "\x1b" not in out
    layers = tuple(replace(layer, name=f"=1+1.{layer.name}") for layer in results.layers)
    hg.Results(run=results.run, layers=layers, geometry=results.geometry).save("out")
    cells = [
        cell for row in csv.reader(Path("out/heads.csv").read_text().splitlines()) for cell in row
    ]
    assert "'=1+1.L0H0" in cells and not any(cell.startswith("=") for cell in cells)


def test_colour_only_on_a_terminal_that_wants_it(results, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    terminal.show(results, verbose=True)
    assert "48;" in capsys.readouterr().out
    monkeypatch.setenv("NO_COLOR", "1")
    terminal.show(results, verbose=True)
    assert "48;" not in capsys.readouterr().out


def test_every_chart_plots_and_a_notebook_gets_the_page(results):
    assert list(available(results)) == ["map", "overlap", "gauge", "flip", "probes", "links"]
    titles = {results.plot(name).axes[0].get_title() for name in available(results)}
    assert len(titles) == 6 and "" not in titles
    line = results.plot("overlap").axes[0].lines[1]
    assert list(line.get_ydata()) == [summary.mean_overlap for summary in results.geometry.summary]
    assert results.plot().axes[0].images
    assert results._repr_html_().startswith("<iframe") and "<img" not in results._repr_html_()


def test_two_outliers_leave_the_small_effects_their_colours():
    values = np.concatenate([np.linspace(-0.02, 0.05, 100), [1.4, 3.2]])
    shades = ColourScale.of(HeadColumn("d", "d", (values,), is_damage=True)).shades(values)
    assert len(set(shades[:100])) >= 5 and shades[-1] == 9


def test_a_map_for_a_paper_names_its_model_and_marks_noise(results):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert results.plot(measure="ov_rank", ax=left) is results.plot("map", ax=right) is figure
    assert left.get_title() == "Rank of the OV circuit" and not left.collections
    frame = results.to_frame().query("within_noise")
    assert right.collections[0].get_offsets().tolist() == frame[["number", "layer"]].values.tolist()
    assert "[red]" in right.texts[0].get_text() and "nats; log" in figure.axes[-1].get_ylabel()
    with pytest.raises(hg.HeadgaugeError, match="choose from delta"):
        results.plot(measure="damage")


@pytest.mark.parametrize(
    "values", [[3.4e-20, 0.4, 0.9], [1.41, 1.42, 1.44], [-3e-4, 1e-5, 1.31], [63.2, 64]]
)
def test_a_legend_has_round_labels_that_differ_and_lie_in_their_shades(values):
    scale = ColourScale.of(HeadColumn("d", "d", (np.array(values),)))
    labels = [entry.label for entry in scale.legend]
    assert len(set(labels)) == len(labels) > 3 and all(len(label) <= 7 for label in labels)
    assert ("0" in labels) == (min(values) < 1)
    assert scale.shades(np.array(labels, float)).tolist() == [e.shade for e in scale.legend]
