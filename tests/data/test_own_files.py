"""Every kind of file that users bring, saved in the ways that they save them."""

import csv
import datetime
import gzip
import io
import json
from unicodedata import normalize

import openpyxl
import pyarrow.parquet
import pytest

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.data import inputs, parsing
from lm_eval_kprobe.data.choices import Choice, read_choices, read_pairs
from lm_eval_kprobe.data.edits import Neighbour, read_edits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.prompt_sets import read_prompts
from lm_eval_kprobe.data.triples import read_own_triples

TRICKY = ["NA", "None", "1984", "007", 'Zoë, "the" one; a|b']


def opened(read):
    return lambda path: read(Inputs().open("file", path))


# kind: (reader, header, a row for a text)
KINDS = {
    "facts": (
        lambda path: read_facts(path, Inputs(), None),
        ["subject", "object"],
        lambda text: [f"of {text}", text],
    ),
    "prompts": (
        lambda path: read_prompts(path, Inputs()),
        ["relation", "prompt"],
        lambda text: [text, f"[X] {text} [Y]."],
    ),
    "triples": (
        opened(lambda file: read_own_triples(file, None)),
        ["head", "tail", "relation", "label"],
        lambda text: [text, text, "IsA", "0"],
    ),
    "choices": (opened(read_choices), ["right", "wrong"], lambda text: [text, "no"]),
    "pairs": (
        opened(read_pairs),
        ["right", "wrong", "dual_right", "dual_wrong"],
        lambda text: [text, "b", "c", text],
    ),
    "edits": (
        opened(read_edits),
        ["prompt", "target_new", "ground_truth"],
        lambda text: ["It is", text, text],
    ),
}


def text(rows, delimiter=",", end="\n"):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(rows)
    return out.getvalue()


def objects(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects(rows)), out := io.BytesIO())
    return out.getvalue()


SAVED_AS = {
    "bom.csv": lambda rows: text(rows).encode("utf-8-sig"),
    "utf16.txt": lambda rows: text(rows, "\t", "\r\n").encode("utf-16"),
    "semicolons.csv": lambda rows: text(rows, ";", "\r\n").encode(),
    "old-mac.tsv": lambda rows: text(rows, "\t", "\r").encode(),
    "titled.csv": lambda rows: text(
        [["Our data, 2026"], [], rows[0], ["", ""], *rows[1:]]
    ).encode(),
    "headers.csv": lambda rows: text(
        [[f" {name.title().replace('_', ' ')}" for name in rows[0]], *rows[1:]]
    ).encode(),
    "joined.csv": lambda rows: text([*rows[:2], rows[0], *rows[2:]]).encode(),
    "mac-typed.csv": lambda rows: normalize("NFD", text(rows).replace(" one", "\xa0one")).encode(),
    "zipped.csv.gz": lambda rows: gzip.compress(text(rows).encode()),
    "array.json": lambda rows: json.dumps(objects(rows)).replace('"1984"', "1984").encode(),
    "lines.jsonl": lambda rows: "\n".join(map(json.dumps, objects(rows))).encode(),
    "table.parquet": parquet,
    "book.xlsx": lambda rows: workbook(
        [["Notes"]], [["Title"], *([1984 if c == "1984" else c for c in row] for row in rows)]
    ),
}


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_saving_gives_the_clean_file_s_result(save, kind):
    read, header, row = KINDS[kind]
    rows = [header, *map(row, TRICKY)]
    clean = read(save("clean.csv", text(rows)))
    assert all(value in repr(clean) for value in TRICKY)
    for name, content in SAVED_AS.items():
        assert read(save(name, content(rows))) == clean, name


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_names_the_file_the_line_and_the_cause(save, kind):
    read, header, row = KINDS[kind]
    with pytest.raises(KprobeError, match=r"ansi\.csv, line \d: not UTF-8"):
        read(save("ansi.csv", text([header, row("Zoë")]).encode("cp1252")))
    with pytest.raises(KprobeError, match=rf"gap\.csv, line 3: field '{header[1]}' is empty"):
        read(save("gap.csv", text([header, row("a"), [row("b")[0], "", *row("b")[2:]]])))
    with pytest.raises(KprobeError, match="holds no records"):
        read(save("empty.csv", text([header])))


def facts(path, seed=None):
    return read_facts(path, Inputs(), seed)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "who,what\nA,B\n",
            "line 1: found no 'subject' .* columns who, what",
        ),
        ("a.csv", "subject,object\nParis, Texas,USA\n", "line 2: 3 cells for 2 columns"),
        ("a.csv", "subject,object,Object\nA,B,C\n", "two columns are called 'object'"),
        ("a.csv", "subject,object,split\nA,B,test\nC,D,\n", "line 3: field 'split' is empty"),
        ("a.csv", "subject,object,split\nA,B,tset\n", "'split' should be 'train', 'dev' or 'test'"),
        ("a.csv", "subject,object,split\nA,B,train\n", "no record has the split 'test'"),
        ("a.csv", "subject,object,relation\nA,B,r\nC,D,\n", "line 3: field 'relation' is empty"),
        ("a.csv", "subject,object,relation\nA,B,born\nC,D,Born\n", "but elsewhere"),
        ("a.csv", "subject,object\nA\0,B\n", "no control characters"),
        ("a.csv", "subject,object,notes\nApple, Inc.,USA,\n", "line 2: 4 cells for 3 columns"),
        ("a.csv", "subject,object\nA,['B' 'C']\n", "where several are allowed, a JSON list"),
        ("a.csv", "Drug,object,sentence\nA,B,[X] hits [Y]", "'subject' is missing, and the text"),
        ("a.jsonl", '{"sub": "A", "obj": "B", "alias": {"en": "C"}}', "'alias' holds.*'alias.en'"),
        (
            "a.json",
            '{\n"facts": [{"subject": "A"}]}',
            "no 'object' among the columns facts.subject",
        ),
        ("a.jsonl", '{"subject": "A"}', "line 1: found no 'object' among the columns subject"),
        ("a.csv", 'subject,object\nA,"B\nC,D\n', "line 2: the row has broken quotes"),
        ("a.tsv", 'subject\tobject\nA\t"B\nC\tD\n', "line 2: the row has broken quotes"),
        ("a.xlsx", "not a workbook", "cannot be read as a workbook"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "x" * (parsing.MAX_LINE_CHARACTERS + 1), "line 1 holds more than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_of_facts_names_the_cause(save, name, content, message):
    with pytest.raises(KprobeError, match=message):
        facts(save(name, content))


def test_a_cell_that_a_spreadsheet_made_a_date_of_is_refused(save):
    content = workbook([["subject", "object"], ["A", datetime.date(2020, 3, 1)]])
    with pytest.raises(KprobeError, match="row 2: field 'object' is a date"):
        facts(save("a.xlsx", content))


def test_what_else_a_workbook_holds_is_named(save, logged):
    facts(save("a.xlsx", workbook([["Notes"]], [["Title"], ["sub", "obj"], ["A", "B", "C"]])))
    for ignored in ("every sheet but", "the rows above the header", "the columns one without a"):
        assert f"ignoring {ignored}" in logged.text


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_over_the_size_limit_is_refused_even_if_zipped(save, monkeypatch, pack):
    for module in (inputs, parsing):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 1000)
    with pytest.raises(KprobeError, match="more than the limit"):
        facts(save("big.csv", pack(b"subject,object\n" + b"a,b\n" * 1000)))


def test_names_are_read_where_a_record_also_has_ids(save):
    row = {
        "sub": "/m/01",
        "obj": "/m/02",
        "sub_label": "Ada",
        "obj_label": "London",
        "pred": "born",
    }
    (fact,) = facts(save("re.jsonl", json.dumps(row)))["born"].test
    assert (fact.subject, fact.object) == ("Ada", "London")
    export = "subject,subjectLabel,relation,relationLabel,object,objectLabel\nQ1,Ada,P1,in,Q2,Bath"
    (fact,) = facts(save("query.csv", export))["P1"].test
    assert (fact.subject, fact.object) == ("Ada", "Bath")


def test_a_folder_s_paths_name_relations_and_splits(save):
    flat = save("flat/P1.jsonl", '{"sub": "A", "obj": "B"}').parent
    assert list(facts(flat)) == ["P1"]
    save("by_split/train/P3.csv", "sub,obj\nC,D\nA,B")
    by_split = facts(save("by_split/test/P3.csv", "sub,obj\nA,B").parent.parent, seed=0)["P3"]
    assert [fact.subject for fact in by_split.train] == ["C"]
    save("nested/P2/train.csv", "sub,obj\nC,D")
    nested = facts(save("nested/P2/test.csv", "sub,obj\nA,B").parent.parent)["P2"]
    assert ([f.subject for f in nested.test], [f.subject for f in nested.train]) == (["A"], ["C"])


def test_a_seed_halves_the_subjects_whatever_the_file_s_order(save):
    rows = [[f"s{number // 2}", f"o{number}"] for number in range(40)]
    path = save("a.csv", text([["subject", "object"], *rows]))
    (whole,), (one,), (other,) = (facts(path, seed).values() for seed in (None, 0, 1))
    assert (len(whole.test), len(one.test), len(one.train)) == (40, 20, 20)
    assert not {fact.subject for fact in one.test} & {fact.subject for fact in one.train}
    assert one.answer_list == whole.answer_list
    assert one.test != other.test
    backwards = facts(save("b.csv", text([["subject", "object"], *rows[::-1]])), 0)
    assert set(backwards["facts"].test) == set(one.test)


def test_prompts_one_to_a_line_apply_to_all_relations(save):
    prompts = read_prompts(save("p.txt", "[X], born in [Y].\n\n[Y] has [X].\n"), Inputs())
    assert [prompt.text for prompt in prompts.of("any")] == ["[X], born in [Y].", "[Y] has [X]."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "[X] in [Y].\n[X] is here.", r"p\.txt, line 2: field 'prompt' should hold \[X\]"),
        ("p.txt", "P1\t[X] in [Y].", "line 1: holds a tab"),
        ("p.jsonl", '{"format_version": 2, "prompt": "[X] in [Y]"}', "needs a newer"),
    ],
)
def test_a_bad_prompt_names_the_cause(save, name, content, message):
    with pytest.raises(KprobeError, match=message):
        read_prompts(save(name, content), Inputs())


def test_choices_take_more_wrong_sentences_or_a_list_with_a_label(save):
    read = KINDS["choices"][0]
    assert read(save("a.csv", "right,wrong,wrong2\na,b,c\nd,e,")) == [
        Choice(("a", "b", "c"), 0),
        Choice(("d", "e"), 0),
    ]
    assert read(save("a.jsonl", '{"sentences": ["a", "b"], "label": 1}')) == [Choice(("a", "b"), 1)]
    with pytest.raises(KprobeError, match="line 1: field 'label' is 2; expected 0 to 1"):
        read(save("a.txt", "2\x01a\x01b"))


@pytest.mark.parametrize(
    "fields",
    [
        {"ground_truth": "oak", "rephrase_prompt": "P", "locality_prompt": "N"}
        | {"locality_ground_truth": "elm"},
        {"ground_truth": "oak", "rephrase": "P"}
        | {"locality": {"Any": [{"prompt": "N", "ground_truth": [["elm", "Ulmus"]]}]}},
        {"answers": ["oak"], "rephrase": "P", "loc": "N", "loc_ans": "elm"},
    ],
)
def test_flat_edits_give_each_neighbour_its_own_answer(save, fields):
    row = {"prompt": "The desk is of", "target_new": "ash"} | fields
    (record,) = KINDS["edits"][0](save("e.json", json.dumps([row]))).records
    assert (record.old, record.new, record.paraphrases) == ("oak", "ash", ("P",))
    assert record.neighbours == (Neighbour("N", "elm"),)


def test_flat_edits_pair_listed_neighbours_with_their_answers_and_fill_slots(save):
    row = {
        "subject": "Ohio",
        "prompt": "{}, like Ohio, has",
        "ground_truth": "a",
        "target_new": "b",
    }
    row |= {
        "rephrase": "{} owns",
        "locality_prompt": ["M", "N"],
        "locality_ground_truth": ["c", "d"],
    }
    (record,) = KINDS["edits"][0](save("e.json", json.dumps(row, indent=1))).records
    assert (record.prompt, *record.paraphrases) == ("Ohio, like Ohio, has", "Ohio owns")
    assert record.neighbours == (Neighbour("M", "c"), Neighbour("N", "d"))
