import naive
import pytest
import tiny
from probing import pretrained
from support import on_request

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.queries import Gap, HiddenSpan, Sentence

pytestmark = pytest.mark.usefixtures("_unchanging_models")

REAL = [
    pytest.param("google-bert/bert-base-cased", marks=pytest.mark.slow),
    pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
    on_request("distilbert/distilbert-base-uncased"),
]
ANSWERS = ("Paris", "South America", "Ouagadougou", "Asia")


@pytest.fixture(params=[*tiny.MASKED, *REAL])
def lm(request):
    return tiny.lm(request.param) if request.param in tiny.MASKED else pretrained(request.param)


def test_answers_equal_the_naive_loop(lm):
    gaps = [
        Gap("Kenya is in ", ANSWERS, " ."),
        Gap("", ANSWERS, " is far from Peru."),
        Gap("A [MASK] or <mask> is in ", ANSWERS, "."),
    ]
    for gap, scores in zip(gaps, open_model(lm).score_answers(gaps), strict=True):
        expected = [naive.masked_answer(lm, gap.before, answer, gap.after) for answer in ANSWERS]
        naive.assert_matches(scores, expected)


@pytest.mark.parametrize("pll", ["original", "word_l2r"])
def test_sentences_equal_the_naive_loop(lm, pll):
    texts = ["Ouagadougou is hot.", "Snow is cold."]
    scored = open_model(lm).score_sentences([Sentence((text,)) for text in texts], pll)
    for text, scores in zip(texts, scored, strict=True):
        naive.assert_matches(scores, [naive.pseudo_likelihood(lm, text, pll)])


def test_greedy_unmasking_equals_the_naive_loop_where_the_head_is_also_in_the_template(lm):
    text = "A good place to find a place is the Ouagadougou bazaar."
    head, tail = (23, 28), (36, 54)
    assert (text[slice(*head)], text[slice(*tail)]) == ("place", "Ouagadougou bazaar")
    spans = [(tail, None), (tail, head), (head, None), (head, tail)]
    totals = open_model(lm).unmask([HiddenSpan(text, *pair) for pair in spans])
    expected = [naive.greedy_unmasking(lm, text, *pair) for pair in spans]
    assert totals == pytest.approx(expected, abs=2e-4)


def test_word_l2r_hides_the_rest_of_the_word_and_nothing_else():
    lm, seen = tiny.lm("bert"), []
    open_model(lm).score_sentences([Sentence(("the",))])  # runs the self-check
    lm.model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: seen.extend(args[0].tolist())
    )
    open_model(lm).score_sentences([Sentence(("the qzx is",))], "word_l2r")
    assert [" ".join(lm.tokenizer.convert_ids_to_tokens(row[1:-1])) for row in seen] == [
        "[MASK] q ##z ##x is",
        "the [MASK] [MASK] [MASK] is",
        "the q [MASK] [MASK] is",
        "the q ##z [MASK] is",
        "the q ##z ##x [MASK]",
    ]


def test_given_text_is_seen_but_not_scored():
    lm = tiny.lm("bert")
    (scores,) = open_model(lm).score_sentences([Sentence((" is in Asia",), given="Peru")])
    skipped = len(lm.tokenizer.tokenize("Peru"))
    naive.assert_matches(scores, [naive.pseudo_likelihood(lm, "Peru is in Asia")[skipped:]])


def test_a_text_longer_than_the_window_is_refused():
    scorer, gap = (
        tiny.scorer("bert", max_length=8),
        Gap("Kenya is a country in the east of ", ANSWERS),
    )
    assert not scorer.fits(gap)
    with pytest.raises(KprobeError, match="window holds 8"):
        scorer.score_answers([gap])


@pytest.mark.slow
def test_roberta_looks_words_up_with_their_leading_space():
    lm = pretrained("FacebookAI/roberta-base")
    assert len(lm.tokenizer.tokenize("Lisbon")) > 1
    assert open_model(lm).one_token(["Lisbon", "Ouagadougou"]) == [True, False]
