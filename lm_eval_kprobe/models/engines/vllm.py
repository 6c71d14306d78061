"""vLLM in this process."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from lm_eval_kprobe.models.engines.base import BadReplyError, Engine, TokenQuery
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import Tokens


class Vllm(Engine):
    """Hands vLLM all questions at once, and lets its scheduler make the batches."""

    def __init__(self, llm: Any, lora_request: Any = None) -> None:
        self._llm, self._lora_request = llm, lora_request
        dtype = str(llm.llm_engine.model_config.dtype).removeprefix("torch.")
        self.settings = {"engine": f"vllm {version('vllm')}", "dtype": dtype}

    def next_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        requests = [(prefix, {"logprob_token_ids": list(ids)}) for prefix, ids in questions]
        try:
            outputs = zip(self._generate(requests), questions, strict=True)
            return [_chosen_scores(output, tokens) for output, (_, tokens) in outputs]
        except TypeError as error:
            raise BadReplyError(f"it has no working logprob_token_ids ({error!r:.80})") from error

    def answer_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        outputs = self._generate([(p + answer, {"prompt_logprobs": 0}) for p, answer in questions])
        return [
            np.array([output.prompt_logprobs[i][t].logprob for i, t in enumerate(answer, len(p))])
            for output, (p, answer) in zip(outputs, questions, strict=True)
        ]

    def _generate(self, requests: Sequence[tuple[Tokens, dict[str, Any]]]) -> list[Any]:
        from vllm import SamplingParams

        self.requests_sent += len(requests)
        greedy = partial(SamplingParams, max_tokens=1, temperature=0, detokenize=False)
        outputs: list[Any] = self._llm.generate(
            [{"prompt_token_ids": list(prompt)} for prompt, _ in requests],
            [greedy(**asked) for _, asked in requests],
            use_tqdm=False,
            lora_request=self._lora_request,
        )
        return outputs


def _chosen_scores(output: Any, tokens: Tokens) -> Floats:
    """Read the scores of some tokens from vLLM's output, with NaN for those that it lacks."""
    (given,) = output.outputs[0].logprobs or [{}]
    return np.array([given[token].logprob if token in given else np.nan for token in tokens])
