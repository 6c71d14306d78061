"""The real llama-server, on SmolLM2-135M-Instruct in float32."""

import os
from pathlib import Path

import naive
import pytest
from harness_run import QUICK_OPTIONS, docs, harness, record
from lm_eval.models.gguf import GGUFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from probing import pretrained
from servers import started
from support import missing

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.loading import NamedModel
from lm_eval_kprobe.models.causal import USER_TURN
from lm_eval_kprobe.models.engines import model as engine_model
from lm_eval_kprobe.models.queries import Gap

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = [
    "kprobe_lama_manual",
    "kprobe_counterfact_ike",
    "kprobe_commonsense_pmi",
    "kprobe_dual_sub",
]
# The second has tokens that are only a part of a character.
GAPS = [Gap("The capital of Peru is ", ("Lima", "La Paz")), Gap("Tokyo is written ", ("東京", "x"))]


def assert_scores_alike(served, local):
    for found, expected in zip(served.score_answers(GAPS), local.score_answers(GAPS), strict=True):
        assert found.lengths.tolist() == expected.lengths.tolist()
        assert found.totals == pytest.approx(expected.totals, abs=2e-3)


def program_and_file():
    program, file = (os.environ.get(f"KPROBE_TEST_{name}") for name in ("LLAMA_SERVER", "GGUF"))
    if not (program and file):
        missing("KPROBE_TEST_LLAMA_SERVER and KPROBE_TEST_GGUF name no program and no model")
    return program, file


class NextGGUFLM(GGUFLM):
    """Keeps its address and the model's name as the harness's class does after 0.4.13."""

    def __init__(self, base_url, model):
        super().__init__(base_url)
        self.server_url, self.model = base_url, model
        vars(self).pop("base_url", None)


def test_a_server_with_several_models_and_a_key(tmp_path, monkeypatch):
    program, file = program_and_file()
    for name in ("first", "second"):
        (tmp_path / f"{name}.gguf").symlink_to(Path(file).resolve())
    command = [program, "--models-dir", tmp_path, "--api-key", "sesame", "--no-warmup"]
    command += ["-np", "1", "-c", "256", "-t", "1", "--no-webui"]
    monkeypatch.delenv("LLAMA_API_KEY", raising=False)
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))  # whose models it would list too
    with started(command, tmp_path / "log") as url:
        with pytest.raises(KprobeError, match="LLAMA_API_KEY"):
            open_model(GGUFLM(url))
        for variable in ("LLAMA_API_KEY", "OPENAI_API_KEY"):
            monkeypatch.setenv(variable, "sesame")
        for lm in (GGUFLM(url), NextGGUFLM(url, "third")):
            with pytest.raises(KprobeError, match=r"model=NAME: .*first, second"):
                open_model(lm)

        # The self-check, which the test below runs, takes most of the time.
        monkeypatch.setattr(engine_model, "has_fast_call", lambda *_: True)
        for lm in (
            NamedModel.parse(f"gguf:second,base_url={url}", "").load(),
            NextGGUFLM(url, "second"),
            LocalCompletionsAPI(f"{url}/v1/completions", model="second", tokenizer=MODEL),
        ):
            model = open_model(lm)
            lima, la_paz = model.score_answers(GAPS[:1])[0].totals
            assert (model.name, lima > la_paz) == ("second", True)
            assert model.generate(["1, 2, 3,"], max_tokens=2) == [" 4"]


# One test, so that one server serves all of it.
@pytest.mark.usefixtures("_short_fingerprint")
def test_llama_server_gives_what_transformers_gives(published, tmp_path):
    program, file = program_and_file()
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = [program, "-m", file, "-np", "1", "-c", "2048", "-t", "1", "--no-webui", *exact]
    lm, options = pretrained(MODEL), QUICK_OPTIONS | {"relations": ["P30"]}
    with started(command, tmp_path / "log") as address:
        gguf = GGUFLM(address)
        served, local = (harness(model, FAMILIES, options, limit=1) for model in (gguf, lm))
        for task in FAMILIES:
            (found,), (expected,) = docs(served, task), docs(local, task)
            assert found["prediction"] == expected["prediction"]
            assert found["values"] == pytest.approx(expected["values"], abs=5e-3)
        settings, at_home = (record(r, FAMILIES[0])["model"]["settings"] for r in (served, local))
        assert settings["engine"].startswith("llama.cpp")
        assert [settings[key] for key in ("bos", "tokenizer")] == [
            at_home["bos"],
            at_home["tokenizer"],
        ]

        assert_scores_alike(open_model(gguf), open_model(lm))
        completions = LocalCompletionsAPI(f"{address}/v1/completions", model=MODEL)
        assert_scores_alike(open_model(completions), open_model(lm))
        for client in (gguf, completions):
            with pytest.raises(KprobeError, match="`echo`"):
                open_model(client, force_harness=True)

        expected = open_model(lm).generate(prompts := ["Peru lies in", "1, 2, 3,"], max_tokens=4)
        assert open_model(gguf).generate(prompts, max_tokens=4) == expected
        in_words = harness(gguf, ["kprobex_mini_generate"], {"max_tokens": 2}, limit=1)
        # The file has no chat template, and the server's stand-in is not taken for one.
        assert "chat" not in record(in_words, "kprobex_mini_generate")["model"]["settings"]

        # The file has a template of its own, without the original's system message.
        chat = open_model(gguf, chat=True)
        (scores,) = chat.score_answers([Gap("Peru is in ", ("South America",))])
        start = f"<|im_start|>user\n{USER_TURN}<|im_end|>\n<|im_start|>assistant\nPeru is in "
        naive.assert_matches(scores, [naive.causal_answer(lm, start, "South America")], 2e-3)
