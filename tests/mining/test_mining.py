import gzip
import json

import pytest

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.data.corpus import corpus_files, passages
from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.mining import mining

FACTS = [Fact("capital", "France", "Paris"), Fact("born", "J. S. Bach", "Eisenach")]


def prompts(*lines, pipeline=None):
    return {prompt for _, prompt in mining.mine(lines, FACTS, pipeline)}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("It is said that J. S. Bach was born  in Eisenach.", {"[X] was born in [Y]"}),
        ("Paris, the capital of France.", {"[Y], the capital of [X]"}),
        ("France governs St. Denis from Paris.", {"[X] governs St. Denis from [Y]"}),
        ("France loves Parisian food, and AirFrance serves Paris2.", set()),
        ("They left France. Later they reached Paris.", set()),
        ("France won again. Paris cheered.", set()),
        ("France, and in Paris.", set()),
        ("France's Paris.", set()),
        ("France likes [Y] near Paris.", set()),
        ("France " + "word " * 10 + "Paris", {"[X] " + "word " * 10 + "[Y]"}),
        ("France " + "word " * 11 + "Paris", set()),
    ],
)
def test_middle_words(line, expected):
    assert prompts(line) == expected


@pytest.mark.slow
def test_the_dependency_path_runs_from_its_leftmost_to_its_rightmost_word(spacy_pipeline):
    line = "We learned a lot. The capital of France is Paris. It is large."
    assert prompts(line, pipeline=spacy_pipeline) == {"capital of [X] is [Y]"}


@pytest.mark.slow
def test_a_prompt_that_both_methods_find_counts_once(spacy_pipeline):
    counts = mining.mine(["J. S. Bach was born in Eisenach."], FACTS, spacy_pipeline)
    assert counts == {("born", "[X] was born in [Y]"): 1}


def test_the_most_frequent_prompts_are_kept():
    lines = [f"France {verb} Paris" for verb in ("rules", "owns", "owns", "holds")]
    best = mining.commonest(mining.mine(lines, FACTS, None), top=2)
    assert best == {"capital": [("[X] owns [Y]", 2), ("[X] holds [Y]", 1)]}


def test_several_processes_count_the_same(monkeypatch):
    monkeypatch.setattr(mining, "_PASSAGES_PER_CHUNK", 3)
    lines = [f"France verb{number % 7} Paris" for number in range(50)]
    counts = mining.mine(iter(lines), FACTS, None, processes=2)
    assert (counts, counts.total()) == (mining.mine(lines, FACTS, None), 50)


def test_a_corpus_is_text_or_json_lines_zipped_or_not(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("one\r\ntwo".encode("utf-16")))
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": "three\nfour"}) + "\n\n")
    (tmp_path / "picture.png").write_bytes(b"\x89PNG")
    lines = [line.strip() for file in corpus_files(tmp_path) for line in passages(file)]
    assert lines == ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\nZoë".encode("cp1252"), "line 2: not UTF-8"),
        ("a.jsonl", b'{"body": "x"}', "line 1: field 'text' is missing"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-6], "damaged gzip"),
    ],
)
def test_a_bad_corpus_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KprobeError, match=message):
        list(passages(tmp_path / name))
