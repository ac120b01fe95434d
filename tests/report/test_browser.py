"""The page as a reader meets it in Chromium, on a wide screen and on a phone."""

import io
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image

import headgauge as hg
from headgauge.report import terminal

WIDE, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 664}
on_both_screens = pytest.mark.parametrize(
    "page", [WIDE, PHONE], indirect=True, ids=["wide", "phone"]
)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("no Chromium here")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, request):
    size = getattr(request, "param", WIDE)
    page, faults = browser.new_page(viewport=size), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    local = ("file:", "data:", "blob:")
    page.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the function that gives the address of some results' page. Each is drawn once."""
    addresses = {}

    def address(results):
        if results not in addresses:
            addresses[results] = results.save(tmp_path_factory.mktemp("page")).as_uri()
        return addresses[results]

    return address


@pytest.fixture(scope="module")
def twelve():
    """An audit of twelve layers, in which nine heads are given out as induction heads."""
    audit = hg.audit(tiny.build("gpt2", num_hidden_layers=12), tiny.token_rows(), draws=1)
    roles = replace(audit.roles, induction=tuple(f"L{layer}H1" for layer in range(2, 11)))
    ablation = replace(audit.ablation, sanity=None)
    return replace(audit, ablation=ablation, roles=roles, role_evidence=None)


@pytest.fixture(scope="module")
def traced(speaker):
    results = hg.trace(speaker, batches=1, edges=7, steps=8)
    return replace(results, circuit=replace(results.circuit, gap_low=0.5, gap_high=1.0))


@pytest.fixture(scope="module")
def explained(folders):
    return hg.explain(folders["gpt2"], "L1H2,L2H0", prompt="the good of the bad and the na")


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("steps"), tiny.build("gpt2")
    for step in (10, 20, 40):
        model.transformer.h[2].attn.c_proj.weight.data *= 1.5
        torch.save(model.state_dict(), folder / f"step-{step}.pt")
    return hg.track(model, str(folder / "*.pt"), tiny.token_rows(), skip_probe=True)


@pytest.fixture(scope="module")
def unmoved(folders):
    return hg.compare(folders["gpt2"], hg.regauge(folders["gpt2"])[0])


@pytest.fixture(scope="module")
def pruned(folders):
    return hg.prune(folders["gpt2"], fraction=0.25)[1]


def leave_and_come_back(page):
    """Yields after Back, after a reload, and after the address was opened anew."""
    address = page.url
    Path("elsewhere.html").write_text("<link rel='icon' href='data:,'>Elsewhere")
    elsewhere = Path("elsewhere.html").resolve().as_uri()
    page.goto(elsewhere)
    page.go_back()
    yield
    page.reload()
    yield
    page.goto(elsewhere)
    page.goto(address)
    yield


def is_in_view(page, selector):
    """Says whether the element is in the window, and nothing lies over its middle."""
    return page.locator(selector).first.evaluate("""node => {
        const { x, y, width, height, bottom } = node.getBoundingClientRect();
        const onTop = document.elementFromPoint(x + width / 2, y + height / 2);
        return y >= 0 && bottom <= innerHeight + 1 && node.contains(onTop);
    }""")


def style(page, selector, name):
    return page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).first.click()
    return Path(download.value.path()).read_bytes()


def open_part(page, title):
    page.locator("#contents").get_by_text(title, exact=True).click()


def test_users_text_stays_text(results, hostile, saved, page):
    page.goto(saved(results))
    assert hostile[0] in page.inner_text("h1") and page.locator("img").count() == 0
    open_part(page, "Data")
    assert page.locator("#seen mark").all_inner_texts() == ["<b>Paris", "Rome"]
    for shown in (f"{hostile[0]} as text pair", "<i>idx", "Next-token prediction: <u>"):
        assert shown in page.inner_text("#seen")
    picture = ElementTree.fromstring(downloaded(page, "Save the pattern as SVG"))
    assert hostile[0] in "".join(picture.itertext())
    page.goto(f"{saved(results)}#head={hostile[0]}&measure=%&find={hostile[0]}&at=<&edges=-1")
    page.reload()
    assert page.input_value("#measure") == "beyond_mean.delta" and page.locator("img").count() == 0


def test_the_map_and_the_table_by_mouse_and_keyboard(results, saved, page):
    page.goto(f"{saved(results)}#measure=delta")
    page.click('[data-head="L1H2"]')
    shown = page.inner_text("#chosen b")
    assert f"{results.ablation.delta[1][2]:z.{len(shown.partition('.')[2])}f}" == shown
    assert " L1H2" in page.locator("#panel code").first.inner_text()
    assert page.locator("#panel .pattern td").count() == results.pattern_examples[1].weights[2].size
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#chosen h3") == "L2H2"
    open_part(page, "Table")
    assert page.inner_text("#all tbody button") == results.ablation.top(1)[0]
    page.click("#all th button")
    assert page.inner_text("#all tbody button") == results.ablation.top()[-1]


def test_numbers_have_the_digits_that_their_interval_allows(results, saved, page):
    delta, low, high = (
        tuple(np.full(len(row), value) for row in results.ablation.delta)
        for value in (1.7996538, 1.7512, 1.8481)
    )
    ablation = replace(results.ablation, delta=delta, low=low, high=high, beyond_mean=None)
    page.goto(saved(replace(results, ablation=ablation, gauge=None, geometry=None, probes=None)))
    assert "1.80 nats (95% interval 1.75 to 1.85)" in page.inner_text("#lead")
    assert "Damage 1.80 95%: 1.75 to 1.85" in page.inner_text("#chosen")


@on_both_screens
def test_the_first_screen_has_three_findings_and_the_map_and_the_rest_is_short(twelve, saved, page):
    page.goto(saved(twelve))
    assert page.locator("#lead li").count() == 3 and is_in_view(page, '[data-head="L11H3"]')
    assert page.locator(".findings p:visible").count() <= 4
    assert page.locator("#table-jobs td:visible").first.inner_text() == "Induction head"
    assert page.locator("details[open]").count() == 0


@on_both_screens
def test_the_view_survives_back_reload_and_being_sent(twelve, saved, page):
    page.goto(saved(twelve))
    page.select_option("#measure", "ov_rank")
    page.click('[data-head="L3H2"]')
    page.select_option("#theme", "dark")
    page.click("#weights summary")
    page.wait_for_url("**toggled=weights*")
    rank = f"{twelve.geometry.ov_rank[3][2]:.2f}"
    for _ in leave_and_come_back(page):
        assert page.input_value("#measure") == "ov_rank"
        assert page.get_attribute('[aria-pressed="true"]', "title") == f"L3H2: {rank}"
        assert page.inner_text("#chosen").split()[0] == "L3H2" and rank in page.inner_text(
            "#chosen"
        )
        assert page.is_visible("#weights figure") and style(page, "html", "colorScheme") == "dark"


@on_both_screens
def test_back_returns_from_a_jump_within_the_page(twelve, saved, page):
    page.goto(f"{saved(twelve)}#head=L3H2")
    page.locator("#table-jobs").get_by_text("L4H1").click()
    assert page.inner_text("#chosen h3") == "L4H1" and is_in_view(page, '[data-head="L4H1"]')
    page.go_back()
    page.locator("#chosen h3", has_text="L3H2").wait_for()
    assert page.get_attribute('[aria-pressed="true"]', "data-head") == "L3H2"


@on_both_screens
def test_the_map_a_pattern_a_chart_and_the_table_can_be_saved(twelve, saved, page):
    page.goto(f"{saved(twelve)}#head=L3H2&measure=ov_rank&toggled=numbers.weights&theme=dark")
    picture = ElementTree.fromstring(downloaded(page, "Save the map as SVG"))
    squares = picture.findall("{*}rect")
    assert "Rank of the OV circuit" in "".join(picture.itertext()) and len(squares) > 48
    page.select_option("#theme", "light")
    on_page = style(page, '[data-head="L0H0"]', "backgroundColor")
    assert squares[1].get("style").startswith(f"fill:{on_page}")
    for what in ("map", "pattern", "chart"):
        pixels = np.array(Image.open(io.BytesIO(downloaded(page, f"Save the {what} as PNG"))))
        assert min(pixels.shape[:2]) > 500 and pixels.mean() > 150 > pixels[..., :3].min()
    table = pd.read_csv(io.BytesIO(downloaded(page, "Save the whole table")))
    expected = pd.read_csv(Path(saved(twelve).removeprefix("file://")).with_name("heads.csv"))
    pd.testing.assert_frame_equal(table, expected, rtol=1e-6, check_dtype=False)


@on_both_screens
def test_a_chosen_head_and_its_measure_are_in_view(twelve, saved, page):
    page.goto(f"{saved(twelve)}#measure=pattern.sink")
    for head in ("L0H0", "L11H3"):
        page.click(f'[data-head="{head}"]')
        assert page.inner_text("#chosen").split()[:3] == [head, "Sink", "attention"]
        assert is_in_view(page, "#chosen h3") and is_in_view(page, "#chosen b")
    assert style(page, "#panel", "overflowY") == "visible"


@on_both_screens
def test_a_head_is_found_in_a_step_or_two(twelve, saved, page):
    page.goto(saved(twelve))
    for text, n_heads in (("induction", 9), ("l1", 4), ("L1, 3.2", 5), ("nosuch", 0), ("l7h3", 1)):
        page.fill("#find", text)
        assert page.locator("#map button:not(.not-found)").count() == n_heads
        assert page.locator("#all tbody tr").count() == n_heads
    page.press("#find", "Enter")
    assert page.inner_text("#chosen h3") == "L7H3" and is_in_view(page, '[data-head="L7H3"]')
    page.fill("#find", "induction")
    page.locator("#suggestions").get_by_text("L9H1").click()
    assert page.inner_text("#chosen h3") == "L9H1"


@on_both_screens
def test_short_lists_open_and_the_table_keeps_its_headings(twelve, saved, page):
    page.goto(saved(twelve))
    assert "L10H1" not in page.locator("#lead li").nth(1).inner_text()
    page.locator("#lead").get_by_text("and 3 more").click()
    assert "L7H1, L8H1, L9H1, L10H1 are induction heads" in page.inner_text("#lead")
    open_part(page, "Damage")
    assert page.inner_text("#table-heads tbody tr:nth-child(6)") == "… 38 more"
    page.click("#table-heads [data-ranked-by]")
    assert page.locator("#all tbody button").all_inner_texts() == twelve.ablation.top()
    assert (
        page.locator("#numbers .scroll").evaluate("box => (box.scrollBy(0, 300), box.scrollTop)")
        > 0
    )
    assert is_in_view(page, "#all th")


@on_both_screens
def test_gauge_marks_are_explained_and_safe_measures_called_safe(twelve, saved, page):
    page.goto(saved(twelve))
    assert page.is_hidden("#gauge-remark")
    for measure, words in (
        ("output_norm", "says little about what the model does"),
        ("ov_rank", "safe from any gauge within a head"),
        ("mean_output_overlap", "safe: no gauge"),
    ):
        page.select_option("#measure", measure)
        remark, option = page.inner_text("#gauge-remark"), page.inner_text("#measure :checked")
        assert words in remark and "keeps the model's function" in remark
        assert ("⚠" in option) == (measure == "output_norm")


@on_both_screens
def test_the_theme_follows_the_system(twelve, saved, page):
    def brightness(selector, name):
        return np.mean([int(n) for n in style(page, selector, name)[4:-1].split(",")])

    page.goto(f"{saved(twelve)}#toggled=weights")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for paper in (
            brightness("body", "backgroundColor"),
            brightness("#weights svg path", "fill"),
        ):
            assert (paper < 50) == (scheme == "dark")
            assert abs(brightness("#weights svg text", "fill") - paper) > 150


@on_both_screens
def test_the_circuit_gives_the_figure_of_what_is_drawn(traced, saved, page):
    page.goto(saved(traced))
    assert page.inner_text("#n-edges") == str(traced.circuit.n_main_edges)
    page.goto(f"{saved(traced)}#edges=50")
    for point in traced.circuit.faithfulness[3:5]:
        n_folded = int(page.inner_text("#n-small").split()[0])
        assert page.locator("#graph .edge").count() == point.n_edges - n_folded < point.n_edges
        assert f"recovers {point.recovered:z.0%}" in page.inner_text("#recovery")
        assert f"{point.kl:.2f} nats" in page.inner_text("#recovery")
        page.press("#circuit-size", "ArrowRight")
    page.check("#draw-small")
    for _ in leave_and_come_back(page):
        assert page.input_value("#circuit-size") == "5" and page.inner_text("#n-edges") == "100"
        assert page.locator("#graph .edge").count() == 100 and page.is_checked("#draw-small")
    assert page.locator("#graph .edge:not(.estimated)").count() == 7
    picture = ElementTree.fromstring(downloaded(page, "Save the circuit as SVG"))
    assert len(picture.findall(".//{*}path")) == 100 and "of 100" in "".join(picture.itertext())


@on_both_screens
def test_a_head_is_drawn_with_its_role_and_position_and_edges_are_untangled(traced, saved, page):
    page.goto(f"{saved(traced)}#edges=200")
    _, role, position = page.locator('[data-node="L1H0"] text:not(.input)').all_text_contents()
    assert role.startswith(("feeds", "writes", "against"))
    assert position.startswith(f"at {abs(traced.circuit.by_position[1][0]).argmax()} ")
    # Three chains, whose lower ends are given in the opposite order.
    places = page.evaluate("""() => {
        const parts = [..."abcCBA"].map((name, i) => ({ name, depth: i < 3 ? 1 : 0, height: 20 }));
        const link = (target) => ({ source: target.toUpperCase(), target, weight: 1 });
        const links = [..."abc"].map(link);
        return [...layOut(parts, links, 300).nodes].map(([name, node]) => [name, node.x]);
    }""")
    x = dict(places)
    assert all(x[name] == x[name.upper()] for name in "abc") and len(set(x.values())) == 3


@on_both_screens
def test_a_part_with_only_small_edges_is_folded_away_until_it_is_asked_for(traced, saved, page):
    path = [("embed", "L0H0", "v"), ("L0H0", "output", None)]
    aside = [("embed", "L1H1", "v"), ("L1H1", "output", None)]
    edges = tuple(
        replace(traced.circuit.edges[-1], source=source, target=target, input=role, estimate=size)
        for some, size in ((path, 100.0), (aside, 1e-9))
        for source, target, role in some
    )
    curve = (replace(traced.circuit.faithfulness[0], n_edges=4),)
    circuit = replace(traced.circuit, edges=edges, faithfulness=curve)
    page.goto(saved(replace(traced, circuit=circuit)))
    assert set(page.locator("#graph .name").all_text_contents()) == {"embed", "L0H0", "output"}
    assert page.inner_text("#n-small") == "2 small edges and 1 further part"
    page.click('[data-head="L1H1"]')
    page.click("#next-steps button")
    assert page.evaluate("document.activeElement.dataset.node") == "L1H1"
    assert page.locator("#graph .edge").count() == 4


@on_both_screens
def test_a_node_lists_all_its_edges_in_two_lists(traced, saved, page):
    page.goto(f"{saved(traced)}#edges=200&small=drawn")
    edges = traced.circuit.edges[:200]
    page.click('[data-node="L1H0"]')
    counts = [sum(getattr(edge, end) == "L1H0" for edge in edges) for end in ("target", "source")]
    assert [items.locator("li").count() for items in page.locator("#of-node ol").all()] == counts
    assert page.locator("#graph .edge:not(.faded)").count() == sum(counts) > 12
    assert page.inner_text("#chosen h3") == "L1H0"
    page.keyboard.press("Enter")
    assert page.locator("#graph .faded").count() == 0
    page.click("#next-steps button")
    assert page.evaluate("document.activeElement.dataset.node") == "L1H0"


@on_both_screens
def test_any_head_is_followed_through_training_in_any_measure(tracked, saved, page):
    page.goto(saved(tracked))
    colours = set()
    for head, layer, number, measure in (("L2H1", 2, 1, "output_norm"), ("L0H3", 0, 3, "delta")):
        page.select_option("#measure", measure)
        page.click(f'[data-head="{head}"]')
        shown = page.locator("#course .dot title").all_text_contents()
        expected = [at_step[layer][number] for at_step in tracked.series.measures[measure]]
        assert [float(text.split(": ")[1]) for text in shown] == pytest.approx(expected, rel=1e-5)
        assert shown[2].startswith("Step 40") and head in page.text_content("#course .title")
        colours.add(style(page, "#course .own", "stroke"))
    assert len(colours) == 1 and page.locator("#course .other").count() == 12


@on_both_screens
def test_rounding_error_is_not_painted_as_movement(unmoved, saved, page):
    page.goto(saved(unmoved))
    assert 0 < max(match.ov_distance for match in unmoved.comparison.matches) < 1e-4
    fills = page.locator("#map button").evaluate_all("all => all.map(e => e.style.background)")
    assert set(fills) == {"var(--shade-9)"} and "within noise" in page.inner_text("#chosen")
    assert page.locator("#legend span").all_inner_texts() == ["0", "0.3", "0.7", "1"]


@on_both_screens
def test_a_pruning_page_has_one_speed_up(pruned, saved, page):
    page.goto(saved(pruned))
    row = page.locator("#table-pruning tr", has_text="Latency").inner_text()
    before, after = (float(word) for word in row.split() if word[0].isdigit())
    stated = float(page.inner_text("#lead").split("A forward pass is ")[1].split()[0])
    assert (
        (before - 0.05) / (after + 0.05) - 0.005
        <= stated
        <= (before + 0.05) / (after - 0.05) + 0.005
    )
    assert page.locator("#map button", has_text="×").count() == 3


@on_both_screens
def test_an_explain_page_names_each_head_and_keeps_its_colouring(explained, saved, page):
    page.goto(saved(explained))
    for finding in page.locator("#lead li, .findings p").all_text_contents():
        assert ("L1H2" in finding) != ("L2H0" in finding)
    before = style(page, ".passages .source", "background")
    page.select_option("#colouring", "attention")
    for _ in leave_and_come_back(page):
        assert page.input_value("#colouring") == "attention"
        assert style(page, ".passages .source", "background") != before
    assert page.locator("#passages .pattern tr").count() == 2 * 9
    page.click("#next-steps button")
    assert page.evaluate("document.activeElement.id") == "passages-L1H2"


def test_passages_stay_text(explained, hostile, saved, page, capsys):
    explanation = explained.explanations["L1H2"]
    words = {"context": hostile[0] + "\x1b[2J", "target": hostile[0], "promotes": hostile}
    tokens = (hostile[0],) * len(explanation.examples[0].tokens)
    first = replace(explanation.examples[0], tokens=tokens, **words)
    results = replace(explained, explanations={"L1H2": replace(explanation, examples=(first,))})
    page.goto(saved(results))
    assert page.locator("img").count() == 0 and hostile[0] in page.inner_text(".passages .acts")
    terminal.show(results)
    assert "\x1b" not in capsys.readouterr().out


def test_a_page_without_a_map(folders, saved, page):
    page.goto(saved(hg.flip_gauge(folders["gpt2"], draws=1)))
    assert page.locator("figure svg:visible").count() == 2 and page.locator("#find").count() == 0


def test_in_a_notebook_the_page_keeps_to_its_frame(unmoved, page):
    Path("notebook.html").write_text(
        f"<link rel='icon' href='data:,'>{unmoved._repr_html_()}", "utf-8"
    )
    page.goto(Path("notebook.html").resolve().as_uri())
    frame = page.frame_locator("iframe")
    frame.locator("#contents").get_by_text("Table").click()
    frame.locator("#all").get_by_text("L1H2").click()
    assert frame.locator("#chosen h3").inner_text() == "L1H2" and "#" not in page.url
