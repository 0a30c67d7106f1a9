"""The pages, as a browser shows them."""

import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from steepest.report.answers import answer
from steepest.report.blocks import Page, Picture
from steepest.report.html import to_html
from steepest.report.study import full_page
from steepest.results import Suite

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def tab(browser):
    """An offline tab, in which any error or any load of something other than a report fails the test."""
    tab, faults = browser.new_page(offline=True, viewport={"width": 1100, "height": 700}), []
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("pageerror", faults.append)
    tab.on("request", lambda request: request.url.endswith("/report.html") or faults.append(request.url))
    yield tab
    tab.close()
    assert not faults


def visit(tab, results):
    tab.goto((results.folder / "report.html").as_uri())


@pytest.mark.parametrize("name", ["winner", "empty", "baseline-failed", "script", "thirty", "hostile"])
def test_a_report_opens_with_its_answer(tab, saved, name):
    visit(tab, results := saved(name))
    assert tab.inner_text(".headline").split()[:2] == answer(results.analysis).headline.split()[:2]
    assert tab.locator(".headline").bounding_box()["y"] < 250
    assert tab.evaluate("document.documentElement.scrollWidth") <= 1100
    assert tab.locator("figure svg").count() == len(list(results.folder.glob("figures/*.svg")))


def test_a_full_report_has_every_figure_and_a_dot_for_each_repeat(tab, saved):
    results = saved("winner")
    visit(tab, results)
    names = [figure.get_attribute("data-name") for figure in tab.locator("[data-name]").all()]
    assert names == ["scores", "gaps", "held-out", "training-loss", "learning-rate", "budget", "costs"]
    dots = tab.eval_on_selector_all(
        "[data-name=scores] path[opacity='0.7']", "dots => dots.map(dot => dot.getBoundingClientRect().x)"
    )
    scores = [score for standing in results.analysis.ranked for score in standing.scores]
    assert np.corrcoef(dots, scores)[0, 1] > 0.9999


@pytest.mark.parametrize("name", ["winner", "adaptive-winner", "hostile"])
def test_a_phone_shows_the_verdict_column_and_the_leaders_mark(tab, saved, name):
    tab.set_viewport_size({"width": 390, "height": 800})
    visit(tab, results := saved(name))
    verdict = tab.locator("td", has_text="winner" if results.verdict.winner else "leader").first
    for box in verdict.bounding_box(), tab.locator("[data-name=scores] svg").first.bounding_box():
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_thirty_optimizers_are_each_named_in_every_figure_with_no_overlap(tab, saved):
    visit(tab, saved("thirty"))
    for figure in tab.locator("[data-name]").all():
        labels = [text for text in figure.locator("text").evaluate_all(BOXES) if text["text"].startswith("optimizer-")]
        assert len({label["text"] for label in labels}) == 30
        assert min(label["height"] for label in labels) >= 11
        for index, one in enumerate(labels):
            assert not any(overlap(one, other) for other in labels[:index])


BOXES = "texts => texts.map(text => ({text: text.textContent, ...text.getBoundingClientRect().toJSON()}))"


def overlap(one, other):
    return all(one[start] < other[end] and other[start] < one[end] for start, end in (("x", "right"), ("y", "bottom")))


def test_a_mean_beyond_the_axis_is_written_out_beside_a_triangle(saved):
    scores = full_page(saved("straggler").analysis).figures[0].spec
    left, _ = scores["encoding"]["x"]["scale"]["domain"]
    assert left > 90
    mark, slow = scores["layer"][-1]["data"]["values"][-1], saved("straggler").analysis.ranked[-1]
    assert (mark["x"], mark["shape"], mark["name"][5:]) == (left, "triangle-left", f"slow: {100 * slow.mean:.4g}")


def test_a_curve_beyond_the_axis_is_named_as_such(tab, saved):
    visit(tab, saved("straggler"))
    assert tab.locator("[data-name=held-out] tspan").all_text_contents() == ["slow", "(beyond the axis)"]


@pytest.mark.parametrize("where", ["page", "notebook", "suite"])
def test_a_strangers_names_are_only_text(tab, saved, hostile_names, tmp_path, where):
    results = saved("hostile")
    if where == "notebook":  # with no content policy to fall back on
        tab.set_content(results._repr_html_())
    elif where == "suite":
        tab.set_content(Suite(dict.fromkeys(hostile_names, results), tmp_path)._repr_html_())
    else:
        visit(tab, results)
    assert tab.title() != "ran"
    assert tab.locator("script, img, a, [onerror]").count() == 0
    assert {name for name in hostile_names if name.isprintable()} <= set(tab.locator("td").all_text_contents())


def test_a_suite_links_to_its_tasks(tab, make_study, results_of, tmp_path):
    results = results_of(make_study(repeats=0, trials=0), "a #1 %20?")
    results.save()
    suite = Suite({"first": results}, tmp_path)
    suite.save()
    visit(tab, suite)
    tab.get_by_role("link", name="first", exact=True).click()
    assert tab.inner_text("h1") == "digits"


def test_a_picture_is_held_in_the_page(tab):
    Image.new("L", (7, 5)).save(png := BytesIO(), "png")
    tab.set_content(to_html(Page("title", "", {"": [Picture("name", png.getvalue(), "caption")]})))
    assert tab.get_by_alt_text("caption").evaluate("image => image.naturalWidth") == 7


def test_the_charts_follow_vega_lites_schema(saved):
    altair = pytest.importorskip("altair")
    for figure in full_page(saved("winner").analysis).figures:
        if figure.name in ("gaps", "learning-rate", "costs"):  # There is one of each kind.
            altair.Root.validate(figure.spec)
