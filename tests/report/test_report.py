"""The report as a reader meets it: in a browser, in a terminal and as figures."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from matplotlib.figure import Figure

import headgauge as hg
from headgauge.report import terminal
from headgauge.report.charts import available
from headgauge.report.scale import ColourScale
from headgauge.results.columns import HeadColumn

HOSTILE = ("</script><img src=x onerror=alert(1)>", "[red]", "=1+1", r"$\nosuch$")


@pytest.fixture(scope="module")
def results(folders):
    markers = dict(zip(HOSTILE, (3, 5, 6, 12), strict=True))
    audit = hg.audit(folders["gpt2"], markers=markers, draws=1)
    examples = tuple(replace(e, rows=(HOSTILE[0], *e.rows[1:])) for e in audit.pattern_examples)
    data = replace(
        audit.run.data,
        first_example=f"{HOSTILE[0]} ⟦<b>Paris⟧ and ⟦Rome⟧",
        columns={"text_pair": HOSTILE[0]},
        unused_columns=("<i>idx",),
    )
    return replace(
        audit,
        run=replace(audit.run, model=" ".join(HOSTILE) + "\x1b[2J", data=data, task_reason="<u>"),
        pattern_examples=examples,
    )


@pytest.fixture
def page():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("no Chromium here")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, faults = browser.new_page(), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
        yield page
        browser.close()
    assert faults == []


def test_the_page_in_a_browser(results, page):
    page.goto(results.save("out").resolve().as_uri())
    assert HOSTILE[0] in page.inner_text("h1") and page.locator("img").count() == 0
    assert page.locator("#seen mark").all_inner_texts() == ["<b>Paris", "Rome"]
    for shown in (f"{HOSTILE[0]} as text pair", "<i>idx", "Next-token prediction: <u>"):
        assert shown in page.inner_text("#seen")
    page.click('[data-head="L1H2"]')
    shown = page.inner_text("#panel table:last-child td:last-child").split()[0]
    assert f"{results.ablation.delta[1][2]:z.{len(shown.partition('.')[2])}f}" == shown
    assert " L1H2" in page.locator("#panel code").first.inner_text()
    assert page.locator("#panel .pattern td").count() == results.pattern_examples[1].weights[2].size
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#panel h3") == "L2H2"
    assert page.locator("#warning").is_hidden()
    page.select_option("#measure", label="Norm of W_O ⚠ value gauge")
    assert page.locator("#warning").is_visible()
    assert page.inner_text("#all tr:nth-child(2) button") == results.ablation.top(1)[0]
    page.click("#all th button")
    assert page.inner_text("#all tr:nth-child(2) button") == results.ablation.top()[-1]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_numbers_have_the_digits_that_their_interval_allows(results, page):
    delta, low, high = (
        tuple(np.full(len(row), value) for row in results.ablation.delta)
        for value in (1.7996538, 1.7512, 1.8481)
    )
    ablation = replace(results.ablation, delta=delta, low=low, high=high, beyond_mean=None)
    planted = replace(results, ablation=ablation)
    page.goto(planted.save("out").resolve().as_uri())
    assert "1.80 nats (95% interval 1.75 to 1.85)" in page.inner_text("#lead")
    assert "1.80\n95%: 1.75 to 1.85" in page.inner_text("#panel")


@pytest.mark.parametrize("size", [(1280, 720), (375, 667)])
def test_the_first_screen_has_three_findings_and_the_map(size, results, page):
    twelve = hg.audit(tiny.build("gpt2", num_hidden_layers=12), tiny.token_rows(), draws=1)
    trusted = replace(twelve, ablation=replace(twelve.ablation, sanity=None))
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.goto(trusted.save("out").resolve().as_uri())
    box = page.locator("#map").bounding_box()
    assert page.locator("#lead li").count() == 3 and box["y"] + box["height"] <= size[1]


def test_the_circuit_by_mouse_and_keyboard(speaker, page):
    results = hg.trace(speaker, batches=1, edges=7)
    page.goto(results.save("out").resolve().as_uri())
    assert page.locator("#graph .edge").count() == 30
    assert page.locator("#graph .edge:not(.estimated)").count() == 7
    page.focus("#circuit-size")
    page.keyboard.press("ArrowRight")
    assert page.locator("#graph .edge").count() == 50 and page.inner_text("#n-edges") == "50"
    head = next(edge.source for edge in results.circuit.edges if edge.source[-1].isdigit())
    n_touching = sum(head in (edge.source, edge.target) for edge in results.circuit.edges[:50])
    page.click(f'[data-node="{head}"]')
    assert page.locator("#graph .edge:not(.faded)").count() == n_touching
    assert page.inner_text("#panel h3") == head and head in page.inner_text("#of-node")
    page.keyboard.press("Enter")
    assert page.locator("#graph .faded").count() == 0
    page.click("#panel a")
    assert page.evaluate("document.activeElement.dataset.node") == head
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_passages_stay_text_and_can_be_recoloured(folders, page, capsys):
    results = hg.explain(folders["gpt2"], "L1H2", prompt="the good of the bad and the na")
    explanation = results.explanations["L1H2"]
    words = {"context": HOSTILE[0] + "\x1b[2J", "target": HOSTILE[0], "promotes": HOSTILE}
    first = replace(
        explanation.examples[0], tokens=(HOSTILE[0],) * len(explanation.examples[0].tokens), **words
    )
    results = replace(results, explanations={"L1H2": replace(explanation, examples=(first,))})
    page.goto(results.save("out").resolve().as_uri())
    assert page.locator("img").count() == 0 and HOSTILE[0] in page.inner_text(".passages .acts")
    token, colour = page.locator(".passages .source").first, "e => getComputedStyle(e).background"
    before = token.evaluate(colour)
    page.focus("#colouring")
    page.keyboard.press("ArrowDown")
    assert token.evaluate(colour) != before and page.locator("#passages .pattern tr").count() == 9
    page.locator("summary").last.press("Enter")
    assert page.locator("details[open]").count() == 2
    page.click("#panel a")
    assert page.evaluate("document.activeElement.id") == "passages-L1H2"
    terminal.show(results)
    assert "\x1b" not in capsys.readouterr().out


def test_pages_without_an_ablation_map(folders, page):
    results_by_command = {
        "prune": hg.prune(folders["gpt2"], fraction=0.25)[1],
        "gauge": hg.flip_gauge(folders["gpt2"], draws=1),
        "compare": hg.compare(folders["gpt2"], folders["bert"]),
    }
    for name, results in results_by_command.items():
        page.goto(results.save(name).resolve().as_uri())
        assert page.locator("figure svg").count() >= 1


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
