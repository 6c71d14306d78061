"""The rule that grades a reply, apart from any task."""

from pathlib import Path

import pytest
from growth import steps
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import aliases_among, read_entity_names
from lm_eval_kprobe.grading.choices import chosen_sentence
from lm_eval_kprobe.grading.extraction import answer_line, extract_answer
from lm_eval_kprobe.grading.grader import Statement, grade
from lm_eval_kprobe.grading.outcomes import AnswerIndex
from lm_eval_kprobe.models.generation import Reply

CASES = Path(__file__).parent / "cases"
PLACES = AnswerIndex(
    ["Paris", "York", "New York", "New York City", "Canada", "The Hague", "北京"],
    {"Canada": ["can", "Dominion of Canada"], "New York City": ["NYC"]},
)


def labelled_replies():
    for line in (CASES / "more-replies.txt").read_text("utf-8").splitlines():
        if line.startswith("? "):
            question, *answers = line[2:].split(" = ")
        elif line and not line.startswith("#"):
            verdict, text = line.split(maxsplit=1)
            reply = Reply(text.removesuffix("[cut]").replace(r"\n", "\n"), text.endswith("[cut]"))
            yield question, answers, reply, verdict


def test_labelled_replies_get_their_verdicts():
    cases = list(labelled_replies())
    assert len(cases) > 150
    assert [case for case in cases if grade(*case[:3]).verdict != case[3]] == []


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (" Paris\nSentence: more", "Paris"),
        ("<think>\nRome?\n</think>\n\nParis", "Paris"),
        ("Rome?\n</think>Paris", "Paris"),
        ("<think>\nParis, I think\n", ""),
        ("The missing word is:\n\n**Paris**", "Paris"),
        ("The correct answer is Paris.", "Paris."),
        ("```text\nParis\n```", "Paris"),
        ("Sentence: Ada was born in ___.\nAnswer: Paris", "Paris"),
        ("Sentence: Ada was born in Paris.\nMore", "Ada was born in Paris."),
        ("Sure!\nParis", "Paris"),
        ("Sure!", "Sure!"),
        ("<think>Rome?</think>\n<answer>\nParis is", "Paris is"),
        ("Reply: -5", "-5"),
        ("Sentence A", "Sentence A"),
        ("B:\n", "B:"),
    ],
)
def test_the_first_line_of_the_answer_stands_behind_thinking_and_lead_ins(text, line):
    assert answer_line(extract_answer(Reply(text))) == line


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Paris, where one can see the tower", ["Paris"]),
        ("Hague", ["The Hague"]),
        ("New York", ["New York"]),
        ("New York City, of course", ["New York City"]),
        ("She was born in NYC.", ["New York City"]),
        ("the Dominion of Canada", ["Canada"]),
        ("北京是首都。", ["北京"]),
        ("Paris or York", []),
    ],
)
def test_of_a_task_s_candidates_the_longest_counts_and_so_do_aliases(text, names):
    assert PLACES.given_by(Statement("Ada was born in ___.", Reply(text)), ["York"]) == names


def test_names_that_look_alike_are_told_apart():
    names = ["C", "C++", "C#", "A", "3.5", "35", "?", "-5", "5"]
    for name in names:
        assert [n for n in names if grade("Which?", [n], Reply(f"{name}.")).verdict == "right"] == [
            name
        ]


@given(st.text(min_size=1).filter(lambda text: any(map(str.isalnum, text))), st.text(), st.text())
def test_any_answer_matches_itself_and_any_reply_gets_a_verdict(answer, question, reply):
    assert grade(question, [answer], Reply(answer)).verdict == "right"
    verdict = grade(question, [answer], Reply(reply)).verdict
    assert verdict in ("right", "wrong", "declined", "no_reply")


@pytest.mark.parametrize("words", ["New town ", "not York, ", "Paris or ", "I don't know. "])
def test_the_work_is_linear_in_the_reply(words):
    def work(count):
        reply = Reply(words * count)
        return steps(lambda: PLACES.given_by(Statement("Ada was born in ___.", reply), ["York"]))

    work(1)
    assert work(1000) < 4.1 * work(250)


@pytest.mark.parametrize(
    ("line", "place"),
    [
        *[("A", 0), ("b.", 1), ("(B)", 1), ("**A**", 0), ("A: A fish can swim", 0)],
        *[("Sentence B makes sense, and A does not.", 1), ("A makes sense", 0)],
        *[("A fish can fly.", 1), ("A fish can swim", 0), ("A good question. It is B", 1)],
        *[("Option A sounds right", 0), ("Sentence A would make sense, not B", 0)],
        *[("The second sentence.", 1), ("I like the first one", 0)],
        *[("Not A, but B", 1), ("Sentence A is illogical, so B", 1), ("B makes no sense.", 0)],
        *[("A does not make sense. B does.", 1), ("A. Wait, no, B.", 1), ("A/B", None)],
        *[("Both", None), ("A and B", None), ("A, B", None), ("Neither A nor B", None)],
        *[("A fish can sing", None), ("A fish can swim, a fish can fly", None), ("", None)],
    ],
)
def test_a_sentence_is_chosen_by_its_letter_or_by_repeating_it(line, place):
    sentences = ["A fish can swim", "A fish can fly"]
    chosen = chosen_sentence(extract_answer(Reply(line)), sentences)
    assert chosen == (None if place is None else sentences[place])


def test_aliases_that_are_short_or_might_mean_another_candidate_are_dropped():
    names = {"Georgia": ["GE", "Georgia", "Sakartvelo", "Iberia", "Spain"], "Spain": ["Iberia"]}
    expected = {"Georgia": ("Sakartvelo",), "Spain": (), "Mars": ()}
    assert aliases_among(["Georgia", "Spain", "Mars"], names) == expected


def test_a_name_stands_for_the_entity_with_the_lowest_id(published):
    names = read_entity_names(Inputs())
    assert "City of Light" in names["Paris"]
    assert "USA" in names["America"]
