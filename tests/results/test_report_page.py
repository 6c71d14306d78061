"""The report as a browser shows it."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from stored_runs import HOSTILE, REAL_RUN, facts, kprobe, suite_run, write_run
from support import missing

from lm_eval_kprobe.results.report.page import report_page
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats.standard import EDITED, UNEDITED

A4_WIDTH = 703  # in pixels, less the margins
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
    assert (problems, {url.partition("?")[0] for url in requested}) == ([], {file.as_uri()})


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
    assert texts(page, ".cell:visible") == ["0.900", "0.500", "0.200"] * 2
    page.select_option("#relations select", "u")
    assert texts(page, ".cell:visible") == ["0.100", "1.000", "0.080", "1.000"]


def test_a_real_run_fills_every_section_and_fits_a_phone(open_report):
    page, tasks = open_report(REAL_RUN), read_run(REAL_RUN).tasks
    assert len(texts(page, "h2")) == 8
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
    assert (across, 1 - down) == pytest.approx((es, ns), abs=0.01)

    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach((part) => (part.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("document.querySelector('.board').scrollWidth") < 360


def test_a_real_run_is_told_in_plain_words_with_all_that_a_publisher_must_say(open_report):
    page = open_report(REAL_RUN)
    assert "country P17The city of Osaka lies in ___. → Japan" in texts(page, ".heat th")
    facts_of_the_run = ["81.9M", "float32", "hf", "2026-12-25", "0.1.0", "32, a sample"]
    assert texts(page, ".runs td") == facts_of_the_run
    assert texts(page, ".commands pre")[0].startswith(
        "lm_eval --model hf --model_args pretrained=distilbert/distilgpt2 --tasks kprobex_mini_"
    )


def test_the_page_opens_with_the_index_and_says_who_is_best_at_what(open_report, tmp_path):
    runs = [suite_run(tmp_path / "big", 36, dual=20), suite_run(tmp_path / "small", 24, dual=36)]
    page = open_report(*runs, "--title", "Our <board>")
    assert (page.title(), texts(page, "h1")) == ("Our <board>", ["Our <board>"])
    assert texts(page, ".board tbody tr:first-child b") == [
        "0.600",
        *["0.800"] * 2,
        "0.000",
        "0.800",
    ]
    words = " ".join(page.inner_text("#leaderboard").split())
    assert (
        "big is the best of these models. It gets 60% of the way from guessing to perfect" in words
    )
    assert "Facts big is best." in words
    assert "Robustness small is best." in words
    lama = " ".join(page.inner_text("#task-kprobe_lama_manual").split())
    assert "It scores 0.90, where guessing scores 0.50: 80% of the way" in lama

    big, small = (
        page.locator("#size .point", has_text=name).bounding_box() for name in ("big", "small")
    )
    assert (big["x"] > small["x"], big["y"] < small["y"]) == (True, True)
    assert page.locator(".bar").count() == page.locator(".bar .chance").count() > 50
    bar, mark = (page.locator(f".task {part}").first.bounding_box() for part in (".bar", ".chance"))
    assert (mark["x"] - bar["x"]) / bar["width"] == pytest.approx(0.5, abs=0.02)


def test_the_keyboard_sorts_and_opens_a_family(open_report, tmp_path):
    page = open_report(suite_run(tmp_path / "z", 36), suite_run(tmp_path / "a", 24))
    page.locator("nav a").last.focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert texts(page, ".board tbody th")[0].startswith("a")
    assert page.is_hidden("#task-kprobe_templama")
    page.locator(".leaders a").last.press("Enter")
    assert page.is_visible("#task-kprobe_templama")


def test_the_unedited_model_is_only_the_editors_point_of_reference(tmp_path):
    cases = [replace(o, values={"es": 0.2, "ps": 0.2, "ns": 0.7}) for o in facts(0, 9)]
    base = write_run(tmp_path / "base", {"b": cases}, metrics=UNEDITED, probe="counterfact_base")
    ike = write_run(tmp_path / "ike", {"b": cases}, metrics=EDITED, probe="counterfact_ike")
    assert "<svg" not in report_page([read_run(base)], ["*"])
    both = replace(read_run(base), tasks=read_run(base).tasks | {"i": read_run(ike).tasks["b"]})
    both = replace(both, read_outcomes=lambda _: cases)
    editors = report_page([both], ["*"]).partition('<section id="editors">')[2]
    assert (editors.count("<circle"), editors.count("<rect")) == (1, 1)
    assert "No edit (for reference)" in editors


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
        ".runs tbody th",
        ".commands h3",
        ".prompt",
        "#error-rows td:first-child div",
    ):
        assert set(texts(page, place)) == set(HOSTILE), place
    assert set(texts(page, ".heat tbody small")) == {f"{text} → {text}!" for text in HOSTILE}
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]


def test_back_and_a_link_show_what_the_controls_name(open_report, three_runs):
    page = open_report(*three_runs)
    page.select_option("#relations select", "u")
    page.select_option("#error-model", "b")
    page.fill("#error-search", "subject55")
    link = page.evaluate("location.href")
    for return_to_it in (page.go_back, lambda: page.goto(link)):
        page.goto("about:blank")
        return_to_it()
        assert page.input_value("#relations select") == "u"
        assert texts(page, ".cell:visible") == ["0.100", "1.000", "0.080", "1.000"]
        assert page.input_value("#error-search") == "subject55"
        assert texts(page, "#error-rows td:last-child") == ["Guess55 b"]


def test_errors_mark_the_word_that_differs_and_are_found_by_any_word_shown(open_report, tmp_path):
    sentences = {"gold": "Ice is very cold today.", "prediction": "Ice is not very hot today."}
    first, second = facts(0, 2)
    tasks = {"kprobe_dual_add": [replace(first, **sentences)], "t": [second]}
    page = open_report(write_run(tmp_path / "mine", tasks))
    assert texts(page, "#error-rows mark") == ["cold", "not", "hot"]
    page.fill("#error-search", "word added mine")
    assert texts(page, "#error-count") == ["1 of 1 shown"]


FIND_CUT = """() => [...document.querySelectorAll("html, main *:not(svg *, input, select)")]
    .filter((node) => node.clientWidth && node.scrollWidth > node.clientWidth + 1)
    .filter((node) => !node.closest(".bar"))
    .map((node) => node.outerHTML.slice(0, 120))"""


def test_nothing_is_cut_at_any_width_or_in_print(open_report, tmp_path):
    runs = [
        suite_run(tmp_path / f"{right}", right, without=["kprobe_cats_ca"] * (right == 40))
        for right in (24, 28, 32, 36, 40)
    ]
    labels = [f"--label={run}=a-long-name-without-any-spaces-{run.name}M-Instruct" for run in runs]
    page = open_report(*runs, *labels)
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_WIDTH, "height": 900})
    hidden = """[...document.querySelectorAll("main :is(td, .bar, .task)")]
        .filter((node) => !node.checkVisibility() && node.innerHTML).length"""
    scrolled = """[...document.querySelectorAll(".frame")]
        .filter((node) => node.scrollHeight > node.clientHeight + 1).length"""
    assert [page.evaluate(found) for found in (hidden, scrolled, FIND_CUT)] == [0, 0, []]
    colours = "getComputedStyle(document.querySelector('.bar')).printColorAdjust"
    assert page.evaluate(colours) == "exact"

    page.emulate_media(media="screen")
    page.evaluate("document.querySelectorAll('details').forEach((part) => (part.open = true))")
    for width in (390, 720, 768, 1024, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(FIND_CUT) == [], width


def test_a_link_unfolds_its_target_and_the_menu_follows_the_reader(open_report):
    page = open_report(REAL_RUN)
    page.goto(f"{page.url}#commands")
    page.wait_for_selector("nav [aria-current]:not(:first-child)")
    assert page.locator("nav").bounding_box()["y"] == 0
    page.evaluate("() => { navigator.clipboard.writeText = (text) => (window.copied = text) }")
    page.click(".command button")
    assert [page.evaluate("window.copied")] == texts(page, ".command pre")
