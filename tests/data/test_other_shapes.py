"""Files and frames as other programs shape them, and what the reader says that it understood."""

import csv
import json
import re
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.api.records import records_as_files
from lm_eval_kprobe.data import rows
from lm_eval_kprobe.data.choices import read_choices
from lm_eval_kprobe.data.edits import read_edits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.squad import Answer, Question, read_questions
from lm_eval_kprobe.data.tables import Layout
from lm_eval_kprobe.data.triples import read_own_triples

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


def opened(path):
    return Inputs().open("file", CASES / path)


def facts(path, **columns):
    (found,) = read_facts(CASES / path, Inputs(), None, Layout(columns)).values()
    return found


def objects(path, **columns):
    return [fact.object for fact in facts(path, **columns).test]


def edits(path):
    return read_edits(opened(path), Layout()).records


def choices(path, **columns):
    return [choice.sentences for choice in read_choices(opened(path), Layout(columns))]


def advised(read, path):
    with pytest.raises(KprobeError, match="Map them") as raised:
        read(path)
    return json.loads(re.search(r"\{.*\}", str(raised.value))[0])


def test_the_log_names_the_column_of_each_field(logged):
    edits("answers-not-old.json")
    assert "reading prompt from 'prompt', new from 'target', old from 'answers'." in logged.text


def test_a_folder_s_columns_are_logged_once_and_shipped_files_never(save, logged):
    read_edits(Inputs().mini("edits.jsonl"))
    for name in ("P1.csv", "P2.csv"):
        path = save(name, "Head,Tail\na,b")
    read_facts(path.parent, Inputs(), None)
    assert re.findall("reading (.*)", logged.text) == ["subject from 'Head', object from 'Tail'."]


def test_an_id_is_never_guessed():
    assert advised(edits, "guess-id.jsonl") == {"new": "answer"}


@pytest.mark.parametrize(
    ("read", "header", "guess"),
    [
        (edits, "id,question,para_question,answer,sub_answer", {"new": "COLUMN"}),
        (edits, "Unnamed: 0,question,row_id", {"new": "COLUMN"}),
        (facts, "metadata,problem,answer", {"subject": "COLUMN"}),
        (facts, "subject,notes", {"object": "COLUMN"}),
        (facts, "subject,title,project", {"object": "COLUMN"}),
        (facts, "subject_id,object,city,year", {"subject": "COLUMN"}),
        (facts, "Subjects,objcet,a,b", {"subject": "Subjects", "object": "objcet"}),
        (facts, "No,Country,Capital", {"subject": "Country", "object": "Capital"}),
    ],
)
def test_a_column_is_guessed_only_by_its_name_or_as_the_only_one_left(save, read, header, guess):
    assert advised(read, save("a.csv", f"{header}\n{re.sub('[^,]+', '7', header)}")) == guess


@pytest.mark.parametrize("title", ["", "Heat\n", "Heat,,,\nof 2024,,,\n\n", "By,Ada,,\n"])
def test_the_header_is_found_though_pandas_leaves_its_first_cell_blank(save, title):
    path = save("a.csv", title + (CASES / "index-column.csv").read_text())
    with pytest.raises(KprobeError, match=r"among the columns likelier, other, kind\."):
        choices(path)
    assert choices(path, right="likelier", wrong="other")[0] == ("Ice is cold.", "Ice is hot.")


def test_pandas_header_is_not_taken_for_a_triple_without_one(save):
    with pytest.raises(KprobeError, match=r"line 1: .* among the columns kind, from, to\."):
        read_own_triples(opened(save("a.csv", ",kind,from,to\n0,IsA,cat,pet")), None)


@pytest.mark.parametrize("start", ["", "Data."])
def test_records_under_one_key_can_be_mapped(start, logged):
    paths = {"object": f"{start}Answer.Value", "aliases": f"{start}Answer.Aliases"}
    found = facts("wrapped-records.json", **paths)
    assert [fact.object for fact in found.test] == ["Arle", "Orla Finch"]
    assert found.aliases == {"Arle": ("River Arle",), "Orla Finch": ("Finch",)}
    assert "ignoring Version beside the list 'Data'" in logged.text


def test_a_field_that_holds_fields_is_answered_with_a_path():
    with pytest.raises(KprobeError, match=r"record 1: .* Value, Aliases, .*'Answer\.Value'"):
        facts("wrapped-records.json")


@pytest.mark.parametrize("indent", [None, 2])
def test_wrapped_records_need_no_mapping_if_their_names_are_known(save, monkeypatch, indent):
    monkeypatch.setattr(rows, "MAX_LINE_CHARACTERS", 10)
    records = [{"subject": "s", "object": word} for word in "ab"]
    whole = {"by": [{"name": "Ada"}], "facts": records}
    assert objects(save("a.json", json.dumps(whole, indent=indent))) == ["a", "b"]


def test_the_advised_paths_read_wrapped_records(save):
    path = save("a.json", {"rows": [{"id": 1, "Land": "Peru", "City": "Lima"}] * 2})
    assert objects(path, **advised(facts, path)) == ["Lima", "Lima"]


def test_a_wrapped_list_is_found_though_its_first_record_is_incomplete(save):
    path = save("a.json", {"facts": [{"subject": "s"}, {"subject": "s", "object": "a"}]})
    with pytest.raises(KprobeError, match="record 1: field 'object' is missing or empty"):
        facts(path)


def test_of_several_lists_of_records_the_user_chooses(save):
    path = save("a.json", {key: [{"subject": "s", "object": key}] for key in ("old", "new")})
    with pytest.raises(KprobeError, match="lists of records, under old, new"):
        facts(path)
    assert objects(path, object="new.object") == ["new"]


def test_one_record_with_a_list_of_objects_stays_one_record(save):
    path = save("a.json", {"subject": "s", "hits": [{"gene": "a"}, {"gene": "b"}]})
    assert [(f.subject, f.object) for f in facts(path, object="hits.gene").test] == [
        ("s", "a"),
        ("s", "b"),
    ]


def flat_squad():
    records = list(map(json.loads, (CASES / "flat-squad.jsonl").read_text().splitlines()))
    return [*records, records[0] | {"id": "3", "answers": {"text": [], "answer_start": []}}]


@pytest.mark.parametrize("form", ["lines", "list", "wrapped", "parquet", "frame"])
def test_squad_is_read_as_the_datasets_library_saves_it(tmp_path, form):
    records, path = flat_squad(), tmp_path / "questions"
    if form == "parquet":
        pd.DataFrame(records).to_parquet(path)
    elif form == "frame":
        with records_as_files({"questions": pd.DataFrame(records)}) as (options, _):
            path.write_bytes(options["questions"].read_bytes())
    elif form == "lines":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        path.write_text(json.dumps(records if form == "list" else {"data": records}))
    first, second, third = read_questions(opened(path))
    answer = Answer(text="1931", answer_start=20)
    assert first == Question("1", "When did it shut?", "The forge closed in 1931.", (answer,))
    assert (second.answers[0].text, third.answers) == ("1890", ())


def test_a_sheet_of_questions_has_plain_answers_and_no_printed_ones(tmp_path):
    sheet = b"id,context,question,answer\n1,It shut in 1931.,When?,1931\n2,It shut.,Why?,\n"
    read = read_questions(InputFile("a.csv", sheet))
    assert [question.answers for question in read] == [(Answer(text="1931"),), ()]
    pd.DataFrame(flat_squad()).to_csv(path := tmp_path / "a.csv", quoting=csv.QUOTE_ALL)
    with pytest.raises(KprobeError, match="line 2: field 'answers' should be text or a JSON list"):
        read_questions(opened(path))


def objects_in_memory(records):
    with records_as_files({"facts": records}) as (options, _):
        return objects(options["facts"])


@pytest.mark.parametrize(
    "kind", ["float16", "float32", "float64", "Float32", "float32[pyarrow]", "category"]
)
def test_a_number_in_a_frame_has_the_digits_that_pandas_shows(kind):
    numbers = pd.Series([1.1, 1867], dtype="float32" if kind == "category" else kind).astype(kind)
    frame = pd.DataFrame({"subject": ["a", "b"], "object": numbers})
    assert objects_in_memory(frame) == ["1.1", "1867"]


def test_so_has_one_in_an_array_or_a_dict():
    values = (np.float32(1.1), np.array([2.2], dtype="float32"), np.int8(3))
    assert objects_in_memory([{"subject": "a", "object": v} for v in values]) == ["1.1", "2.2", "3"]


@pytest.mark.parametrize(
    "value", [pd.Timestamp("2024-05-01"), date(2024, 5, 1), np.datetime64("2024-05-01", "ns"), b"x"]
)
@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_a_value_that_is_no_text_matters_only_in_a_column_that_is_used(form, value, logged):
    assert objects_in_memory(form([{"subject": "a", "object": "b", "seen": value}])) == ["b"]
    assert "ignoring the columns seen." in logged.text
    with pytest.raises(KprobeError, match=r"record 1: field 'Answer' holds a .* Turn it into text"):
        objects_in_memory(form([{"subject": "a", "Answer": value}]))


@pytest.mark.parametrize("gap", [np.nan, None, pd.NA])
@pytest.mark.parametrize("row", [0, 1])
def test_a_missing_value_is_named_by_its_row(gap, row):
    frame = pd.DataFrame({"subject": ["a", "b"], "object": ["c", "d"], "other": 1}, dtype=object)
    frame.loc[row, "object"] = gap
    message = f"^the given facts, record {row + 1}: field 'object' is missing or empty"
    with pytest.raises(KprobeError, match=message):
        objects_in_memory(frame)
