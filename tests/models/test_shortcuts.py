"""Each way of saving time or memory, against the naive loop."""

from dataclasses import replace
from unittest.mock import patch

import naive
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from lm_eval_kprobe import KprobeError, edit, load_model
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.answers import AnswerTokens, ScoreRequest
from lm_eval_kprobe.models.local import cpu_kernels, logits
from lm_eval_kprobe.models.queries import Gap, Sentence
from lm_eval_kprobe.models.tokens import TransformersEncoder, context_tokeniser

TRUNK = "New Fact: The city of Lyon lies in France.\n" * 12
LONG = [Gap(f"{TRUNK}{subject} is in ", ("Asia", "South Africa")) for subject in ("Peru", "Kenya")]
MANY = [Gap(f"{n} men of Peru are in ", ("Asia", "South Africa", "Ouagadougou")) for n in range(60)]


def assert_equals_naive(lm, gaps, scored):
    for gap, scores in zip(gaps, scored, strict=True):
        naive.assert_matches(scores, [naive.causal_answer(lm, gap.before, a) for a in gap.answers])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scoring_leaves_the_model_as_it_was(family):
    lm = tiny.lm(family)
    scored = open_model(lm).score_answers(LONG)
    for part in lm.model.modules():
        assert not any([part._forward_hooks, part._forward_pre_hooks, "forward" in vars(part)])
    assert_equals_naive(lm, LONG, scored)


@pytest.mark.parametrize(
    ("switch", "slowly", "tokens", "dtype"),
    [
        ("1", True, 2, torch.float32),
        ("0", True, 2, torch.float16),
        ("1", False, 2, torch.float16),
        ("1", False, 100, torch.float32),
    ],
)
def test_emulated_products_are_widened_where_that_pays(switch, slowly, tokens, dtype, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_is_emulated", lambda _: slowly)
    monkeypatch.setattr(cpu_kernels, "_is_emulated_with_avx512", lambda _: True)
    monkeypatch.setenv("KPROBE_CPU_KERNELS", switch)
    module, seen = tiny.model("llama")[0].half().cpu(), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.linear:
                seen.append(args[1].dtype)
            return func(*args, **(kwargs or {}))

    with Watching(), cpu_kernels.faster_kernels(module, tokens):
        assert module(torch.tensor([[5, 6]])).logits.dtype == torch.float16
    assert set(seen) == {dtype}


@pytest.mark.parametrize(
    ("family", "layer"),
    [("llama", "model.layers.1.mlp.up_proj"), ("bert", "bert.encoder.layer.1.intermediate.dense")],
)
def test_the_last_mlp_runs_only_where_a_score_is_read(family, layer):
    lm, shapes = tiny.lm(family), []
    lm.model.get_submodule(layer).register_forward_hook(lambda _, x, y: shapes.append(x[0].shape))
    open_model(lm).score_answers([Gap(f"{TRUNK}Peru is in ", ("a",))])
    assert shapes[-1] == (1, 32)


@pytest.mark.parametrize(("family", "in_blocks"), [("gpt2", True), ("gemma2", False)])
def test_logits_come_in_blocks_unless_the_model_caps_them(family, in_blocks, monkeypatch):
    monkeypatch.setattr(logits, "_LOGITS_PER_BLOCK", 0)
    monkeypatch.setattr(logits, "_FEWEST_WORDS_PER_BLOCK", 7)
    model, compute = open_model(lm := tiny.lm(family)), logits.OutputLayer._float32_logits
    with patch.object(logits.OutputLayer, "_float32_logits", autospec=True) as block:
        block.side_effect = compute
        assert_equals_naive(lm, MANY[:5], model.score_answers(MANY[:5]))
    assert (block.call_count > 10) == in_blocks

    context = tuple(lm.tok_encode("Peru is in"))
    every_word = AnswerTokens([(word,) for word in range(lm.config.vocab_size)])
    (readout,) = model.read_out([ScoreRequest(context, every_word)])
    expected = naive.logprobs(lm, context)[-1]
    assert readout.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert readout.is_greedy.nonzero()[0].tolist() == [expected.argmax()]


def test_a_hook_on_the_output_layer_keeps_its_effect():
    model = open_model(lm := tiny.lm("gpt2"))
    model.score_answers(LONG)  # the self-checks see no hook
    with lm.model.lm_head.register_forward_hook(lambda *call: 3 * call[-1]):
        assert_equals_naive(lm, MANY[:2], model.score_answers(MANY[:2]))


def test_a_hook_on_the_whole_model_and_a_replaced_layer_keep_their_effects():
    model = open_model(lm := tiny.lm("gpt2"))
    model.score_answers(LONG)
    with lm.model.register_forward_hook(
        lambda *call: replace(call[-1], logits=3 * call[-1].logits)
    ):
        assert_equals_naive(lm, MANY[:2], model.score_answers(MANY[:2]))
    plain = lm.model.lm_head.forward
    lm.model.lm_head.forward = lambda states: 3 * plain(states)
    assert_equals_naive(lm, MANY[:2], model.score_answers(MANY[:2]))


def test_a_block_of_impossible_words_changes_no_score():
    blocks = [torch.tensor([[0.0, 0.0]]), torch.full((1, 2), -torch.inf)]
    scores = logits.target_scores(blocks, np.array([0]), np.array([1]))
    assert scores[:, 0].tolist() == pytest.approx([np.log(0.5), 0])


def test_a_float32_output_layer_on_a_half_precision_model_runs_under_mixed_precision():
    network, words = tiny.model("llama", tie_word_embeddings=False)
    network.model.bfloat16()
    lm = load_model(network, tokenizer=words, mixed_precision_dtype="bfloat16")
    assert np.isfinite(open_model(lm).score_answers(MANY[:1])[0].totals).all()


def test_a_model_that_loops_over_its_layers_keeps_its_last_mlp_whole(logged):
    network, words = tiny.model("gpt2", use_cache=False)
    network.transformer.h[0] = network.transformer.h[1]
    lm = load_model(network, tokenizer=words)
    with logged.at_level("DEBUG", logger="lm_eval.kprobe"):
        assert_equals_naive(lm, LONG, open_model(lm).score_answers(LONG))
    assert "runs at every position" in logged.text


@pytest.mark.parametrize("style", ["bytes", "pieces", "superwords"])
@given(words=st.lists(st.sampled_from(["Peru", "is", "in", "é", "1", ".", ":", " ", " ", "\n"])))
def test_a_context_gets_the_same_tokens_in_parts_as_whole(style, words):
    encoder = TransformersEncoder(tiny.tokenizer(style))
    text = f"Peru is in{''.join(words)}\nKenya"
    assert context_tokeniser(encoder)(text) == encoder.encode([text])[0]


@pytest.mark.parametrize(
    ("use", "renders"),
    [
        ("{{ question }} or {{ question }}", 1),
        ("{{ question | upper }}", 2),
        ("{% filter upper %}{{ question }}{% endfilter %}", 2),
        ("{% if 'Peru' in question %}Hint! {% endif %}{{ question }}", 2),
    ],
)
def test_a_template_that_only_prints_the_question_is_rendered_once(use, renders, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{{ new_facts[0].answer }}. " + use)
    fact, questions = {"prompt": "Peru is in", "old": "America", "new": "Asia"}, ["Peru", "Lyon"]
    whole = Template(f"Asia. {use}", "")
    expected = [whole.render(question=question) for question in questions]
    with (
        patch.object(Template, "render", autospec=True, side_effect=Template.render) as render,
        edit(tiny.lm("gpt2"), [fact], options={"template": str(file)}) as edited,
    ):
        assert [edited.in_context(Gap(q, ("a",))).before for q in questions] == expected
    assert render.call_count == 1 + renders  # the first checks the template


def limit_memory(lm, tokens, error):
    def allocate(_, args):
        if args[0].numel() > tokens:
            raise error

    return lm.model.get_input_embeddings().register_forward_pre_hook(allocate)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_out_of_memory_halves_the_batch_and_then_the_rows(error, logged):
    lm = tiny.lm("gpt2", batch_size=8)
    with limit_memory(lm, 100, error):
        scored = open_model(lm).score_answers(MANY)
        assert "tokens per pass" in logged.text
        assert "with rows of" in logged.text
        logged.clear()
        open_model(lm).score_answers(MANY)
        assert not logged.text  # the smaller sizes are kept
    assert_equals_naive(lm, MANY, scored)


def test_a_masked_model_goes_on_too():
    lm, text = tiny.lm("bert"), "The city of Lyon lies in France, and Peru does not."
    with limit_memory(lm, 50, torch.OutOfMemoryError()):
        (scores,) = open_model(lm).score_sentences([Sentence((text,))])
    naive.assert_matches(scores, [naive.pseudo_likelihood(lm, text)])


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (torch.OutOfMemoryError(), KprobeError, "Out of memory on a single row"),
        (RuntimeError("something else"), RuntimeError, "something else"),
    ],
)
def test_what_no_halving_can_mend_stops_the_run(error, raised, message):
    lm = tiny.lm("gpt2")
    with limit_memory(lm, 100, error), pytest.raises(raised, match=message):
        open_model(lm).score_answers(LONG)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.01)])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_half_precision_packs_and_stays_near_the_naive_loop(family, dtype, tolerance, tmp_path):
    lm = load_model(tiny.save(family, tmp_path), dtype=dtype)
    for gap, scores in zip(LONG, open_model(lm).score_answers(LONG), strict=True):
        expected = [naive.causal_answer(lm, gap.before, answer) for answer in gap.answers]
        naive.assert_matches(scores, expected, tolerance)
    assert open_model(lm).settings()["dtype"] == dtype
    assert not open_model(lm).take_notes()


@pytest.mark.parametrize("embeddings", ["cpu", "disk"])
def test_a_device_map_that_offloads_layers_changes_no_score(embeddings, tmp_path):
    folder = tiny.save("llama", tmp_path / "model")
    places = {"model.embed_tokens": embeddings, "model.layers.0": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    spread = AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path
    )
    lm = load_model(spread, tokenizer=folder)
    assert lm.model.lm_head.weight.is_meta
    assert open_model(lm).weights_hash() == open_model(load_model(folder)).weights_hash()
    assert_equals_naive(load_model(folder), LONG, open_model(lm).score_answers(LONG))
    with pytest.raises(KprobeError, match="offloaded"):
        open_model(lm).require(["weights"], "ROME")


@pytest.mark.parametrize("style", ["bytes", "pieces", "words"])
def test_the_direct_call_gives_the_tokens_that_transformers_gives(style):
    tokenizer = tiny.tokenizer(style)
    texts = ["Peru is in Asia. " * 3, "", " é[MASK]<s><|endoftext|>"]
    tokenizer("a", truncation=True, max_length=4)  # the library remembers this
    encoder = TransformersEncoder(tokenizer, add_special=False)
    assert encoder._is_plain_fast_tokenizer
    found = encoder.encode(texts)
    expected = tokenizer(texts, add_special_tokens=False, split_special_tokens=True).input_ids
    assert found == list(map(tuple, expected))
