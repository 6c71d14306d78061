"""Records in memory stand in for the file of any option that takes one."""

import json
from pathlib import Path

from probing import ScriptedModel
from squad_files import write_squad

import lm_eval_kprobe as kprobe
from lm_eval_kprobe.api.records import records_as_files
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.running.plan import LoadedTask


def items_of(task, **options):
    with records_as_files(options) as (with_files, _):
        return list(LoadedTask(find_task(task, with_files)).probe.items)


def test_questions_in_memory_give_what_their_file_gives(tmp_path):
    asked = [("Ada lives in Bern.", "Where does Ada live?", "Bern")]
    file = write_squad(tmp_path / "own.json", asked)
    items = items_of("kprobex_squad1", questions=json.loads(file.read_text()))
    assert [item.gold for item in items] == ["Bern"]
    assert items == items_of("kprobex_squad1", questions=file)


class RiddleOptions(kprobe.Options):
    riddles: Path | None = None
    hints: list[dict[str, str]] | None = None


class Riddles(kprobe.Probe):
    options_type = RiddleOptions

    def __init__(self, setup, options, inputs):
        lines = inputs.open("riddles", options.riddles).lines()
        self.items = [kprobe.Item(str(n), "", line, str(options.hints), None) for n, line in lines]
        self.metrics = [kprobe.Metric("acc", headline=True)]

    def score(self, model, items, fit):
        return [item.outcome(values={"acc": 1}) for item in items]


def test_a_plugins_file_option_takes_records_and_its_list_option_stays_a_list(monkeypatch):
    monkeypatch.setattr(PROBES, "_found", {})  # so that this call is the first to meet it
    options = {"riddles": [{"a": "b"}], "hints": [{"c": "d"}]}
    (outcome,) = kprobe.evaluate(ScriptedModel(lambda *_: -1), Riddles, options=options).outcomes
    assert (outcome.question, outcome.gold) == ('{"a": "b"}', "[{'c': 'd'}]")
