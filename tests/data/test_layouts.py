"""Files in other people's layouts: quotes, other names, several values, and bad records."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.cli.arguments import file_options
from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.choices import Choice, read_choices
from lm_eval_kprobe.data.edits import Neighbour, read_edits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.prompt_sets import read_prompts
from lm_eval_kprobe.data.tables import Layout, RecordReader
from lm_eval_kprobe.data.triples import read_own_triples

CASES = Path(__file__).parent / "cases"
DRUGS = {"subject": "Drug", "object": "Target"}


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


def divided(path, inputs=None, **layout):
    (facts,) = read_facts(CASES / path, inputs or Inputs(), None, Layout(**layout)).values()
    return facts


def pairs(path, **layout):
    return [(fact.subject, fact.object) for fact in divided(path, **layout).test]


def opened(path, inputs=None):
    return (inputs or Inputs()).open("file", CASES / path)


class Cells(BaseModel):
    first: str
    second: str
    third: str


cells = st.text("ab 𝔘é\"',;|\t\n\\", max_size=6).map(lambda text: text.lstrip(" "))


@settings(max_examples=300)
@given(
    st.lists(st.tuples(cells, cells, cells).filter(lambda row: "".join(row).strip()), min_size=1),
    st.sampled_from("\t,;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_the_csv_module_writes_is_read_back_equal(rows, mark, quoting, end, encoding):
    writer = csv.writer(out := io.StringIO(), delimiter=mark, quoting=quoting, lineterminator=end)
    writer.writerows([Cells.model_fields, *rows])
    file = InputFile("table", out.getvalue().encode(encoding))
    read = [row for _, row in RecordReader(file, Cells)]
    assert [(row.first, row.second, row.third) for row in read] == rows


def test_a_quoted_line_break_stays_in_its_cell():
    assert pairs("linebreak-facts.tsv") == [("Acme", "Berlin,\nGermany"), ("Nordwind", "Oslo")]
    assert pairs("notes-break.csv") == [("Acme", "Berlin"), ("Nordwind", "Oslo")]


def test_quotes_that_no_spreadsheet_wrote_are_text(save):
    path = save("a.tsv", 'subject\tobject\n"Weird Al" Yankovic\t12" vinyl\nx\t"a" or "b"\n')
    assert pairs(path) == [('"Weird Al" Yankovic', '12" vinyl'), ("x", '"a" or "b"')]
    assert pairs(save("a.tsv", 'subject\tobject\n "Weird" Al\t "a" ')) == [('"Weird" Al', "a")]


def test_two_stray_quotes_that_swallow_a_row_are_pointed_out(save, logged):
    assert len(pairs(save("a.csv", 'subject,object\na,"b\nc,d"\n'))) == 1
    assert "a quote joins lines 2 to 3 into one row" in logged.text


def test_a_short_row_is_refused_with_its_line():
    with pytest.raises(KprobeError, match=r"short-row\.csv, line 2: 3 cells for 4 columns"):
        pairs("short-row.csv")


def test_a_row_may_end_early_if_the_required_columns_come_first(save, logged):
    assert pairs(save("a.csv", "subject,object,notes\na,b\nc,d,e")) == [("a", "b"), ("c", "d")]
    assert "its last columns count as empty" in logged.text
    assert choices(save("a.csv", "right,wrong,wrong2\na,b\nc,d,e")) == [("a", "b"), ("c", "d", "e")]
    triples = read_own_triples(opened(save("a.csv", "IsA,a,b,1\nIsA,c,d")), None)
    assert [triple.is_true for triple in triples] == [True, None]


def test_a_spreadsheet_s_quotes_around_a_prompt_are_not_scored(save):
    def texts(path):
        return [prompt.text for prompt in read_prompts(path, Inputs()).of("any")]

    assert texts(CASES / "quoted-prompts.txt") == ["[X], a firm, is in [Y].", "[X] is in [Y]."]
    assert texts(save("p.txt", '"[X]" is by "[Y]"')) == ['"[X]" is by "[Y]"']
    assert texts(save("p.txt", '"[X], by [Y]" ')) == ["[X], by [Y]"]


def test_markup_in_a_prompt_gets_a_warning(logged):
    read_prompts(CASES / "quoted-prompts.txt", Inputs())
    assert not logged.text
    read_prompts(CASES / "markup-prompt.txt", Inputs())
    assert "hold markup, such as [né;X-Gender=MASC|née;X-Gender=FEM]" in logged.text


def test_every_wrong_sentence_is_used():
    assert read_choices(opened("third-choice.jsonl")) == [Choice(("a", "b", "c"), 0)]
    assert read_choices(opened("wrong-and-wrong1.csv")) == [Choice(("a", "b", "c", "d"), 0)]


def choices(path, **layout):
    return [choice.sentences for choice in read_choices(opened(path), Layout(**layout))]


@pytest.mark.parametrize(
    ("read", "name", "found", "first"),
    [
        (pairs, "other-names.tsv", "id, subj, prop, obj", ("France", "Paris")),
        (pairs, "drugs.csv", "Drug, Target, Aliases", ("imatinib", "BCR-ABL")),
        (
            choices,
            "good-sentence.jsonl",
            "good_sentence, bad_sentence",
            ("Dogs bark.", "Dogs barks."),
        ),
    ],
)
def test_the_mapping_that_the_message_shows_reads_the_file(read, name, found, first):
    with pytest.raises(KprobeError, match=f"among the columns {found}\\.") as raised:
        read(name)
    mapping = json.loads(re.search(r"\{.*\}", str(raised.value))[0])
    assert read(name, columns=mapping)[0] == first


def test_a_mapping_beats_the_usual_names_and_can_switch_one_off(save):
    path = save("a.csv", "subject,object,relation\na,b,r1\nc,d,r2")
    mapping = {"subject": "object", "object": "subject", "relation": None}
    assert pairs(path, columns=mapping) == [("b", "a"), ("d", "c")]


def test_a_mapping_may_join_columns(save):
    path = save("a.csv", "A,B,C\nyes,no,never")
    assert choices(path, columns={"right": "a", "wrong": ["C", "B"]}) == [("yes", "never", "no")]


def test_dotted_paths_reach_into_objects_and_lists(save, logged):
    record = {"drug": {"name": "a", "id": 7}, "hits": [{"gene": "b"}, {"gene": "c"}], "x.y": "d"}
    path = save("a.jsonl", [record])
    with pytest.raises(KprobeError, match=r"columns drug\.name, drug\.id, hits\.gene, x\.y\."):
        pairs(path)
    every = pairs(path, columns={"subject": "drug.name", "object": "hits.gene"})
    assert every == [("a", "b"), ("a", "c")]
    assert "ignoring the columns drug.id, x.y." in logged.text
    assert pairs(path, columns={"subject": "x.y", "object": "hits.1.gene"}) == [("d", "c")]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"Drug": "subject"}, "has the key 'drug'. Its keys are fields"),
        (DRUGS | {"relation": "Kind"}, "no column 'kind', which the option `columns` names"),
        (DRUGS | {"subject": "Drugs"}, 'found no \'subject\'.*"subject": "Drug"'),
    ],
)
def test_a_mistake_in_the_mapping_is_named(mapping, message):
    with pytest.raises(KprobeError, match=message):
        pairs("drugs.csv", columns=mapping)


def test_what_is_ignored_is_named_once_for_a_whole_folder(save, logged):
    for name in ("P1.jsonl", "P2.jsonl"):
        path = save(name, [{"sub": "a", "obj": "b"}, {"sub": "c", "obj": "d", "note": "e"}] * 2)
    read_facts(path.parent, Inputs(), None)
    assert logged.text.count("ignoring") == logged.text.count("ignoring the columns note.") == 1


def test_several_objects_read_alike_as_lists_rows_or_one_cell(save):
    expected = [("quinine", "Malaria"), ("quinine", "Cramp"), ("insulin", "Diabetes")]
    assert pairs("multi.jsonl") == expected
    for cell in ['["Malaria","Cramp"]', "['Malaria', 'Cramp']", "Malaria / Cramp /"]:
        path = save("a.tsv", f"subject\tobject\nquinine\t{cell}\ninsulin\tDiabetes")
        assert pairs(path, separator="/") == expected


def test_a_cell_that_looks_like_several_is_split_or_pointed_out(logged):
    assert pairs("multi-bars.csv", separator="||")[:2] == [
        ("aspirin", "Fever"),
        ("aspirin", "Pain"),
    ]
    assert "separator" not in logged.text
    assert pairs("multi-bars.csv")[0] == ("aspirin", "Fever || Pain")
    assert 'set the option `separator` to "||"' in logged.text


def test_commas_and_line_breaks_in_a_name_are_pointed_out_once_each(save, logged):
    path = save("a.csv", 'subject,object\ns,"a, b"\nt,"c\nd"\nu,"e, f"')
    pairs(path)
    assert re.findall('`separator` to (".*")', logged.text) == ['","', r'"\n"']
    typed = file_options(None, r"\n", None)
    assert pairs(path, separator=typed.separator)[1:3] == [("t", "c"), ("t", "d")]


def test_a_row_that_is_repeated_for_another_alias_is_one_fact(save):
    facts = divided(save("a.csv", "subject,object,alias\ns,a,a1\ns,a,a2\nt,b,"))
    assert ([f.subject for f in facts.test], facts.aliases) == (["s", "t"], {"a": ("a1", "a2")})


def test_a_blank_alias_is_none(save):
    path = save("a.jsonl", [{"subject": "s", "object": "a", "aliases": ["", "a1"]}])
    assert divided(path).aliases == {"a": ("a1",)}


def test_aliases_belong_to_their_object():
    assert divided("drugs.csv", columns=DRUGS, separator=";").aliases == {
        "BCR-ABL": ("BCR::ABL1",),
        "KIT": ("CD117", "c-KIT"),
        "cyclooxygenase": ("COX",),
        "thrombin": ("factor IIa",),
    }


def test_aliases_of_several_objects_must_say_whose_they_are(save):
    fact = {"subject": "s", "object": ["a", "b"]}
    path = save("a.jsonl", [fact | {"aliases": [["a1", "a2"], []]}])
    assert divided(path).aliases == {"a": ("a1", "a2")}
    with pytest.raises(KprobeError, match="could belong to any of the objects"):
        divided(save("a.jsonl", [fact | {"aliases": ["a1", "b1"]}]))


def test_an_alias_that_names_two_candidates_is_dropped_and_counted(save):
    path = save("a.csv", "subject,object,aliases\ns,a,a;b;both;own\nt,b,both")
    assert divided(path, inputs := Inputs(), separator=";").aliases == {"a": ("own",)}
    assert inputs.counts() == {"aliases_dropped": 3}


def asked(path, **layout):
    facts = divided(path, **layout).test
    return [fact.prompt and fact.prompt.question(fact.subject) for fact in facts]


def test_a_fact_may_have_its_own_sentence_or_question(save):
    assert asked("own-sentences.jsonl") == ["A clear sky is ___.", "Cows give ___."]
    path = save("a.csv", "Question,Answer\nWho wrote Emma?,Austen\nEmma is by ____!,Austen")
    assert asked(path) == ["Q: Who wrote Emma? A: ___.", "Emma is by ___!"]
    path = save("a.csv", "subject,object,sentence\nEmma,Austen,[X] is by [Y].\nIt,King,")
    assert asked(path) == ["Emma is by ___.", None]


def test_a_published_prompt_wins_over_a_column_of_questions_unless_that_is_mapped(save, logged):
    path = save("a.csv", "subject,object,relation,question\nAda,London,P19,Where?")
    assert asked(path) == [None]
    assert "ignoring the questions" in logged.text
    assert asked(path, columns={"question": "question"}) == ["Q: Where? A: ___."]


def test_a_sentence_whose_subject_follows_the_gap_is_known_as_such(save):
    rows = ["The ___ of Rome.", "___ is old.", "Rome lies in ___, as Rome does."]
    path = save("a.tsv", "subject\tobject\tsentence\n" + "\n".join(f"Rome\tx\t{r}" for r in rows))
    assert [fact.prompt.subject_first for fact in divided(path).test] == [False, False, True]


def test_sentences_that_only_quote_a_source_are_not_asked(save, logged):
    assert asked(save("a.csv", "subject,object,sentence\na,b,a is b.")) == [None]
    assert "ignoring the facts' sentences" in logged.text
    quoted = {"sub": "a", "obj": "b", "masked_sentences": ["a is [MASK]."], "evidences": []}
    assert asked(save("a.jsonl", [quoted])) == [None]
    assert "ignoring the columns masked_sentences, evidences" in logged.text


@pytest.mark.parametrize("sentences", [("a is ___", "c is d"), ("c is d", "a is ___")])
def test_a_sentence_without_a_gap_among_others_is_refused(save, sentences):
    path = save("a.jsonl", [{"sub": "a", "obj": "b", "sentence": text} for text in sentences])
    line = sentences.index("c is d") + 1
    with pytest.raises(KprobeError, match=f"line {line}: field 'sentence' should hold one gap"):
        divided(path)


def test_a_fact_may_have_its_own_wrong_answers(save):
    path = save("a.csv", "subject,object,wrong1,wrong2\ns,a,b,c\nt,d,d,e\nu,f,,")
    assert [fact.wrong for fact in divided(path).test] == [("b", "c"), ("e",), ()]


def test_a_record_s_list_of_rewrites_gives_a_case_each(save):
    (record,) = read_edits(opened("rewrite-list.json")).records
    assert (record.id, record.prompt, record.old, record.new) == (
        *("1", "Lyon lies in"),
        *("France", "Japan"),
    )
    (case,) = json.loads((CASES / "rewrite-list.json").read_text())
    case["requested_rewrite"].append(case["requested_rewrite"][0] | {"subject": "Nice"})
    records = read_edits(opened(save("a.jsonl", [case]))).records
    assert [(r.id, r.subject) for r in records] == [("1", "Lyon"), ("1#2", "Nice")]


def test_without_an_old_answer_only_neighbours_with_their_own_are_kept(save, logged):
    edit = {"prompt": "p", "target": "new", "neighbours": "m", "portability": {"Any": []}}
    path = save("a.jsonl", [edit | {"locality": [{"loc": "n", "loc_ans": "own"}]}])
    (record,) = read_edits(opened(path, inputs := Inputs()), Layout()).records
    assert (record.old, record.new, record.neighbours) == ("", "new", (Neighbour("n", "own"),))
    assert inputs.counts() == {"neighbours_without_answer": 1}
    assert "ignoring the columns portability." in logged.text


BAD_FACTS = {
    "a.csv": "subject,object\na,b\nc\nd,\ne,f",
    "a.jsonl": '{"sub":"a","obj":"b"}\n{"sub":\n{"sub":"d"}\n{"sub":"e","obj":"f"}',
}


@pytest.mark.parametrize("name", BAD_FACTS)
def test_bad_records_are_left_out_only_as_far_as_allowed(save, logged, name):
    path = save(name, BAD_FACTS[name])
    for allowed in (0, 1):
        with pytest.raises(KprobeError, match=f"`max_bad_records` to {allowed + 1} or more"):
            divided(path, max_bad_records=allowed)
    facts = divided(path, inputs := Inputs(), max_bad_records=2)
    assert [fact.subject for fact in facts.test] == ["a", "e"]
    assert inputs.counts() == {"bad_records": 2}
    assert logged.text.count("Left out: ") == 2


def test_a_triple_of_an_unknown_relation_is_a_bad_record_too(save):
    file = opened(save("a.csv", "IsA,cat,pet\nLikes,cat,milk"))
    (triple,) = read_own_triples(file, {"IsA"}, layout=Layout(max_bad_records=1))
    assert triple.tail == "pet"


def test_an_open_quote_is_never_left_out_since_it_swallows_other_rows(save):
    with pytest.raises(KprobeError, match="line 3: the row has broken quotes"):
        divided(save("a.csv", 'subject,object\na,b\nc,"d\ne,f'), max_bad_records=9)


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("capitals.csv", True),
        ("own-sentences.jsonl", False),
        ("yfirst-prompt.txt", True),
        ("quoted-prompts.txt", False),
        ("right,wrong,wrong2\na,b,c", True),
        ("right,wrong,wrong1\na,b,c", False),
        ("linebreak-facts.tsv", False),
        ("subject,object,alias\na,b,b", True),
        ("subject,object,relation,question\na,b,P19,Where?", True),
        ("prompt,old,new,rephrase\na,b,c,d", True),
        ("prompt,old,new,queries\na,b,c,d", False),
    ],
)
def test_only_a_file_that_the_first_release_misread_is_signed_anew(save, name, same):
    inputs, path = Inputs(), save("a.csv", name) if "\n" in name else CASES / name
    if name.startswith("right,"):
        read_choices(inputs.open("choices", path))
    elif name.startswith("prompt,"):
        read_edits(inputs.open("edits", path))
    else:
        (read_prompts if "prompt" in name else divided)(path, inputs)
    assert ([*inputs.hashes().values()] == [digest([opened(path).sha256])]) == same
