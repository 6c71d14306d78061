from collections import Counter

import naive
import numpy as np
import pytest
import tiny
import torch
from probing import pretrained
from support import on_request

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.local import prefix_tree
from lm_eval_kprobe.models.queries import Gap, Sentence

pytestmark = pytest.mark.usefixtures("_unchanging_models")

ANSWERS = ("Paris", "South America", "South Africa", "Ouagadougou", "a")
SHORT = [Gap(text, ANSWERS) for text in ("Kenya is in ", "Kenya lies near ", "Peru is in ", "")]
LONG = [Gap("The city of Lyon lies in France. " * 6 + gap.before, ANSWERS) for gap in SHORT]
PACKED = ["gpt2", "llama", "qwen2", "qwen3", "gemma", "gpt_neox", "opt"]
WINDOWED = ["mistral", "gemma2", "gemma3_text", "gpt_neo", "gpt_oss"]
UNPACKED = ["bloom", "falcon", "mamba", "nemotron_h", "qwen3_next", "qwen3_5_text"]


def assert_equals_naive(lm, gaps):
    for gap, scores in zip(gaps, open_model(lm).score_answers(gaps), strict=True):
        naive.assert_matches(scores, [naive.causal_answer(lm, gap.before, a) for a in gap.answers])


def fallback(lm):
    notes = open_model(lm).take_notes()
    assert "plain_batches_because" not in notes or lm.config.model_type == "mamba"
    return " ".join(notes.values())


@pytest.mark.parametrize("family", PACKED + WINDOWED + UNPACKED)
def test_every_architecture_equals_the_naive_loop(family):
    lm = tiny.lm(family)
    assert_equals_naive(lm, SHORT)
    assert bool(fallback(lm)) == (family in UNPACKED)
    assert_equals_naive(lm, LONG)
    assert bool(fallback(lm)) == (family not in PACKED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("openai-community/gpt2", "float32"),
        on_request("HuggingFaceTB/SmolLM2-135M", "float32"),
        # In float32 this model's own rounding moves even the naive loop by over 1e-3.
        on_request("EleutherAI/pythia-70m", "float64"),
    ],
)
def test_real_models_pack_and_equal_the_naive_loop(name, dtype):
    lm = pretrained(name, dtype)
    assert_equals_naive(lm, [*SHORT, LONG[0]])
    assert not fallback(lm)


def test_eager_attention_packs_too():
    lm = tiny.lm("llama", config={"attn_implementation": "eager"})
    assert_equals_naive(lm, SHORT)
    assert not fallback(lm)


def test_self_check_catches_a_kernel_that_ignores_the_mask():
    lm = tiny.lm("gpt2")
    lm.model.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert_equals_naive(lm, SHORT)
    assert "self-check" in fallback(lm)


@pytest.mark.parametrize("family", UNPACKED)
def test_self_check_alone_would_catch_what_the_configuration_tells(family, monkeypatch):
    monkeypatch.setattr(prefix_tree, "_design_obstacle", lambda _: None)
    lm = tiny.lm(family)
    assert_equals_naive(lm, SHORT)
    assert fallback(lm)


def test_a_tree_of_many_rows_equals_the_naive_loop():
    answers = tuple(f"{first}{second} harbour" for first in "abcdefghij" for second in "klmnopqrst")
    assert_equals_naive(tiny.lm("gpt2"), [Gap("We sailed to ", answers), *SHORT])


def test_shared_tokens_pass_through_the_model_once():
    lm, widths = tiny.lm("gpt2"), []
    scorer = open_model(lm)
    scorer.score_answers(SHORT)  # runs the self-check
    lm.model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: widths.append(args[0].numel())
    )
    scorer.score_answers(LONG)
    sequences = [lm.tok_encode(gap.before + answer) for gap in LONG for answer in ANSWERS]
    assert sum(widths) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s))})


@pytest.mark.parametrize("family", ["gpt2", "bloom", "bert"])
def test_batch_size_and_padding_side_change_the_passes_but_not_the_scores(family, monkeypatch):
    gaps = [Gap(f"{n} {gap.before}", gap.answers) for n in range(20) for gap in LONG]
    passes, totals = Counter(), []
    for batch_size, side in [(1, "right"), (8, "left"), ("auto", "left")]:
        lm = tiny.lm(family, batch_size=batch_size)
        monkeypatch.setattr(lm.tokenizer, "padding_side", side)
        lm.model.register_forward_hook(lambda *_, size=batch_size: passes.update([size]))
        totals.append([s.totals for s in open_model(lm).score_answers(gaps)])
    assert passes[8] < passes[1]
    np.testing.assert_allclose(totals[1:], [totals[0]] * 2, atol=1e-4)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_tokens_are_the_harness_s_with_and_without_bos(style, add_bos_token):
    lm = tiny.lm("llama", style=style, add_bos_token=add_bos_token)
    assert_equals_naive(lm, [*SHORT, Gap("In brackets (", ANSWERS), Gap("A line\n", ANSWERS)])
    (scores,) = open_model(lm).score_sentences([Sentence(("Peru is in Asia",))])
    naive.assert_matches(scores, [naive.causal_sentence(lm, "Peru is in Asia")])


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_an_answer_has_the_tokens_it_has_in_the_sentence(style):
    (scores,) = tiny.scorer("llama", style=style).score_answers([Gap("It is in ", ("Paris",))])
    assert scores.token_counts.tolist() == [1]


@pytest.mark.parametrize(
    ("style", "before", "answer", "force_harness"),
    [
        ("bytes", "The Ans", "wer", False),
        ("bytes", "The Ans", "wer", True),
        ("superwords", "~ Kyoto is ", "a city", False),
    ],
)
def test_a_token_that_spans_the_join_belongs_to_the_answer(style, before, answer, force_harness):
    lm = tiny.lm("gpt2", style=style)
    context, whole = lm.tok_encode(before.rstrip()), lm.tok_encode(before + answer)
    join = next(i for i, token in enumerate(context) if whole[i] != token)
    scorer = open_model(lm, force_harness=force_harness)
    (scores,) = scorer.score_answers([Gap(before, (answer,))])
    naive.assert_matches(scores, [naive.causal_tokens(lm, whole[:join], whole[join:])])


def test_a_sentence_s_first_word_is_scored():
    sentences = [Sentence((word, " is here")) for word in ("Kenya", "Peru")]
    kenya, peru = tiny.scorer("gpt2").score_sentences(sentences)
    assert kenya.totals[0] != peru.totals[0]


@pytest.mark.parametrize("force_harness", [False, True])
def test_pieces_add_up_and_given_text_is_not_scored(force_harness):
    lm = tiny.lm("llama")
    tokens = naive.causal_sentence(lm, "Kenya is in South America")
    start, middle = (len(naive.causal_sentence(lm, text)) for text in ("Kenya", "Kenya is in"))
    sentence = Sentence((" is in", " South America"), given="Kenya")
    (scores,) = open_model(lm, force_harness=force_harness).score_sentences([sentence])
    naive.assert_matches(scores, [tokens[start:middle], tokens[middle:]])


def test_a_special_token_in_the_text_is_text():
    lm, gap = tiny.lm("gpt2"), Gap("The <|endoftext|> is in ", ("Paris",))
    context = lm.tokenizer.encode(gap.before.rstrip(), split_special_tokens=True)
    assert lm.eot_token_id not in context
    for force_harness in (False, True):
        (scores,) = open_model(lm, force_harness=force_harness).score_answers([gap])
        naive.assert_matches(scores, [naive.causal_tokens(lm, context, lm.tok_encode(" Paris"))])


@pytest.mark.parametrize("force_harness", [False, True])
def test_a_text_may_fill_the_window_but_is_never_cut(force_harness):
    gap = Gap("Kenya is a country in ", ("Ouagadougou",))
    needed = len(tiny.tokenizer("bytes").encode(gap.before + gap.answers[0])) - 1
    exact, short = (
        open_model(tiny.lm("gpt2", max_length=n), force_harness=force_harness)
        for n in (needed, needed - 1)
    )
    assert exact.fits(gap)
    assert np.isfinite(exact.score_answers([gap])[0].totals).all()
    assert not short.fits(gap)
    with pytest.raises(KprobeError, match=f"needs {needed} tokens"):
        short.score_answers([gap])


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_bfloat16_logits_are_computed_in_float32(autocast):
    network, words = tiny.model("gpt2")
    lm = load_model(network.to(torch.bfloat16), tokenizer=words, mixed_precision_dtype=autocast)
    spelled = {words.decode([token]) for token in range(len(words))}
    answers = tuple(word[1:] for word in spelled if word[0] == " " and word[1:].isalpha())
    (scores,) = open_model(lm).score_answers([Gap("Kenya is in ", answers)])
    rounded = [naive.causal_answer(lm, "Kenya is in ", answer).sum() for answer in answers]
    assert len(set(rounded)) < 0.95 * len(answers)
    assert len(set(scores.totals)) > 0.99 * len(answers)
    np.testing.assert_allclose(scores.totals, rounded, atol=0.1)
    assert not fallback(lm)
