import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import aliases_among, read_entity_names
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.probes.generation.dual import chosen_sentence
from lm_eval_kprobe.probes.generation.matching import Blank, Matcher, Reading, abstains, answer_line

PLACES = Matcher(
    [
        "Paris",
        "York",
        "New York",
        "New York City",
        "Canada",
        "The Hague",
        "Suzuki",
        "北京",
        "music",
    ],
    {"Canada": ["can", "Dominion of Canada"], "New York City": ["NYC"]},
)


@pytest.mark.parametrize(
    ("text", "cut_off", "expected"),
    [
        (" Paris\nSentence: more", True, ("Paris", False)),
        ("\n\nParis is", True, ("Paris is", True)),
        ("<think>\nRome?\n</think>\n\nParis", False, ("Paris", False)),
        ("Rome?\n</think>Paris", False, ("Paris", False)),
        ("<think>\nParis, I think\n", True, ("", True)),
        ("The missing word is:\n\n**Paris**", False, ("**Paris**", False)),
        ("**Answer:** Paris", False, ("Paris", False)),
        ("The correct answer is Paris.", False, ("Paris.", False)),
        ("```text\nParis\n```", False, ("Paris", False)),
        ("Sentence: Ada was born in ___.\nAnswer: Paris", False, ("Paris", False)),
        ("Sentence: Ada was born in Paris.\nMore", False, ("Ada was born in Paris.", False)),
        ("Sure!\nParis", False, ("Paris", False)),
        ("Sure!", False, ("Sure!", False)),
        ("<answer>Paris</answer>", True, ("Paris", False)),
        ("<think>Rome?</think>\n<answer>\nParis is", True, ("Paris is", True)),
        ("Reply: -5", False, ("-5", False)),
        ("Sentence A", False, ("Sentence A", False)),
        ("B:\n", False, ("B:", False)),
    ],
)
def test_the_answer_is_the_first_line_behind_thinking_and_lead_ins(text, cut_off, expected):
    assert answer_line(Reply(text, cut_off)) == expected


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("Paris", "Paris"),
        ('**"paris."**', "Paris"),
        ("\N{LEFT DOUBLE QUOTATION MARK}Paris\N{RIGHT DOUBLE QUOTATION MARK}", "Paris"),
        ("Paris, where one can see the tower", "Paris"),
        ("Ada was born in Paris.", "Paris"),
        ("Ada is Paris", "Paris"),
        ("Hague", "The Hague"),
        ("New York", "New York"),
        ("New York City, of course", "New York City"),
        ("NYC", "New York City"),
        ("the Dominion of Canada", "Canada"),
        ("北京是首都。", "北京"),
        ("Parisian", None),
        ("Not Paris", None),
        ("Bob was born in Paris.", None),
        ("", None),
    ],
)
def test_a_line_must_begin_with_a_name_as_whole_words(line, name):
    assert PLACES.read(line, Blank("Ada was born in ", " .", "Ada")) == Reading(name)


def test_a_list_of_guesses_names_another_but_the_question_s_own_words_do_not():
    assert PLACES.read("Paris or York", Blank()) == Reading("Paris", frozenset({"York"}))
    assert PLACES.read("Paris music", Blank("Ada plays ", " music .")) == Reading("Paris")


@pytest.mark.parametrize("line", ["Suzuki Swift", "Suzuki Swift is made by ___", "Suzuki Swift is"])
def test_to_repeat_a_subject_is_not_to_give_the_answer_that_it_begins_with(line):
    blank = Blank("Suzuki Swift is made by ", ".", "Suzuki Swift")
    assert PLACES.read(line, blank) == Reading(None)
    assert PLACES.read("Suzuki Swift is made by Suzuki.", blank) == Reading("Suzuki")


def test_names_that_normalise_alike_or_to_nothing_are_still_told_apart():
    names = ["C", "C++", "C#", "A", "3.5", "35", "Turkey", "turkey", "?", "-5", "5"]
    assert [Matcher(names).read(f"{name}.", Blank()).name for name in names] == names


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4), st.text())
def test_any_name_matches_itself_and_any_reply_can_be_read(names, reply):
    matcher = Matcher(names)
    assert [matcher.read(name, Blank()).name for name in names] == names
    assert matcher.read(answer_line(Reply(reply))[0], Blank()).name in (*names, None)


def test_abstentions():
    refusals = ["I don't know.", "I\u2019m not sure", "Unknown", "I'm sorry, but", "I cannot tell"]
    assert all(map(abstains, refusals))
    assert not any(map(abstains, ["Paris", "Unknown Pleasures", "I Robot", ""]))


@pytest.mark.parametrize(
    ("line", "place"),
    [
        *[("A", 0), ("b.", 1), ("(B)", 1), ("**A**", 0), ("A: A fish can swim", 0)],
        *[("Sentence B makes sense, and A does not.", 1), ("A makes sense", 0)],
        *[("A fish can fly.", 1), ("A fish can swim", 0), ("A good question. It is B", 1)],
        *[("Option A sounds right", 0), ("Sentence A would make sense, not B", 0)],
        *[("The second sentence.", 1), ("I like the first one", 0)],
        *[("Both", None), ("A and B", None), ("A, B", None), ("Neither A nor B", None)],
        *[("A fish can sing", None), ("A fish can swim, a fish can fly", None), ("", None)],
    ],
)
def test_a_sentence_is_chosen_by_its_letter_or_by_repeating_it(line, place):
    sentences = ["A fish can swim", "A fish can fly"]
    assert chosen_sentence(line, sentences) == (None if place is None else sentences[place])


def test_aliases_that_are_short_or_might_mean_another_candidate_are_dropped():
    names = {"Georgia": ["GE", "Georgia", "Sakartvelo", "Iberia", "Spain"], "Spain": ["Iberia"]}
    expected = {"Georgia": ("Sakartvelo",), "Spain": (), "Mars": ()}
    assert aliases_among(["Georgia", "Spain", "Mars"], names) == expected


def test_a_name_stands_for_the_entity_with_the_lowest_id(published):
    names = read_entity_names(Inputs())
    assert "City of Light" in names["Paris"]
    assert "USA" in names["America"]
