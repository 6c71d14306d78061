"""Paraphrases prompts by back-translation (Jiang et al. 2020)."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from more_itertools import flatten, unique_everseen

from lm_eval_kprobe.common import KprobeError, explaining_errors, suggestion

DEFAULT_TRANSLATOR = "Helsinki-NLP/opus-mt-{source}-{target}"

Translate = Callable[[str, str, str], list[tuple[str, float]]]
"""From a text, its language and the target language to translations and their log-probabilities."""

# For models that are told in words what to do.
_LANGUAGES = {
    **{"de": "German", "en": "English", "es": "Spanish", "fr": "French", "it": "Italian"},
    **{"nl": "Dutch", "pt": "Portuguese", "ro": "Romanian"},
}
# Translators mangle brackets, but carry a lone capital letter through.
_LETTER = re.compile(r"\b([XY])\b")
_MAX_TOKENS = 48


def paraphrases(
    prompts: Sequence[str], translate: Translate, pivots: Sequence[str]
) -> list[tuple[str, float]]:
    """Back-translate prompts via each pivot. Return (new prompt, log-probability), best first."""
    trips = (_round_trips(prompt, translate, pivot) for prompt in prompts for pivot in pivots)
    ranked = sorted(flatten(trips), key=lambda trip: (-trip[1], trip[0]))
    return [trip for trip in unique_everseen(ranked, key=itemgetter(0)) if trip[0] not in prompts]


def _round_trips(prompt: str, translate: Translate, pivot: str) -> Iterator[tuple[str, float]]:
    """Yield (back-translation via `pivot`, log-probability) for those that keep [X] and [Y]."""
    plain = prompt.replace("[X]", "X").replace("[Y]", "Y")
    if not _has_one_x_and_one_y(plain):
        raise KprobeError(
            f"Cannot paraphrase {prompt!r}: the translator reads [X] and [Y] as X and Y, so the "
            "prompt may have no other X or Y, and no letter joined to them. Reword it."
        )
    for foreign, there in translate(plain, "en", pivot):
        for text, back in translate(foreign, pivot, "en"):
            if _has_one_x_and_one_y(text):
                yield _LETTER.sub(r"[\1]", text), there + back


def _has_one_x_and_one_y(text: str) -> bool:
    return sorted(_LETTER.findall(text)) == ["X", "Y"]


def beam_search(
    name: str, beams: int, device: str | None, text: str, source: str, target: str
) -> list[tuple[str, float]]:
    """Translate a text with the model `name`. Return each beam's text and log-probability.

    The name holds {source} and {target} if there is one model per direction.
    """
    directed = name.replace("{source}", source).replace("{target}", target)
    if directed == name:
        for code in (source, target):
            if code not in _LANGUAGES:
                raise KprobeError(
                    f"{name} does not know the language {code!r}. {suggestion(code, _LANGUAGES)}"
                )
        text = f"translate {_LANGUAGES[source]} to {_LANGUAGES[target]}: {text}"
    tokenizer, model = _load_translator(directed, device)
    found = model.generate(
        **tokenizer(text, return_tensors="pt").to(model.device),
        num_beams=beams,
        num_return_sequences=beams,
        do_sample=False,
        max_length=_MAX_TOKENS,
        length_penalty=0.0,  # so that a sequence's score is its log-probability
        output_scores=True,
        return_dict_in_generate=True,
    )
    texts = tokenizer.batch_decode(found.sequences, skip_special_tokens=True)
    return list(zip(map(str.strip, texts), found.sequences_scores.tolist(), strict=True))


@cache
def _load_translator(name: str, device: str | None) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    advice = "Check --pivot and the network, or name another model or a folder with --translator."
    with explaining_errors(f"the translator {name}", advice):
        model = AutoModelForSeq2SeqLM.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
    return tokenizer, model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
