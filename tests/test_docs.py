import json
import re
import shutil
from itertools import pairwise

import pytest
from manual import PAGES, blocks, missing_lines, run, sessions, shown_exit_code, words
from probing import pretrained
from support import ROOT, on_request
from typer.main import get_command

from lm_eval_kprobe.cli import app
from lm_eval_kprobe.harness.catalog import find_tasks

QUICK_PYTHON = ("python-api.md", "statistics.md")
NEED_PUBLISHED_DATA = ("editing.md", "results.md")
NEED_MORE_MODELS = ("models.md", "ranking.md", "reading.md", "running.md")
WITH_COMMANDS = [p for p in PAGES if p.name in QUICK_PYTHON or "console" in dict(blocks(p))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["sums", "imagine"])
def test_the_docs_show_the_example_plugin_as_it_is(name):
    source = (ROOT / "examples" / "plugin" / "kprobe_example" / f"{name}.py").read_text()
    assert source in (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_page_opens_with_an_example(page):
    assert "```" in page.read_text("utf-8").partition("\n## ")[0]


def pages_with_commands(*, needing_data):
    chosen = [page for page in WITH_COMMANDS if (page.name in NEED_PUBLISHED_DATA) == needing_data]
    marked = [on_request(page) if page.name in NEED_MORE_MODELS else page for page in chosen]
    return pytest.mark.parametrize("page", marked, ids=lambda page: page.name)


@pytest.fixture
def _beside_the_examples(tmp_path, monkeypatch):
    pretrained("distilbert/distilgpt2")  # skips where no model can be downloaded
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")


@pytest.mark.slow
@pytest.mark.usefixtures("_beside_the_examples")
@pages_with_commands(needing_data=False)
def test_the_quick_commands_print_what_the_docs_show(page, capsys):
    assert_prints_what_it_shows(page, capsys)


@pytest.mark.slow
@pytest.mark.reference  # test_reference.py always checks a value of these families
@pytest.mark.usefixtures("published", "_beside_the_examples")
@pages_with_commands(needing_data=True)
def test_the_quick_commands_on_published_data_print_what_the_docs_show(page, capsys):
    assert_prints_what_it_shows(page, capsys)


def assert_prints_what_it_shows(page, capsys):
    variables = {}
    for language, text in blocks(page):
        if language == "console":
            for command, shown in sessions(text):
                slack = 0.05 if "bfloat16" in command else 0.02  # CPUs round it differently
                printed = run(command, shown_exit_code(shown))
                assert missing_lines(shown, printed, slack) == [], printed
        elif page.name in QUICK_PYTHON and language == "python":
            exec(text, variables)
        elif page.name in QUICK_PYTHON and language == "text":
            assert missing_lines(text, printed := capsys.readouterr().out) == [], printed


def slow_commands(program):
    scripts = (text for page in PAGES for language, text in blocks(page) if language == "sh")
    lines = (
        line
        for script in scripts
        for line in re.findall(rf"^{program} (?:.*\\\n)*.*", script, re.MULTILINE)
    )
    return [words(line)[1:] for line in lines]


def test_the_slow_commands_name_tasks_options_and_flags_that_exist():
    runs = slow_commands("lm_eval")
    assert len(runs) > 10
    for arguments in runs:
        flags = dict(pairwise(arguments))
        options = json.loads(flags.get("--metadata", "{}")).get("kprobe", {})
        tasks = [name for name in flags["--tasks"].split(",") if name.startswith("kprobe")]
        if tasks and options.get("editor") != "imagine":  # that one is the example plugin's
            taken = {name for task in find_tasks(tasks, options) for name in task.accepted}
            assert options.keys() <= taken
    for name, *arguments in slow_commands("kprobe"):
        known = {flag for option in get_command(app).commands[name].params for flag in option.opts}
        assert {word for word in arguments if word.startswith("-")} <= known
