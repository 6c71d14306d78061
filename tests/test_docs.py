import math
import re
import shutil

import pytest
import tiny
from support import ROOT

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.probes.registry import PROBES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_worked_example_of_a_probe_runs(published, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    blocks, names = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)), {}
    exec(blocks["python"], names)
    monkeypatch.setitem(PROBES, "lead", names["Lead"])
    shutil.copy(ROOT / "tasks" / "_probe_yaml", tmp_path)
    (tmp_path / "cats").mkdir()
    (task := tmp_path / "cats" / "kprobex_lead.yaml").write_text(blocks["yaml"])

    lm = tiny.lm("gpt2")
    leads, choices = (evaluate(lm, name, limit=9) for name in (str(task), "kprobe_cats_ca"))
    assert [o.values["lead"] > 0 for o in leads.outcomes] == [
        o.values["acc"] for o in choices.outcomes
    ]
    assert math.isfinite(leads.metrics["lead"].stderr)
