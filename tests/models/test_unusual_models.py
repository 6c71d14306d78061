"""Models and prompts that are scored, edited or refused only because of code for them."""

import naive
import pytest
import tiny
import torch
import transformers
from editing import EDITORS, FACT, edit, logprob

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.local import network
from lm_eval_kprobe.models.queries import Gap, Passage, Sentence

PASSAGE = Passage(question="Where is Peru?", text="Peru is in South America, far from Kenya.")
XLNET = {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 48, "vocab_size": 1500}
XLM = {"emb_dim": 32, "n_layers": 1, "n_heads": 2, "vocab_size": 1500}


@pytest.mark.parametrize("tuned_from", [None, ["BertForMaskedLM"], ["BertModel"]])
def test_a_reader_in_memory_reads_as_its_saved_copy(tuned_from, tmp_path):
    saved = load_model(tiny.save_reader(tmp_path))
    reader = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path)
    reader.config.architectures = tuned_from
    in_memory = load_model(reader, tokenizer=saved.tokenizer)
    assert in_memory.kind == "reader"
    assert in_memory.extract([PASSAGE]) == saved.extract([PASSAGE])
    with pytest.raises(KprobeError, match="only marks answers"):
        in_memory.loglikelihood([])


@pytest.mark.parametrize(
    ("head", "sizes", "reason"),
    [
        ("XLNetForQuestionAnsweringSimple", XLNET, "the passage before the question"),
        ("XLNetForQuestionAnswering", XLNET, "the passage before the question"),
        ("XLMForQuestionAnswering", XLM, "beam search"),
    ],
)
def test_a_reader_of_another_design_is_refused_for_that_reason(head, sizes, reason, tmp_path):
    kind = getattr(transformers, head)
    for part in (kind(kind.config_class(**sizes)), tiny.tokenizer("words")):
        part.save_pretrained(tmp_path)
    with pytest.raises(KprobeError, match=reason):
        open_model(load_model(tmp_path))


@pytest.mark.parametrize("name", ["ft", "rome"])
def test_a_modernbert_decoder_is_edited(name, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "modernbert-decoder", ("bytes", tiny.FAMILIES["bert"][1]))
    model = tiny.scorer("modernbert-decoder")
    before = logprob(model, FACT)
    with EDITORS[name]().applied(model, edit(FACT)) as edited:
        assert logprob(edited, FACT) > before + 0.5


@pytest.mark.parametrize("start", ["", "הוא נולד "])
def test_an_answer_that_joins_a_prefix_has_the_whole_sentence_s_tokens(start):
    pieces = ["הוא", "נולד", "ב", "בישראל", "בפר", "##יז", "##יש", "##ראל", "##לימה", "q", "a", "."]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = transformers.BertTokenizer({token: n for n, token in enumerate(special + pieces)})
    lm = load_model(tiny.model("bert")[0], tokenizer=words)
    gap = Gap(f"{start}ב", ("לימה", "ישראל", "יש", "פריז"), " .")
    (scores,) = lm.score_answers([gap])
    assert scores.lengths.tolist() == [1, 1, 1, 2]
    naive.assert_matches(
        scores, [naive.masked_answer(lm, gap.before, a, " .") for a in gap.answers]
    )


@pytest.mark.parametrize("family", tiny.MASKED)
def test_an_answer_that_ends_a_word_equals_the_naive_loop(family):
    lm, gap = tiny.lm(family), Gap("Peru is in Par", ("is", "qzx", "aguay"), " now.")
    expected = [naive.masked_answer(lm, gap.before, answer, gap.after) for answer in gap.answers]
    naive.assert_matches(lm.score_answers([gap])[0], expected)


SENTENCES = [Sentence((f"{'Far ' * n}from Peru lies Kenya.",)) for n in (0, 1, 5)]
SENTENCES += [Sentence(("Lyon is a city, and lies in the east of France.",))]


@pytest.mark.parametrize("family", [*tiny.MASKED, "qwen3_next"])
def test_masked_and_plain_passes_do_not_wait_for_the_device(family):
    model, passes = tiny.scorer(family), []
    model.score_sentences([Sentence(("Snow is cold.",))])  # runs the self-checks
    model.network.module.register_forward_hook(lambda *_: passes.append(1))
    model.network.module.to("meta")  # whose tensors have no values to wait for
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor") as caught:
        model.score_sentences(SENTENCES)
    assert caught.traceback[-1].name == "read"
    assert len(passes) > 1


@torch.no_grad()
def test_plain_passes_without_a_mask_equal_the_naive_loop(monkeypatch):
    monkeypatch.setattr(network, "runs_ahead", lambda _: True)
    lm = tiny.lm("qwen3_next")
    for sentence, scores in zip(SENTENCES, lm.score_sentences(SENTENCES), strict=True):
        naive.assert_matches(scores, [naive.causal_sentence(lm, sentence.text)])
    assert open_model(lm).network.forward().always_caches
