"""`--model kprobe`: the harness's Hugging Face backend, with masked models and our fast paths."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate.state import AcceleratorState, PartialState, is_initialized
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from more_itertools import chunked
from tqdm.auto import tqdm
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    PretrainedConfig,
)
from transformers.models.auto import modeling_auto

from lm_eval_kprobe.common import KprobeError, explaining_errors, log, print_errors_plainly
from lm_eval_kprobe.harness.adapters import holds_reader, local_model, open_model
from lm_eval_kprobe.harness.batches import placed
from lm_eval_kprobe.harness.model_files import ModelFiles, explaining_tokenizer_errors
from lm_eval_kprobe.models.answers import AnswerTokens, ScoreRequest
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.decoder import LocalCausalModel
from lm_eval_kprobe.models.local.forward import Readout, input_device
from lm_eval_kprobe.models.local.masked import MaskedModel, is_masked
from lm_eval_kprobe.models.local.network import evaluating
from lm_eval_kprobe.models.queries import Sentence
from lm_eval_kprobe.models.source import storable_arguments
from lm_eval_kprobe.models.tokens import Tokens, require_vocabulary

T = TypeVar("T")
TokenisedRequest = tuple[tuple[str, str] | None, list[int], list[int]]

_REQUESTS_PER_STEP = 256
_LANGUAGE_HEADS = ("MaskedLM", "PreTraining", "LMHead")
_MODEL_API = {
    name for name in (*dir(Model), "kind", "encoder", "origin") if not name.startswith("_")
}


@contextmanager
def _left_unchanged(model: object) -> Iterator[None]:
    """Keep HFLM from ending a model's training mode, and from tying its weights again.

    Tying would overwrite the output layer of a user's Flan-T5.
    """
    with ExitStack() as stack:
        if isinstance(model, torch.nn.Module):
            stack.enter_context(evaluating(model))
            vars(model)["tie_weights"] = lambda: None
            stack.callback(vars(model).pop, "tie_weights")
        yield


def _training_precision(model: object) -> torch.dtype | None:
    """Return the precision in which Accelerate runs a model that it has prepared for training."""
    if not (hasattr(model, "_original_forward") and is_initialized()):
        return None
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(AcceleratorState().mixed_precision)


class KprobeLM(HFLM):
    """The harness's `HFLM`, which here also loads masked models, readers and adapters."""

    mixed_precision_dtype: torch.dtype | None

    @classmethod
    def create_from_arg_obj(cls, *args: Any, **kwargs: Any) -> Any:
        """Build the model for the `lm_eval` command, and print our errors without a traceback."""
        print_errors_plainly()  # this is how the lm_eval command builds its model
        return super().create_from_arg_obj(*args, **kwargs)

    def __init__(self, pretrained: Any, *args: Any, **kwargs: Any) -> None:
        """Take the arguments of `HFLM`. `pretrained` may also name a PEFT adapter."""
        pretrained = os.fspath(pretrained) if isinstance(pretrained, os.PathLike) else pretrained
        arguments = {"pretrained": pretrained, **kwargs}
        self.stored_arguments = None if args else storable_arguments(arguments)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
            # Without this, Accelerate takes every CPU rank for the only one. The timeout is HFLM's.
            PartialState(cpu=True, timeout=timedelta(weeks=52))
        if arguments.get("parallelize") and not torch.accelerator.is_available():
            log.warning("parallelize=True spreads a model over GPUs. There is none: using the CPU.")
            arguments |= {"parallelize": False, "device": "cpu"}
        with explaining_errors(getattr(pretrained, "name_or_path", pretrained)):
            if isinstance(pretrained, str):
                self._load(ModelFiles.find(placed(arguments)), *args)
            else:
                with _left_unchanged(arguments.pop("pretrained")):
                    super().__init__(pretrained, *args, **arguments)
        if not (self.mixed_precision_dtype or holds_reader(self)):
            self.mixed_precision_dtype = _training_precision(self.model)
        if hasattr(self, "accelerator"):
            self._rank = self.accelerator.process_index
            self._world_size = self.accelerator.num_processes

    def _load(self, files: ModelFiles, *args: Any) -> None:
        """Let the harness load the base model, and then put any adapter on it."""
        arguments = dict(files.arguments)
        super().__init__(arguments.pop("pretrained"), *args, **arguments)
        if files.adapter:
            self._model, self.peft = files.with_adapter(self.model), files.adapter
        if arguments.get("device_map"):
            self._device = input_device(self.model)

    def __getattr__(self, name: str) -> Any:
        """Forward `Model`'s public attributes to the wrapped `Model`, if `HFLM` lacks them."""
        if name in _MODEL_API:
            return getattr(open_model(self), name)
        return self.__getattribute__(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_MODEL_API})

    def _create_tokenizer(self, pretrained: Any, tokenizer: Any, **kwargs: Any) -> None:
        """Load the tokenizer, and refuse a missing one before any weights load."""
        with explaining_tokenizer_errors(tokenizer or self.config.name_or_path):
            super()._create_tokenizer(pretrained, tokenizer, **kwargs)
        require_vocabulary(self.tokenizer)

    def _get_accelerate_args(self, **kwargs: Any) -> dict[str, Any]:
        """Return `HFLM`'s placement arguments, keeping a user's `device_map` and offload folder."""
        chosen: dict[str, Any] = super()._get_accelerate_args(**kwargs)
        if kwargs["device_map"]:
            chosen |= {key: kwargs[key] for key in ("device_map", "offload_folder")}
        return chosen

    def _detect_batch_size(self, *args: Any, **kwargs: Any) -> int:
        """Return 1 on a CPU, and otherwise the largest batch size that `HFLM` finds to fit."""
        return 1 if self.device.type == "cpu" else int(super()._detect_batch_size(*args, **kwargs))

    def _get_backend(self, config: PretrainedConfig, *args: Any, **kwargs: Any) -> None:
        """Choose the transformers class to load. Refuse an encoder saved without its head."""
        if holds_reader(self):
            self.AUTO_MODEL_CLASS = AutoModelForQuestionAnswering
            return
        if _also_reads_images(config):
            self.backend, self.AUTO_MODEL_CLASS = "causal", AutoModelForImageTextToText
            return
        if not is_masked(config):
            super()._get_backend(config, *args, **kwargs)
            return
        saved_as = config.architectures or ()
        if saved_as and not any(head in name for name in saved_as for head in _LANGUAGE_HEADS):
            raise KprobeError(
                f"{config.name_or_path} was saved as {saved_as[0]}, without the layer that "
                "predicts words. Use the masked language model that it was tuned from."
            )
        self.AUTO_MODEL_CLASS = AutoModelForMaskedLM

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Score continuations. A masked model gives their pseudo-log-likelihood."""
        self._refuse_extractive_qa_model()
        if not isinstance(model := local_model(self), MaskedModel):
            return list(super().loglikelihood(requests, disable_tqdm))

        def masked_token_scores(pairs: Sequence[tuple[str, str]]) -> list[Readout]:
            sentences = [Sentence((text,), given=context) for context, text in pairs]
            return [readout for readout, _ in model.read(sentences, "original")]

        pairs = [request.args for request in requests]
        return self._score_in_steps(pairs, pairs, masked_token_scores, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[TokenisedRequest], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[tuple[float, bool]]:
        """Answer lm-eval's tokenised loglikelihood requests, computing shared prefixes once."""
        model = local_model(self)
        if self.backend != "causal" or not isinstance(model, LocalCausalModel):
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, **kwargs))

        def token_scores(pairs: Sequence[tuple[Tokens, Tokens]]) -> list[Readout]:
            return model.read_out(
                [ScoreRequest(start, AnswerTokens([answer])) for start, answer in pairs]
            )

        pairs = [self._cut_to_window(context, answer) for _, context, answer in requests]
        cache_keys = [texts for texts, _, _ in requests]
        return self._score_in_steps(pairs, cache_keys, token_scores, disable_tqdm)

    def loglikelihood_rolling(self, *args: Any, **kwargs: Any) -> list[float]:
        """Score whole texts as `HFLM` does, but refuse a masked model or a reader."""
        self._require_causal("perplexity")
        return list(super().loglikelihood_rolling(*args, **kwargs))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Generate as `HFLM` does, but refuse a masked model or a reader."""
        self._require_causal("generation")
        return list(super().generate_until(requests, disable_tqdm))

    def _refuse_extractive_qa_model(self) -> None:
        if holds_reader(self):
            local_model(self).require(["scores"], "A task of the harness")

    def _require_causal(self, work: str) -> None:
        self._refuse_extractive_qa_model()
        if is_masked(self.config):
            raise KprobeError(f"A masked model cannot run {work} tasks. Leave those out.")

    def _cut_to_window(self, context: list[int], answer: list[int]) -> tuple[Tokens, Tokens]:
        """Return (context, answer), with the context truncated on the left to fit the window."""
        room = self.max_length + 1 - len(answer)
        if not answer or room < 1:
            raise KprobeError(
                f"A continuation has {len(answer)} tokens; it needs 1 to {self.max_length}. "
                "Check the task's choices."
            )
        if len(context) > room:
            log.warning("Cutting %d tokens from the left of a prompt.", len(context) - room)
        return tuple(context[-room:]), tuple(answer)

    def _score_in_steps(
        self,
        pairs: Sequence[tuple[T, T]],
        cache_keys: Sequence[tuple[str, str] | None],
        read: Callable[[Sequence[tuple[T, T]]], list[Readout]],
        quiet: bool,
    ) -> list[tuple[float, bool]]:
        """Return each pair's (log-probability, is greedy), scored in chunks and then cached."""
        # Sorting brings the requests that share a prefix into the same step.
        order = sorted(range(len(pairs)), key=pairs.__getitem__)
        answers = {}
        with tqdm(total=len(order), desc="Scoring", disable=quiet or self.rank > 0) as progress:
            for step in chunked(order, _REQUESTS_PER_STEP):
                for i, readout in zip(step, read([pairs[i] for i in step]), strict=True):
                    answers[i] = (float(readout.logprobs.sum()), bool(readout.is_greedy.all()))
                    if cache_keys[i] is not None:
                        self.cache_hook.add_partial("loglikelihood", cache_keys[i], answers[i])
                progress.update(len(step))
        return [answers[i] for i in range(len(pairs))]


def _also_reads_images(config: PretrainedConfig) -> bool:
    """Tell whether a causal model loads only as an image-text-to-text model, like Mistral 3."""
    return (
        config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and not getattr(config, "is_encoder_decoder", False)
    )
