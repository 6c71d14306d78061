from functools import partial

import pytest
import tiny
import torch
import transformers

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.mining.paraphrasing import beam_search, paraphrases

TABLE = {
    "X lives in Y.": [("de1", -1.0), ("de2", -3.0)],
    "de1": [("X lives in Y.", -0.1), ("X dwells in Y.", -2.5), ("X and X in Y.", -0.2)],
    "de2": [("X resides in Y.", -0.1), ("X dwells in Y.", -2.0), ("Xavier in Y.", -0.1)],
}


def test_round_trips_are_ranked_by_the_product_and_must_keep_each_slot_once():
    found = paraphrases(["[X] lives in [Y]."], lambda text, *_: TABLE[text], ["de"])
    assert found == [("[X] resides in [Y].", -3.1), ("[X] dwells in [Y].", -3.5)]


def test_a_lone_letter_in_the_prompt_is_refused():
    with pytest.raises(KprobeError, match="no other X or Y"):
        paraphrases(["[X] is an X-ray of [Y]."], None, ["de"])


def test_a_marian_model_per_direction_gives_each_translation_its_log_probability(tmp_path):
    words = tiny.tokenizer("pieces")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": len(words)}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 1, "eos_token_id": 2}
    config = transformers.MarianConfig(
        **sizes, **ids, encoder_ffn_dim=8, decoder_ffn_dim=8, forced_eos_token_id=None
    )
    models = {}
    for seed, direction in enumerate(["en-de", "de-en"]):
        torch.manual_seed(seed)
        models[direction] = transformers.MarianMTModel(config).eval()
        # Only a few whole words are likely, and so is the end.
        likely = [2, *words.encode("in the of", add_special_tokens=False)]
        models[direction].final_logits_bias[0, likely] = 12 + torch.rand(len(likely))
        for part in (models[direction], words):
            part.save_pretrained(tmp_path / f"opus-mt-{direction}")

    translate = partial(beam_search, str(tmp_path / "opus-mt-{source}-{target}"), 3, "cpu")
    for direction, model in models.items():
        translations = translate("X lives in Y.", *direction.split("-"))
        assert len(translations) == 3
        for text, logprob in translations:
            labels = torch.tensor([[*words.encode(text, add_special_tokens=False), 2]])
            loss = model(**words("X lives in Y.", return_tensors="pt"), labels=labels).loss
            assert logprob == pytest.approx(-loss.item() * labels.shape[1], abs=1e-3)
    with pytest.raises(KprobeError, match="Could not load the translator"):
        translate("X lives in Y.", "en", "fr")
