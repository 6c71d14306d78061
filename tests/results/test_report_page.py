"""The report as a browser shows it."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from stored_runs import HOSTILE, REAL_RUN, facts, kprobe, write_run
from support import missing

from lm_eval_kprobe.results.runs import read_run

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        missing("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def open_report(browser, tmp_path):
    """Open the report of some runs. It may log no error, and ask for no other file."""
    page, file = browser.new_page(), tmp_path / "report.html"
    problems, requested = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: requested.append(request.url))

    def open_(*runs):
        assert kprobe("report", *runs, "--output", file).code == 0
        page.goto(file.as_uri())
        return page

    yield open_
    page.close()
    assert (problems, requested) == ([], [file.as_uri()])


@pytest.fixture
def three_runs(tmp_path):
    tasks = {
        "b": {"t": facts(90, 100), "u": facts(9, 100)},
        "c": {"t": facts(50, 100)},
        "a": {"t": facts(20, 100), "u": facts(100, 100)},
    }
    return [write_run(tmp_path / model, own) for model, own in tasks.items()]


def texts(page, selector):
    return [text.strip() for text in page.locator(selector).all_text_contents()]


def test_the_leaderboard_sorts(open_report, three_runs):
    page = open_report(*three_runs)
    orders = ["".join(texts(page, ".board tbody th"))]
    for heading in (1, 1, 4, 4, 0):
        page.locator(".board thead button").nth(heading).click()
        orders.append("".join(texts(page, ".board tbody th")))
    # By rank, by name both ways, by a task that c lacks both ways, and by rank again.
    assert orders == ["bca", "abc", "cba", "abc", "bac", "bca"]


def test_the_errors_can_be_searched_filtered_and_paged(open_report, three_runs):
    page = open_report(*three_runs)
    assert texts(page, "#error-count") == ["50 of 171 shown"]
    page.click("#error-more")
    assert page.locator("#error-rows tr").count() == 100

    page.fill("#error-search", "p1 SUBJECT55")
    assert sorted(texts(page, "#error-rows td:last-child")) == ["Guess55 b", "Guess55 c, a"]
    page.select_option("#error-model", label="a")
    assert texts(page, "#error-rows td:last-child") == ["Guess55 a"]
    page.select_option("#error-task", "u")
    assert texts(page, "#error-count") == ["0 of 0 shown"]
    assert page.is_hidden("#error-more")


def test_the_heat_map_shows_the_chosen_task(open_report, three_runs):
    page = open_report(*three_runs)
    assert texts(page, ".cell:visible") == ["90.0", "50.0", "20.0"] * 2
    page.select_option("#relations select", "u")
    assert texts(page, ".cell:visible") == ["10.0", "100.0", "8.0", "100.0"]


def test_a_real_run_fills_every_section_and_fits_a_phone(open_report):
    page, tasks = open_report(REAL_RUN), read_run(REAL_RUN).tasks
    assert len(texts(page, "h2")) == 6
    steps = ["manual", "top 1", "top 3", "top 5", "optimised", "oracle"]
    assert texts(page, ".step > :first-child") == steps
    fits = tasks["kprobex_mini_lama"].fits
    assert texts(page, ".prompt") == [fits[name]["prompts"][0]["prompt"] for name in sorted(fits)]

    es, _, ns, _ = map(float, texts(page, "#editors td.number"))
    grid, point = (
        page.locator(s).first.bounding_box() for s in ("#editors .grid", ".point circle")
    )
    across = (point["x"] + point["width"] / 2 - grid["x"]) / grid["width"]
    down = (point["y"] + point["height"] / 2 - grid["y"]) / grid["height"]
    assert (100 * across, 100 * (1 - down)) == pytest.approx((es, ns), abs=1)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_hostile_text_stays_text(open_report, tmp_path):
    outcomes = [
        replace(outcome, group=text, question=text, gold=f"{text}!", prediction=text)
        for outcome, text in zip(facts(0, len(HOSTILE)), HOSTILE, strict=True)
    ]
    fits = {t: {"prompts": [{"prompt": t, "train_acc": None, "weight": 1}]} for t in HOSTILE}
    page = open_report(
        *(
            write_run(tmp_path / str(number), {"t": outcomes}, model=text, fits=fits)
            for number, text in enumerate(HOSTILE)
        )
    )
    for place in (
        ".board tbody th",
        ".heat tbody small",
        ".prompt",
        "#error-rows td:first-child div",
    ):
        assert set(texts(page, place)) == set(HOSTILE), place
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]
