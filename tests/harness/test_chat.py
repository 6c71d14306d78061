import copy
import json

import naive
import numpy as np
import pytest
import tiny
from harness_run import docs, harness, record
from probing import load_task, pretrained
from tokenizers import AddedToken, normalizers
from transformers import LlamaTokenizer

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.causal import USER_TURN, ReplyEncoder
from lm_eval_kprobe.models.queries import Gap, Sentence
from lm_eval_kprobe.models.tokens import TransformersEncoder

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DUAL = "kprobex_mini_dual"
TURNS = "{% for m in messages %}{{ eos_token }}{{ m.role }}JOIN{{ m.content }}{% endfor %}"


def with_template(family, template, **model_args):
    network, words = tiny.model(family)
    words = copy.deepcopy(words)
    words.chat_template = template
    return load_model(network, tokenizer=words, **model_args)


def assert_scores_a_reply(lm, opening, force_harness):
    """`opening` is the template's text before the reply, without a final blank."""
    scorer, start = open_model(lm, force_harness=force_harness, chat=True), opening.rstrip(" ")

    def expected(before, text):
        context = lm.tok_encode(opening + before if before else start)
        whole = lm.tok_encode(opening + before + text)
        assert whole[: len(context)] == context
        return naive.causal_tokens(lm, context, whole[len(context) :])

    answers = ("Africa", "South America")
    gaps = [Gap("Kenya is in ", answers), Gap("", answers)]
    in_text, at_start = scorer.score_answers(gaps)
    naive.assert_matches(in_text, [expected("Kenya is in", f" {a}") for a in answers])
    naive.assert_matches(at_start, [expected("", answer) for answer in answers])
    (sentence,) = scorer.score_sentences([Sentence(("Peru is", " in Asia."))])
    naive.assert_matches(sentence, [expected("", "Peru is"), expected("Peru is", " in Asia.")])


@pytest.mark.parametrize("force_harness", [False, True])
@pytest.mark.parametrize("join", ["\n", ": "])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_chat_scores_the_start_of_the_reply(family, join, force_harness):
    lm = with_template(family, TURNS.replace("JOIN", "{{ " + json.dumps(join) + " }}"))
    end = lm.tokenizer.eos_token
    assert_scores_a_reply(lm, f"{end}user{join}{USER_TURN}{end}assistant{join}", force_harness)


def sentencepiece(marks_words, special):
    """Llama's own tokenizer class. Its generations differ in where a text gets a leading space."""
    trained = json.loads(tiny.tokenizer("pieces").backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, trained["merges"]))
    words = LlamaTokenizer(
        trained["vocab"], merges, legacy=marks_words != "first", add_bos_token=True
    )
    if marks_words == "normaliser":
        core, steps = (
            words.backend_tokenizer,
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")],
        )
        core.normalizer, core.pre_tokenizer = normalizers.Sequence(steps), None
    words.add_tokens(special, special_tokens=True)
    return words


@pytest.mark.parametrize("marks_words", ["first", "always", "normaliser"])
@pytest.mark.parametrize(
    ("join", "special"),
    [
        (" [/INST] ", []),
        (" [/INST]", []),
        ("[/INST] ", ["[/INST]"]),
        ("[/INST]", ["[/INST]"]),
        ("</s>\n<|assistant|>\n", []),
        ("</s><|assistant|>\n", ["<|assistant|>"]),
        ("</s><|assistant|>\n", [AddedToken("<|assistant|>", rstrip=True, normalized=False)]),
    ],
)
def test_sentencepiece_gives_a_text_the_tokens_of_a_real_reply(join, special, marks_words):
    words = sentencepiece(marks_words, special)
    words.chat_template = "<s>[INST] {{ messages[0].content }}" + join + "{{ messages[1].content }}"
    encoder = ReplyEncoder(TransformersEncoder(words), {})
    for reply in ("Paris is in France.", "the turkey", "1984 was a year", "(Kenya)", "Answer"):
        turns = [{"role": "user", "content": USER_TURN}, {"role": "assistant", "content": reply}]
        real = words.apply_chat_template(turns, return_dict=False)
        assert [*encoder.opening, *encoder.encode([reply])[0]] == real


@pytest.mark.slow
@pytest.mark.parametrize("force_harness", [False, True])
def test_a_real_chat_model_is_scored_behind_its_generation_prompt(force_harness):
    lm = pretrained(INSTRUCT)
    opening = lm.apply_chat_template([{"role": "user", "content": USER_TURN}])
    assert_scores_a_reply(lm, opening, force_harness)


@pytest.mark.parametrize("force_harness", [False, True])
def test_the_opening_counts_towards_the_window(force_harness):
    lm = with_template("gpt2", TURNS, max_length=12)
    sentence = [Sentence(("Peru is in Asia.",))]
    assert np.isfinite(open_model(lm).score_sentences(sentence)[0].totals).all()
    with pytest.raises(KprobeError, match="window holds 12"):
        open_model(lm, force_harness=force_harness, chat=True).score_sentences(sentence)


@pytest.mark.parametrize(
    ("family", "template", "message"),
    [
        ("gpt2", None, "needs a Hugging Face tokenizer with a chat template"),
        ("gpt2", "{{ raise_exception('no') }}", "cannot write a reply"),
        ("bert", TURNS, "masked model"),
    ],
)
def test_a_model_that_cannot_chat_is_refused(family, template, message):
    with pytest.raises(KprobeError, match=message):
        harness(with_template(family, template), [DUAL], {"chat": True}, limit=1)


def test_only_true_changes_the_signature():
    unset, off, on = (
        load_task(DUAL, **options).plan().signature()
        for options in ({}, {"chat": False}, {"chat": True})
    )
    assert unset == off != on
    assert "chat" not in unset.options


@pytest.mark.slow
def test_a_run_mixed_with_a_few_shot_task_keeps_each_task_s_own_format(tmp_path, logged):
    rows = [
        {"question": f"{n} + {n} =", "choices": [str(2 * n), "1"], "label": 0} for n in (2, 3, 4)
    ]
    (tmp_path / "sums.json").write_text(json.dumps(rows))
    task = {"task": "sums", "dataset_path": "json", "output_type": "multiple_choice"}
    task |= {"test_split": "test", "fewshot_split": "test", "doc_to_text": "question"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "label"}
    task["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "sums.json")}}
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    lm, ike = pretrained(INSTRUCT), "kprobex_mini_ike"
    options, flags = {ike: {"chat": True, "k": 1}}, {"apply_chat_template": True, "num_fewshot": 2}
    mixed = harness(lm, ["sums", DUAL, ike], options, also=[tmp_path], limit=1, **flags)

    ((context, _), _) = mixed["samples"]["sums"][0]["arguments"]
    assert context.count("<|im_start|>user") == 3
    assert docs(mixed, DUAL) == docs(harness(lm, [DUAL], limit=1), DUAL)
    assert docs(mixed, ike) != docs(harness(lm, [ike], {"k": 1}, limit=1), ike)
    assert record(mixed, ike)["signature"]["options"]["chat"] is True
    assert logged.text.count("score raw text") == 1
