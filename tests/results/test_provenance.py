import html
import json
import re
import shlex
from dataclasses import replace

import manual
import pytest
from stored_runs import facts, kprobe, unpadded, write_run

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.results.report.entries import read_report_data
from lm_eval_kprobe.results.report.page import report_page
from lm_eval_kprobe.results.report.provenance import provenance
from lm_eval_kprobe.results.store import Launch, read_run

LAUNCH = Launch(model="hf", model_args="pretrained=base")


@pytest.fixture
def run(tmp_path):
    own = {"own_files": {"facts": "/home/me/it's.csv"}, "inputs": {"cats": "", "facts": ""}}
    options = {"k": 4, "t": {"facts": "/home/me/it's.csv"}}
    return read_run(write_run(tmp_path / "m", {"t": facts(3, 9)}, run_options=options, **own))


def described(run, tasks="*"):
    return provenance(*read_report_data([run], [tasks]).entries)


def flags(run, tasks="*"):
    (command,) = described(run, tasks).commands
    _, *words, _ = shlex.split(command)
    return dict(zip(words[::2], words[1::2], strict=True))


def test_the_command_has_the_run_s_backend_limit_and_options(run):
    found = flags(replace(run, launch=Launch(model="vllm", model_args="pretrained=m", limit=9)))
    assert (found["--model"], found["--model_args"], found["--limit"]) == (
        "vllm",
        "pretrained=m",
        "9",
    )
    assert json.loads(found["--metadata"]) == {"kprobe": {"k": 4, "t": {"facts": "it's.csv"}}}


def test_a_page_to_publish_holds_no_key_address_or_folder(run):
    private = dict.fromkeys(["api_key", "auth_token", "token", "base_url", "header"], "PRIVATE")
    launch = Launch(model="x", model_args={"tokenizer": "t", "add_bos_token": True, **private})
    page = report_page([replace(run, launch=launch)], ["*"])
    assert "tokenizer=t,add_bos_token=True,api_key=..." in page
    assert [text for text in ("PRIVATE", "/home/me") if text in page] == []


def test_the_page_names_the_licences_of_the_data_in_use(run):
    page = report_page([run], ["*"])
    assert ("GPL-3.0" in page, "CC BY-NC" in page) == (True, False)


def test_a_key_is_hidden_at_any_depth_and_in_a_helper_model_s_name(run):
    launch = Launch(model="x", model_args={"model": "m", "client_kwargs": {"api_key": "PRIVATE"}})
    run.tasks["t"].run_options = {
        "judge": "anthropic-chat:model=j,base_url=http://PRIVATE/v1,api_key=PRIVATE"
    }
    found = flags(replace(run, launch=launch))
    assert json.loads(found["--model_args"]) == {"model": "m", "client_kwargs": {"api_key": "..."}}
    assert json.loads(found["--metadata"])["kprobe"]["judge"].endswith(
        "model=j,base_url=...,api_key=..."
    )
    assert "PRIVATE" not in report_page([replace(run, launch=launch)], ["*"])


def test_the_options_of_tasks_that_are_left_out_are_left_out_too(tmp_path):
    options = {"edits": "/home/me/my edits.json", "pll": "original", "edit": {"k": 4}}
    tasks = {"dual": facts(3, 9), "edit": facts(3, 9)}
    run = replace(read_run(write_run(tmp_path, tasks, run_options=options)), launch=LAUNCH)
    run.tasks["edit"].own_files = {"edits": options["edits"]}
    assert json.loads(flags(run, "dual")["--metadata"]) == {"kprobe": {"pll": "original"}}
    assert "/home/me" not in report_page([run], ["dual"])


def test_an_adapter_s_command_loads_the_adapter(tmp_path):
    source = {"backend": "kprobe", "arguments": {"pretrained": "base", "peft": "ours/lora"}}
    run = read_run(write_run(tmp_path, {"t": facts(3, 9)}, source=source))
    assert flags(run)["--model_args"] == "pretrained=base,peft=ours/lora"


def test_a_checkpoint_in_memory_has_a_note_and_no_command(tmp_path):
    folder = write_run(tmp_path, {"t": facts(3, 9)}, model="gpt2", training={"run": "r", "step": 3})
    page = report_page([read_run(folder)], ["*"])
    assert ("No command repeats this run" in page, "--model_args" in page) == (True, False)


def test_every_format_has_the_settings_and_a_licence_row_for_the_user_s_file(run):
    assert '<th scope="row">it&#39;s.csv</th>' in report_page([run], ["*"])
    text = unpadded(kprobe("report", run.file, "--format", "markdown").out)
    assert "| it's.csv | Your own file | not recorded | unknown |" in text
    assert "m: 9 items, lm-eval-kprobe 0, date 2026-01-01." in text
    found = kprobe("report", run.file, "--format", "json").json
    assert [terms["licence"] for terms in found["licences"]] == ["GPL-3.0", "not recorded"]
    assert found["runs"][0]["date"] == "2026-01-01"


def test_the_command_on_the_page_gives_the_run_s_scores(tiny_checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"pll": "original"}
    first = evaluate(tiny_checkpoints["masked"], "kprobex_mini_dual", limit=5, options=options)
    page = report_page([read_run(first.save("first"))], ["*"])
    (command,) = re.findall("<pre>(.*)</pre>", page)
    manual.run(f"{html.unescape(command)} --device cpu")
    before, after = (read_run(tmp_path / folder) for folder in ("first", "runs"))
    scores = [
        {(o.id, name): value for o in run.outcomes(*run.tasks) for name, value in o.values.items()}
        for run in (before, after)
    ]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
