import json
import shlex
from dataclasses import replace

import pytest
from stored_runs import facts, write_run

from lm_eval_kprobe.results.report.entries import read_report_data
from lm_eval_kprobe.results.report.page import report_page
from lm_eval_kprobe.results.report.provenance import provenance
from lm_eval_kprobe.results.store import Launch, read_run


@pytest.fixture
def run(tmp_path):
    own = {"own_files": {"facts": "/home/me/it's.csv"}, "inputs": {"cats": "", "facts": ""}}
    options = {"k": 4, "t": {"facts": "/home/me/it's.csv"}}
    return read_run(write_run(tmp_path / "m", {"t": facts(3, 9)}, run_options=options, **own))


def flags(run):
    (command,) = provenance(*read_report_data([run], ["*"]).entries).commands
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
