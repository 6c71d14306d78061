"""Limits that hold, and work and memory that grow with the file and no faster."""

import json
import tracemalloc

import pytest
from growth import steps, write_relations

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.data import parsing, rows, tables
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import round_robin
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.prompt_sets import read_prompts, write_prompts


def test_ten_times_the_relations_take_at_most_twelve_times_the_work(tmp_path):
    def read(count):
        facts, prompts = write_relations(tmp_path, count)
        relations, given = read_facts(facts, Inputs(), 0), read_prompts(prompts, Inputs())
        assert all(len(given.of(name)) == 1 for name in relations)
        assert write_prompts(tmp_path / "all.jsonl", given, given.entries) == 0
        round_robin(facts.test for facts in relations.values())

    read(1)
    assert steps(lambda: read(1000)) < 12 * steps(lambda: read(100))


def test_memory_follows_what_is_kept(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("subject,object\n" + "".join(f"s{n},o{n % 9}\n" for n in range(5000)))
    tracemalloc.start()
    read_facts(path, Inputs(), None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000 * 300


def test_a_full_sheet_of_empty_rows_is_within_the_limit_of_lines():
    sheet = parsing.InputFile("a.csv", b"subject,object\n" + b",\n" * (1_048_576 - 1))
    assert next(sheet.lines()) == (1, "subject,object")


FACT = {"subject": "a", "object": "b"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("subject,object\n" + "a,b\n" * 11, "11 lines"),
        ("subject,object\r" + "a,b\r" * 11, "10 records"),
        (json.dumps([FACT] * 11), "10 records"),
        (json.dumps(FACT | {"object": list("abcdefghijk")}), "10 records"),
        (json.dumps([FACT | {"notes": "x" * 1000}]), "JSON that is not JSON Lines"),
        (json.dumps(FACT | {"object": "x" * 1000}), "text in the columns that are used"),
    ],
    ids=range(6),
)
def test_a_file_over_a_limit_is_refused(tmp_path, monkeypatch, content, message):
    for module in (parsing, rows, tables):
        monkeypatch.setattr(module, "MAX_RECORDS", 10)
        monkeypatch.setattr(module, "MAX_LINES", 11, raising=False)
        monkeypatch.setattr(module, "MAX_HELD_BYTES", 1000, raising=False)
    (tmp_path / "facts").write_bytes(content.encode())
    with pytest.raises(KprobeError, match=f"more than the limit of .*{message}"):
        read_facts(tmp_path / "facts", Inputs(), None)
