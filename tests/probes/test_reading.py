import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from harness_run import harness
from probing import load_task, pretrained, run_task, values
from squad_files import write_squad
from support import missing
from typer.testing import CliRunner

import lm_eval_kprobe as kprobe
from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.grading.reading import AnswerKey
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.base import Origin
from lm_eval_kprobe.models.dry_run import DryRun
from lm_eval_kprobe.models.generation import Generator, Reply
from lm_eval_kprobe.models.queries import Extract, Passage
from lm_eval_kprobe.models.reading.reader import Window, best_extract
from lm_eval_kprobe.models.text_only import TextOnlyModel

ONE, TWO = "kprobex_squad1", "kprobex_squad2"
FORGE = "The forge on the river closed in 1931. Ada Brook kept its wheel."
QUESTIONS = [
    (FORGE, "When did the factory shut?", "1931"),
    (FORGE, "Who kept the wheel of the forge on the river?", "Ada Brook"),
    ("Lyon lies in France. " * 150, "Where does Lyon lie?", "France"),
]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return load_model(tiny.save_reader(tmp_path_factory.mktemp("reader")))


@pytest.fixture
def questions(tmp_path):
    return write_squad(tmp_path / "questions.json", QUESTIONS)


@pytest.fixture(scope="module")
def squad2(published):
    """SQuAD 2.0's development set, or in KPROBE_TEST_SQUAD2 a file with the same questions."""
    official = published / "squad" / "dev-v2.0.json"
    if not (path := Path(os.environ.get("KPROBE_TEST_SQUAD2", official))).is_file():
        missing(f"there is no {path}")
    return path


def writing(reply, window=None):
    def send(texts, decoding):
        return [Reply(reply(text)) for text in texts]

    writer = Generator(send, count_tokens=lambda text: len(text.split()), window=window)
    return TextOnlyModel(Origin("writer", generator=writer), "it only writes")


@pytest.mark.parametrize(
    ("answer", "golds", "em", "f1"),
    [
        ("The  Forge.", ["forge"], True, 1),
        ("old forge forge", ["river", "a forge wheel"], False, 0.4),
        ("theatre", ["atre"], False, 0),
        ("“forge”", ["forge"], False, 0),
        ("", [], True, 1),
        ("forge", [], False, 0),
        ("", ["forge", "."], False, 0),
    ],
)
def test_answers_are_scored_as_squad_scores_them(answer, golds, em, f1):
    key = AnswerKey(golds)
    assert (key.exact_match(answer), key.f1(answer)) == (em, pytest.approx(f1))


def bins(items):
    return [count for _, count in sorted(Counter(item.group for item in items).items())]


def test_the_bins_have_their_reference_sizes_and_a_limit_mixes_them(published):
    items, sizes = load_task(ONE).probe.items, [590, 2533, 3361, 2496, 1166, 347, 77]
    assert bins(items) == sizes
    assert bins(items[:7]) == [1] * 7
    assert bins(items[:1000]) == pytest.approx([size / 10.57 for size in sizes], abs=1)
    probe = load_task(f"{ONE}_paraphrase").probe
    assert (len(probe.items), sum(len(probe._wordings(i)) > 1 for i in probe.items)) == (3123, 533)


def test_the_bins_of_squad_2_have_their_reference_sizes(squad2):
    items = load_task(TWO, questions=squad2).probe.items
    answerable = [item for item in items if item.record.key.golds]
    assert bins(answerable) == [323, 1361, 1881, 1446, 680, 194, 43]
    others = [item for item in items if not item.record.key.golds]
    assert bins(others) == [486, 1824, 1932, 1138, 431, 104, 30]


@torch.no_grad()
def naive_extract(lm, question, text, may_lack_answer):
    """Try every span of the windows that the tokenizer itself cuts."""
    cut = {"truncation": "only_second", "max_length": 384, "stride": 128}
    pair = lm.tokenizer(
        question, text, return_overflowing_tokens=True, return_offsets_mapping=True, **cut
    )
    spans, nones = [], []
    for n, offsets in enumerate(pair.offset_mapping):
        names = [name for name in ("input_ids", "token_type_ids") if name in pair]
        output = lm.model(**{name: torch.tensor([pair[name][n]]) for name in names})
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        own = [i for i, part in enumerate(pair.sequence_ids(n)) if part == 1]
        spans += [
            (starts[i] + ends[j], text[offsets[i][0] : offsets[j][1]])
            for i in own
            for j in range(i, min(i + 29, own[-1]) + 1)
        ]
        nones.append(starts[0] + ends[0])
    score, answer = max(spans)
    return "" if may_lack_answer and min(nones) > score else answer


def test_a_reader_gives_the_best_span_of_all_windows(reader):
    words = (tiny._TEXT[2] + tiny._TEXT[3]).replace('"', " ").split()
    texts = [
        " ".join(words[9 * n : 9 * n + size]) for n, size in enumerate([1, 2, 3, 40, 150, 400] * 2)
    ]
    passages = [
        Passage(f"Where is {word}?", text, True) for word, text in zip(words, texts, strict=False)
    ]
    extracts = open_model(reader).extract(passages)
    assert [e.text for e in extracts] == [
        naive_extract(reader, p.question, p.text, True) for p in passages
    ]
    assert {bool(extract.counts["windowed"]) for extract in extracts} == {False, True}


@pytest.mark.parametrize(("nones", "expected"), [((3, 4), ""), ((1, 9), "b"), ((2, 2), "b")])
def test_no_answer_must_win_in_every_window(nones, expected):
    windows = [Window({}, 1, [(n, n + 1)]) for n in range(2)]
    logits = [np.array([[none, 0], [n, 1]]) for n, none in enumerate(nones)]
    assert best_extract(Passage("?", "ab", may_lack_answer=True), windows, logits).text == expected
    assert best_extract(Passage("?", "ab"), windows, logits).text == "b"


@pytest.mark.slow
def test_distilbert_gives_the_spans_of_the_naive_reader(published):
    lm = pretrained("distilbert/distilbert-base-cased-distilled-squad")
    probe, result = load_task(ONE).probe, run_task(ONE, open_model(lm), limit=14)
    assert [o.prediction for o in result.outcomes] == [
        naive_extract(lm, i.question, i.record.passage, False) for i in probe.items[:14]
    ]
    assert result.metrics["em"].value > 0.6


@pytest.mark.slow
@pytest.mark.reference
def test_distilbert_has_the_reference_scores_on_the_files_first_300_questions(published):
    model = open_model(pretrained("distilbert/distilbert-base-cased-distilled-squad"))
    articles = kprobe.Inputs().published("squad/dev-v1.1.json").json()["data"]
    first = [q["id"] for a in articles for p in a["paragraphs"] for q in p["qas"]][:300]
    probe = load_task(ONE).probe
    outcomes = probe.score(model, [item for item in probe.items if item.id in first], kprobe.Fit())
    means = [np.mean([outcome.values[name] for outcome in outcomes]) for name in ("em", "f1")]
    assert means == pytest.approx([0.8333, 0.8687], abs=1 / 300)


def test_a_reader_runs_under_the_harness_and_is_shown_compared_and_drawn(
    reader, questions, tmp_path
):
    options = {"questions": str(questions)}
    assert harness(reader, [ONE], options)["results"][ONE].keys() >= {"em,none", "em_hard,none"}
    result, other = (
        evaluate(model, ONE, options=options) for model in (reader, writing(lambda _: "1931"))
    )
    assert (result.record.model.kind, result.record.counts) == ("reader", {"windowed": 1})
    assert "marks its answers" in repr(kprobe.compare(result, other))
    page = kprobe.report([result, other], tmp_path / "page.html").read_text()
    assert page.partition('<section id="reading">')[2].count('class="whiskers trend"') == 2
    assert '<section id="relations">' not in page
    show = ["show", ONE, "--options", json.dumps(options)]
    assert "copying the shortest words" in CliRunner().invoke(app, show).stdout
    shown = CliRunner().invoke(app, [*show, "--model", reader.config.name_or_path]).stdout
    assert f"marks the answer to: {result.outcomes[0].question}" in shown


def test_a_writer_is_refused_a_long_passage_and_may_say_that_there_is_no_answer(tmp_path):
    file = write_squad(tmp_path / "two.json", [*QUESTIONS, (FORGE, "Who built it?", None)])
    replies = {
        "When": "Answer: 1931.",
        "Who kept": "I don't know",
        "Who built": "The question is unanswerable.",
    }

    def reply(prompt):
        assert "Lyon" not in prompt
        return next(
            (text for start, text in replies.items() if f"Question: {start}" in prompt), "?"
        )

    result = run_task(TWO, writing(reply, window=200), questions=file)
    assert result.record.counts == {"abstained": 1, "too_long": 1}
    found = values(result)
    assert (found["em_answerable"], found["em_unanswerable"], result.metrics["em"].items) == (
        0.5,
        1,
        3,
    )
    with pytest.raises(KprobeError, match=r"1 questions without an answer.*Use kprobex_squad2"):
        load_task(ONE, questions=file)


def test_a_question_that_leaves_no_room_is_counted(reader, tmp_path):
    file = write_squad(
        tmp_path / "long.json", [QUESTIONS[0], (QUESTIONS[2][0], "Why " * 400, "France")]
    )
    result = evaluate(reader, ONE, options={"questions": file})
    assert (result.record.counts, result.metrics["em"].items) == ({"too_long": 1}, 1)


def test_paraphrases_put_a_passage_word_in_and_the_surest_answer_counts(tmp_path):
    asked = [
        (FORGE, f"When did that {word} shut?", "1931") for word in ("factory", "Plant", "shed")
    ]
    file = write_squad(tmp_path / "hard.json", [*asked, QUESTIONS[1]])
    rows = [
        "IsA,forge,factory,1",
        "Synonym,plant,forge,1",
        "Antonym,shed,forge,1",
        "IsA,shed,forge,0",
    ]
    (triples := tmp_path / "t.csv").write_text(
        "\n".join(["relation,head,tail,label", *rows, "IsA,did,in,1"])
    )
    answers = {
        "factory": Extract("river", -3),
        "Plant": Extract("1931", -3),
        "shed": Extract("1931", -3),
    }

    class Reader(DryRun):
        def __init__(self, variant):
            super().__init__("reader")
            self._answers = answers | {"forge": variant}

        def extract(self, passages):
            return [self._answers[passage.question.split()[3]] for passage in passages]

    def run(variant):
        return run_task(f"{ONE}_paraphrase", Reader(variant), questions=file, triples=triples)

    helped, unsure, misled = map(
        run, [Extract("1931", -1), Extract("1931", -5), Extract("Ada", -1)]
    )
    assert values(helped).items() >= {"coverage": 2 / 3, "em_before": 2 / 3, "em": 1}.items()
    assert helped.record.counts == {"fixed": 1, "fixed_by_oracle": 1}
    assert values(unsure).items() >= {"em": 2 / 3, "em_oracle": 1}.items()
    assert misled.record.counts == {"broken": 1}


def test_a_model_or_task_of_the_wrong_kind_gets_one_message(reader, questions):
    with pytest.raises(KprobeError, match="can neither mark an answer in a passage nor write one"):
        evaluate(tiny.lm("bert"), ONE, options={"questions": questions})
    for task in ("kprobex_mini_lama", "kprobex_mini_generate"):
        with pytest.raises(KprobeError, match="only marks answers in a passage"):
            evaluate(reader, task)
    with pytest.raises(KprobeError, match="only marks answers in a passage"):
        reader.loglikelihood([])


def entry(**fields):
    question = {"id": "1", "question": "When?", "answers": [{"text": "1931"}]} | fields
    return json.dumps({"data": [{"paragraphs": [{"context": FORGE, "qas": [question] * 2}]}]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\nWhen?,1931\n", "not valid JSON.*SQuAD's format is"),
        ('[{"paragraphs": []}]', "has no field 'data'. SQuAD's format is"),
        ('[{"question": "When?"}]', "found no 'id' and no 'context'.*SQuAD's format is"),
        ('{"data": []}', "holds no questions"),
        (entry(question=" "), "qas.0.question' should hold some text"),
        (entry(answers={"text": ["1931"]}), "qas.0.answers' should be"),
        (entry(is_impossible=True), "contradict each other"),
        (entry(), "has the id '1' twice"),
    ],
)
def test_a_file_in_another_format_gets_one_message(content, message, tmp_path):
    (file := tmp_path / "questions.json").write_text(content)
    with pytest.raises(KprobeError, match=message):
        load_task(TWO, questions=file)


def test_an_answer_that_is_not_in_its_passage_is_counted_and_named(tmp_path, logged):
    file = write_squad(tmp_path / "typo.json", [QUESTIONS[0], (FORGE, "When?", "1913")])
    assert load_task(ONE, questions=file).probe.counts == {"gold_not_in_passage": 1}
    assert "such as 'q1'" in logged.text
