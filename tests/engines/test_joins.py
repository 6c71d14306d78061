"""Answers that are written together with the words around them."""

from pathlib import Path

import naive
import pytest
from lm_eval.api.model import LM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from probing import pretrained
from servers import Completions, serving

from lm_eval_kprobe import evaluate

pytestmark = pytest.mark.slow

FILES = Path(__file__).parent / "files"
SMALL = "distilbert/distilgpt2"


class TextOnly(LM):
    """A backend without a tokenizer."""

    generate_until = loglikelihood_rolling = None

    def loglikelihood(self, requests):
        return pretrained(SMALL).loglikelihood(requests)


def own_facts(name, **more):
    return {"facts": FILES / f"{name}.csv", "prompts": FILES / f"{name}-prompt.txt", **more}


@pytest.mark.usefixtures("_short_fingerprint")
@pytest.mark.parametrize("backend", ["local", "unpruned", "harness", "server", "text"])
def test_all_candidates_are_scored_from_the_same_point(backend):
    model, options = pretrained(SMALL), own_facts("suffix")
    with serving(Completions(model, has_chosen_tokens=True)) as address:
        if backend == "server":
            model = LocalCompletionsAPI(f"{address}/v1/completions", model=SMALL)
        elif backend == "text":
            model = TextOnly()
        elif backend != "local":
            options["scorer"] = backend
        assert evaluate(model, "kprobe_lama_manual", options=options).metrics["acc"].value == 1


def test_a_masked_model_sees_an_ending_as_part_of_the_hidden_word():
    bert = pretrained("google-bert/bert-base-cased")
    result = evaluate(bert, "kprobe_lama_manual", limit=1, options=own_facts("plural"))
    (outcome,), tokenizer = result.outcomes, bert.tokenizer
    word, score = outcome.details["top"][0]
    tokens = [
        "[CLS]",
        *tokenizer.tokenize(outcome.question.partition("___")[0]),
        word,
        "##s",
        ".",
        "[SEP]",
    ]
    (expected,) = naive.masked_scores(
        bert, tokenizer.convert_tokens_to_ids(tokens), [len(tokens) - 4]
    )
    assert score == pytest.approx(expected, abs=1e-3)
