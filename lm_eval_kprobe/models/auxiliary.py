"""Helper models that prepare questions. They run on the CPU, so all machines ask the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

from lm_eval_kprobe.common import KprobeError, first_line
from lm_eval_kprobe.models.base import Model, Origin

T = TypeVar("T")

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_COHERENCY_MODEL = "openai-community/gpt2"


@dataclass(frozen=True)
class AuxiliaryModel(Generic[T]):
    """A helper model, with the hash by which a task's signature names it."""

    model: T
    weights_hash: str


@cache
def load_encoder(name: str) -> AuxiliaryModel[Any]:
    """Load the sentence encoder that measures how similar two texts are."""
    from sentence_transformers import SentenceTransformer

    from lm_eval_kprobe.models.local.checksum import signature_hash

    model = _load_or_explain(lambda: SentenceTransformer(name, device="cpu"), name, "encoder")
    return AuxiliaryModel(model, signature_hash(model))


@cache
def load_coherency_model(name: str) -> AuxiliaryModel[Model]:
    """Load the causal model that judges which wording of a triple reads best."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from lm_eval_kprobe.models.local.checksum import signature_hash
    from lm_eval_kprobe.models.local.decoder import LocalCausalModel
    from lm_eval_kprobe.models.local.masked import is_masked
    from lm_eval_kprobe.models.local.network import Network
    from lm_eval_kprobe.models.tokens import TransformersEncoder

    option = "coherency_model"
    model = _load_or_explain(
        lambda: AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), name, option
    )
    if is_masked(model.config):
        raise KprobeError(f"The {option} must be a causal model, and {name} is a masked one.")
    tokenizer = _load_or_explain(lambda: AutoTokenizer.from_pretrained(name), name, option)
    judge = LocalCausalModel(
        Network(model),
        TransformersEncoder(tokenizer),
        Origin(name),
        prefix=(tokenizer.convert_tokens_to_ids(tokenizer.bos_token or tokenizer.eos_token),),
        window=getattr(model.config, "max_position_embeddings", tokenizer.model_max_length),
    )
    return AuxiliaryModel(judge, signature_hash(model))


def _load_or_explain(load: Callable[[], T], name: str, option: str) -> T:
    """Call `load`, and turn a failure into a message about the helper model and its option."""
    try:
        return load()
    except (OSError, ValueError) as error:
        raise KprobeError(
            f"Could not load the helper model {name} ({first_line(error)}). Run `kprobe "
            f"data fetch` with a network, or set the option {option} to a local folder."
        ) from error
