import csv
import gzip
import io
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.data.choices import read_choices, read_pairs
from lm_eval_kprobe.data.edits import read_edits, read_wrong_relations
from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.data.ordering import interleave_groups, unique_ids
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.rows import as_csv
from lm_eval_kprobe.data.text import tidy
from lm_eval_kprobe.data.triples import Triple, read_own_triples
from lm_eval_kprobe.editors.cases import without_lead_ins

words = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8).map(tidy)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


def record(case_id=0, **rewrite):
    return {
        "case_id": case_id,
        "requested_rewrite": {
            "prompt": "{} lies in",
            "relation_id": "P17",
            "subject": "Nîmes",
            "target_true": {"str": "France"},
            "target_new": {"str": "Peru"},
        }
        | rewrite,
        "paraphrase_prompts": ["It rained. The town of Nîmes lies in", "Hello. Nîmes, a part of"],
        "neighborhood_prompts": ["Lyon lies in"],
    }


def read_counterfact(file):
    return read_edits(file).records


def edits(*records):
    return read_counterfact(InputFile("edits.json", json.dumps(records).encode()))


def triples(text, relations=None):
    content = text if isinstance(text, bytes) else text.encode()
    return read_own_triples(InputFile("triples.csv", content), relations)


@given(words, encodings, st.booleans(), st.booleans())
def test_edits_read_the_same_however_they_are_saved(subject, encoding, as_lines, zipped):
    records = [record(0, subject=subject), record(1)]
    dumped = [json.dumps(r, ensure_ascii=False) for r in records]
    content = ("\r\n\r\n".join(dumped) if as_lines else f"[{','.join(dumped)}]").encode(encoding)
    read = read_counterfact(InputFile("edits", gzip.compress(content) if zipped else content))
    assert read == edits(*records)
    assert read[0].prompt == f"{subject} lies in"


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (record(1, target_new={"str": " "}), "'requested_rewrite.target_new.str' is empty"),
        (record(1, prompt="It lies in"), "'requested_rewrite.prompt' should hold {}"),
        (record("one"), "'case_id' should be a valid integer"),
    ],
)
def test_a_bad_edit_names_the_file_the_record_and_the_field(broken, message):
    with pytest.raises(KprobeError) as raised:
        edits(record(0), broken)
    assert f"edits.json, record 2: field {message}" in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no records"),
        (b'[\n{"case_id": 0,', "line 2: not valid JSON"),
        (b"[3]", "expected an object"),
        ('["Nîmes"]'.encode("cp1252"), "Save the file as UTF-8"),
        (gzip.compress(b"[]", mtime=0)[:-4], "damaged gzip"),
        (json.dumps([record(7), record(7)]).encode(), "record 2: record 1 has the case_id 7 too"),
    ],
)
def test_a_bad_edit_file_names_the_cause(content, message):
    with pytest.raises(KprobeError, match=message):
        read_counterfact(InputFile("edits.json", content))


def test_a_paraphrase_keeps_its_longest_known_ending_or_is_counted():
    records = edits(record(0), record(1, prompt="The town of {} lies in"))
    cleaned, unmatched = without_lead_ins(records)
    assert cleaned[0].paraphrases == ("The town of Nîmes lies in", "Hello. Nîmes, a part of")
    assert unmatched == 2


def test_wrong_relations_lose_their_full_stop_and_those_with_a_slot():
    row = {"relation": "P1", "wrong": ["{} left.", "{} sold [Y]", "{} saw"]}
    file = InputFile("wrong", json.dumps(row).encode())
    assert read_wrong_relations(file) == {"P1": ["{} left", "{} saw"]}


@given(st.lists(st.tuples(words, words), min_size=1), st.sampled_from("\t,;"), encodings)
def test_triples_survive_any_delimiter_encoding_and_column_order(pairs, delimiter, encoding):
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter)
    writer.writerows([["My triples"], [], ["Head", "TAIL", "note", "Relation"]])
    writer.writerows([head, tail, "", "IsA"] for head, tail in pairs)
    assert triples(out.getvalue().encode(encoding)) == [Triple("IsA", *pair) for pair in pairs]


def test_triples_without_a_header_keep_numbers_and_na_as_text():
    assert triples("IsA\t007\tNA\t1\n") == [Triple("IsA", "007", "NA", is_true=True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IsA,cat,pet\nIsA,dog\n", "line 2: 2 cells for 3 columns"),
        ("IsA,cat,pet\nIsA,,pet\n", "line 2: field 'head' is empty"),
        ("IsA,cat,pet\nIsA,salt, pepper,pair\n", "line 2: 4 cells for 3 columns"),
        ("IsA,cat,pet, small\n", "line 1: field 'label'"),
        ('IsA,cat,"pet\nIsA,dog,pet\n', "line 1: the row has broken quotes"),
        ("IsA,cat\n", "line 1: found no 'tail'"),
        ("relation,from,to\nIsA,cat,pet\n", "line 1: found no 'head' and no 'tail'"),
        ("isa,cat,pet\n", "line 1: .* no sentence templates"),
        ("relation,head,tail\n", "no records"),
    ],
)
def test_bad_triples_name_the_line(text, message):
    with pytest.raises(KprobeError, match=message):
        triples(text, {"IsA"})


def test_csv_never_holds_a_formula():
    assert as_csv([["=cmd()", -1.5, "plain"]]) == "'=cmd(),-1.5,plain\r\n"


def test_cats_lines_lose_their_line_ends_and_separator_tokens():
    (choice,) = read_choices(InputFile("c", b"1\x01He ran. [SEP] he won \x01He sat.\r\n"))
    assert (choice.sentences, choice.gold) == (("He ran. he won", "He sat."), 1)


def test_each_half_of_a_dual_line_has_its_own_label():
    ((original, dual),) = read_pairs(InputFile("d", b"1\x01a\x01b\x011\x01c\x01d"))
    assert (original.gold, dual.gold, dual.sentences) == (1, 1, ("c", "d"))


@pytest.mark.parametrize("subject", ["[Y]", "[X]", "{}", "{{ 1 + 1 }}", "[MASK]", r"\1"])
def test_a_subject_is_never_read_as_a_slot(subject):
    assert Prompt("[X] is in [Y].").around_object(subject) == (f"{subject} is in ", ".")


def test_repeats_get_their_own_ids_and_groups_take_turns():
    assert unique_ids("aba") == ["a", "b", "a#2"]
    items = [SimpleNamespace(id=str(n), group=group) for n, group in enumerate("aaabcc")]
    assert "".join(item.group for item in interleave_groups(items)) == "abcaca"
