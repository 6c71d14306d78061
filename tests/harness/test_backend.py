from types import SimpleNamespace

import naive
import pytest
import tiny
import torch
import transformers
from harness_run import harness, record
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.mamba_lm import MambaLMWrapper
from lm_eval.models.mistral3 import Mistral3LM
from lm_eval.models.optimum_lm import OptimumLM
from probing import noise

from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.harness import adapters
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.queries import Gap

PAIRS = [("Kenya is in", " Africa"), ("Kenya is in", " South America"), ("", "Fish can swim.")]


def requests(pairs):
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


def test_other_tasks_get_the_scores_of_the_hf_backend():
    network, words = tiny.model("llama")
    ours, theirs = (make(network, tokenizer=words, max_length=20) for make in (load_model, HFLM))
    context = ours.tok_encode("Kenya is in")
    greedy = int(naive.logprobs(ours, context)[-1].argmax())
    asked = requests([*PAIRS, ("A very long prompt. " * 9, "Yes")])
    tokenised = [(None, context, [greedy])]
    expected = theirs.loglikelihood(asked) + theirs._loglikelihood_tokens(tokenised)
    actual = ours.loglikelihood(asked) + ours._loglikelihood_tokens(tokenised)
    assert [score for score, _ in actual] == pytest.approx([s for s, _ in expected], abs=1e-4)
    assert [flag for _, flag in actual] == [flag for _, flag in expected]
    assert actual[-1][1]


def test_a_masked_model_serves_likelihoods_and_refuses_the_rest(tiny_checkpoints):
    lm = load_model(tiny_checkpoints["masked"])
    ((score, _),) = lm.loglikelihood(requests(PAIRS[2:]))
    assert score == pytest.approx(naive.pseudo_likelihood(lm, PAIRS[2][1]).sum(), abs=1e-4)
    with pytest.raises(KprobeError, match="cannot run generation"):
        lm.generate_until([])
    with pytest.raises(KprobeError, match="Remove that option"):
        evaluate(lm, "kprobex_mini_dual", options={"scorer": "harness"})


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_masked_checkpoint_under_hf_is_sent_to_our_backend(family, tmp_path):
    words = tiny.tokenizer("words")
    sizes = tiny.FAMILIES["bert"][1] | {"vocab_size": len(words)}
    config = transformers.AutoConfig.for_model(family, **sizes)
    for part in (transformers.AutoModelForMaskedLM.from_config(config), words):
        part.save_pretrained(tmp_path)
    with pytest.raises(KprobeError, match="--model kprobe"):
        harness(HFLM(str(tmp_path), device="cpu"), ["kprobex_mini_lama"])


def test_a_checkpoint_without_its_output_layer_is_refused(tmp_path):
    network, words = tiny.model("bert")
    for part in (network.base_model, words):
        part.save_pretrained(tmp_path)
    with pytest.raises(KprobeError, match="without the layer that predicts words"):
        load_model(str(tmp_path))


class BareBackend(LM):
    """The least that the harness asks of a backend: no tokenizer and no window."""

    loglikelihood_rolling = generate_until = None

    def loglikelihood(self, requests):
        return [(noise(*request.args), False) for request in requests]


def test_a_backend_without_a_tokenizer_runs_what_needs_no_token_counts():
    results = harness(BareBackend(), ["kprobex_mini_lama"], limit=8)
    assert record(results, "kprobex_mini_lama")["tested"] == 8
    with pytest.raises(KprobeError, match="backend has no tokenizer"):
        harness(BareBackend(), ["kprobex_mini_dual"], limit=1)


def test_a_text_that_a_server_would_cut_or_misread_is_not_sent():
    gap, tokenizer = Gap("Kenya is in ", ("Africa",)), tiny.tokenizer("bytes")
    tokens = len(tokenizer.encode("Kenya is in Africa"))
    for max_length, fits in [(tokens, False), (tokens + 1, True)]:
        backend = BareBackend()
        backend.tokenizer, backend.max_length = tokenizer, max_length
        assert open_model(backend).fits(gap) == fits
    (backend := BareBackend()).tokenizer = tokenizer
    with pytest.raises(KprobeError, match="special token"):
        open_model(backend).score_answers([Gap("The <|endoftext|> is in ", ("Paris",))])


@pytest.mark.parametrize("arguments", [{"dtype": "float33"}, {"dtyp": "float32"}])
def test_a_bad_model_argument_is_our_error(tiny_checkpoints, arguments):
    with pytest.raises(KprobeError, match="the model's arguments"):
        load_model(tiny_checkpoints["causal"], **arguments)


def test_a_backend_whose_scores_are_all_zero_is_refused():
    (backend := BareBackend()).loglikelihood = lambda requests: [(0.0, True)] * len(requests)
    with pytest.raises(KprobeError, match="every score is 0"):
        harness(backend, ["kprobex_mini_lama"], limit=1)


def assert_scores_as(lm, reference):
    gap = Gap("Kenya is in ", ("Asia", "South Africa"))
    (scores,) = open_model(lm).score_answers([gap])
    naive.assert_matches(
        scores, [naive.causal_answer(reference, gap.before, a) for a in gap.answers]
    )


def test_parallelize_without_a_gpu_says_so_and_runs(tiny_checkpoints, logged):
    lm = load_model(tiny_checkpoints["causal"], parallelize=True)
    assert_scores_as(lm, lm)
    assert ("There is none" in logged.text) != torch.accelerator.is_available()


def test_parallelize_gives_the_harness_a_real_device(tiny_checkpoints, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(HFLM, "_get_accelerate_args", lambda *_, **__: {"device_map": "auto"})
    lm = load_model(tiny_checkpoints["causal"], parallelize=True)
    assert_scores_as(lm, lm)


@pytest.mark.parametrize("load", [load_model, Mistral3LM])
def test_mistral_3_is_packed(load, tmp_path):
    text, words = tiny.model("mistral", sliding_window=None)
    vision = tiny.FAMILIES["bert"][1] | {"model_type": "pixtral", "head_dim": 16}
    config = transformers.Mistral3Config(text_config=text.config.to_dict(), vision_config=vision)
    for part in (transformers.Mistral3ForConditionalGeneration(config), words):
        part.save_pretrained(tmp_path)
    lm = load(pretrained=str(tmp_path), device="cpu")
    assert_scores_as(lm, lm)
    settings = evaluate(lm, "kprobex_mini_lama", limit=1).record.model.settings
    assert settings["scorer"] == "prefix_tree"
    assert not any(name.endswith("_because") for name in settings)


class CompiledModel:
    """Like OpenVINO's: it can be called and has a configuration, but it is no torch module."""

    def __init__(self, model):
        self.config, self._model = model.config, model

    def __call__(self, tokens):
        return self._model(tokens)


class ForeignModule(torch.nn.Module):
    """Like mamba_ssm's: a torch module that knows nothing of transformers."""

    def __init__(self, model):
        super().__init__()
        self.inner, self.tie_weights = model, lambda: None

    def forward(self, tokens):
        return SimpleNamespace(logits=self.inner(tokens).logits)


@pytest.mark.parametrize(
    ("backend", "wrap"), [(OptimumLM, CompiledModel), (MambaLMWrapper, ForeignModule)]
)
def test_another_runtime_gets_plain_requests(backend, wrap, tiny_checkpoints, monkeypatch):
    folder = tiny_checkpoints["causal"]
    reference = load_model(folder, device="cpu")
    model = wrap(reference.model)
    monkeypatch.setattr(backend, "_create_model", lambda lm, **_: setattr(lm, "_model", model))
    monkeypatch.setattr(
        MambaLMWrapper, "_get_config", lambda lm, *_, **__: setattr(lm, "_config", {})
    )
    lm = backend(pretrained=folder, tokenizer=folder, device="cpu")
    assert_scores_as(lm, reference)
    recorded = evaluate(lm, "kprobex_mini_lama", limit=1).record.model
    assert (recorded.name, recorded.settings["scorer"]) == (folder, "harness")


def test_hf_on_several_machines_is_refused(monkeypatch):
    network, words = tiny.model("gpt2")
    (lm := HFLM(network, tokenizer=words))._world_size = 4
    monkeypatch.setattr(adapters, "_gather_everywhere", lambda _: [0, 1, 0, 1])
    with pytest.raises(KprobeError, match="anew on each machine"):
        evaluate(lm, "kprobex_mini_lama", limit=4)
