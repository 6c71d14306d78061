"""Helper models that prepare questions. They run on the CPU, so all machines ask the same."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

from lm_eval_kprobe.common import KprobeError, explaining_errors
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

    with _loading(name, "encoder"):
        model = SentenceTransformer(name, device="cpu")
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

    with _loading(name, "coherency_model"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    if is_masked(model.config):
        raise KprobeError(f"The coherency_model must be causal, and {name} is a masked model.")
    judge = LocalCausalModel(
        Network(model),
        TransformersEncoder(tokenizer),
        Origin(name),
        prefix=(tokenizer.convert_tokens_to_ids(tokenizer.bos_token or tokenizer.eos_token),),
        window=getattr(model.config, "max_position_embeddings", tokenizer.model_max_length),
    )
    return AuxiliaryModel(judge, signature_hash(model))


def _loading(name: str, option: str) -> AbstractContextManager[None]:
    """Turn a failure to load the helper model `name` into a message that names its option."""
    advice = f"Run `kprobe data fetch` with a network, or set the option {option} to a folder."
    return explaining_errors(f"the helper model {name}", advice)
