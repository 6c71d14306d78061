"""The first records of public data sets, in their authors' own formats."""

import csv
import json
import os
from pathlib import Path

import pytest
from support import missing

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.data.choices import read_choices
from lm_eval_kprobe.data.edits import read_edits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.prompt_sets import read_prompts
from lm_eval_kprobe.data.tables import Layout


@pytest.fixture
def sets():
    if not os.environ.get("KPROBE_TEST_SETS"):
        missing("KPROBE_TEST_SETS names no folder of public data sets")
    return Path(os.environ["KPROBE_TEST_SETS"])


def raw(path):
    text = path.read_text("utf-8")
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


def edits(path):
    return zip(read_edits(Inputs().open("edits", path), Layout()).records, raw(path), strict=True)


def test_popqa(sets):
    path = sets / "popqa-readme-row.tsv"
    (row,) = csv.DictReader(path.read_text().splitlines(), delimiter="\t")
    layout = Layout({"subject": "subj", "relation": "prop"})
    facts = read_facts(path, Inputs(), None, layout)[row["prop"]]
    (fact,) = facts.test
    assert (fact.subject, fact.object) == (row["subj"], row["obj"])
    assert fact.prompt.text == f"Q: {row['question']} A: [Y]."
    assert {fact.object, *facts.aliases[fact.object]} == set(json.loads(row["possible_answers"]))
    with pytest.raises(KprobeError, match=r'among the columns id, subj, .*"subject": "subj"'):
        read_facts(path, Inputs(), None, Layout({"question": None}))


def test_lama_s_conceptnet(sets, logged):
    path = sets / "negated-ConceptNet.jsonl"
    relations = read_facts(path, Inputs(), None, Layout()).values()
    read = [(f.relation, f.prompt.question(f.subject), f.object) for r in relations for f in r.test]
    assert read == [
        (row["pred"], row["masked_sentences"][0].replace("[MASK]", "___"), row["obj_label"])
        for row in raw(path)
    ]
    assert "ignoring the columns uuid, masked_negations, masked_misprimed." in logged.text


def test_mpararel(sets):
    tuples, patterns = (sets / "mpararel-zh-hans" / part for part in ("tuples", "patterns"))
    facts = read_facts(tuples, Inputs(), None, Layout())["P36"].test
    assert [(f.subject, f.object) for f in facts] == [
        (row["sub_label"], row["obj_label"]) for row in raw(tuples / "P36.jsonl")
    ]
    prompts = read_prompts(patterns, Inputs()).of("P36")
    assert [p.text for p in prompts] == [row["pattern"] for row in raw(patterns / "P36.jsonl")]


def test_xfactr(sets, logged):
    read_prompts(sets / "xfactr-relations.fr.jsonl", Inputs())
    assert "of the prompts hold markup" in logged.text


def test_blimp(sets):
    path = sets / "blimp-anaphor_gender_agreement.jsonl"
    assert [choice.sentences for choice in read_choices(Inputs().open("choices", path))] == [
        (row["sentence_good"], row["sentence_bad"]) for row in raw(path)
    ]


def test_mquake(sets, logged):
    ((record, row),) = edits(sets / "mquake-readme-record.json")
    (edit,) = row["requested_rewrite"]
    assert record.prompt == edit["prompt"].format(edit["subject"])
    assert (record.old, record.new) == (edit["target_true"]["str"], edit["target_new"]["str"])
    assert "requested_rewrite.question, questions, answer," in logged.text


def test_fastedit(sets):
    for record, row in edits(sets / "fastedit-example.json"):
        assert record.prompt == row["prompt"].format(row["subject"])
        assert (record.old, record.new, *record.paraphrases) == ("", row["target"], *row["queries"])


def test_qaedit(sets):
    for record, row in edits(sets / "qaedit.json"):
        assert (record.old, record.new) == ("", row["target"].strip())
        assert record.paraphrases == (row["rephrase"],)
        assert [n.prompt for n in record.neighbours] == [n["loc"] for n in row["locality"]]
