"""The engines for vLLM: in this process, or behind OpenAI's completions API.

Other servers with that API work too, but can only score whole answers.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from itertools import chain
from typing import Any

import numpy as np
from more_itertools import chunked

from lm_eval_kprobe.models.engines.base import MOST_CHOSEN_TOKENS, BadReplyError, Engine, TokenQuery
from lm_eval_kprobe.models.engines.client import Client
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import Tokens

_PROMPTS_PER_CALL = 64
# One list of tokens serves all prompts of a call. Short lists are joined, up to this length.
_JOINED_TOKENS = 16


class Vllm(Engine):
    """Hands vLLM all questions at once, and lets its scheduler make the batches."""

    most_tokens = MOST_CHOSEN_TOKENS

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
        """Let vLLM write one token after each prompt, with that prompt's sampling parameters."""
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


class CompletionsServer(Engine):
    """Scores tokens through /v1/completions. `batch` is the most prompts in one request."""

    most_tokens = MOST_CHOSEN_TOKENS

    def __init__(self, client: Client, url: str, model: str, *, engine: str, batch: int) -> None:
        self._client, self._url, self._model = client, url, model
        self._batch = max(batch, _PROMPTS_PER_CALL) if engine.startswith("vllm") else batch
        self.settings = {"engine": engine}

    def next_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        calls = list(self._batches(questions))
        self.requests_sent += len(questions)
        replies = self._client.each(self._score_chosen_tokens, calls)
        found = dict(zip(chain(*calls), chain(*replies), strict=True))
        return [found[question] for question in questions]

    def answer_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        self.requests_sent += len(questions)
        return list(chain(*self._client.each(self._echo, list(chunked(questions, self._batch)))))

    def _batches(self, questions: Sequence[TokenQuery]) -> Iterator[list[TokenQuery]]:
        """Group queries into requests, so that those in one share their candidate tokens."""
        call: list[TokenQuery] = []
        tokens: set[int] = set()
        for question in sorted(questions, key=lambda q: q[1] if len(q[1]) > _JOINED_TOKENS else ()):
            joined = tokens.union(question[1])
            if call and (
                len(call) == self._batch or len(joined) > max(_JOINED_TOKENS, len(question[1]))
            ):
                yield call
                call, joined = [], set(question[1])
            call.append(question)
            tokens = joined
        yield call

    def _score_chosen_tokens(self, call: Sequence[TokenQuery]) -> list[Floats]:
        """Request the log-probabilities of given next tokens, with NaN for any not returned."""
        tokens = sorted({token for _, own in call for token in own})
        prompts = [prefix for prefix, _ in call]
        try:
            replies = self._post(prompts, logprob_token_ids=tokens, return_tokens_as_token_ids=True)
            listed = [reply["top_logprobs"][0] for reply in replies]
            return [
                np.array([float(scores.get(f"token_id:{token}", np.nan)) for token in own])
                for scores, (_, own) in zip(listed, call, strict=True)
            ]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise BadReplyError("it ignores logprob_token_ids, or gives no numbers") from error

    def _echo(self, call: Sequence[TokenQuery]) -> list[Floats]:
        """Score whole answers, by letting the server echo them with their log-probabilities."""
        try:
            replies = self._post([prefix + answer for prefix, answer in call], echo=True)
            found = []
            for reply, (prefix, answer) in zip(replies, call, strict=True):
                # The prompt's tokens, and then the one that was generated, unless it ends the text.
                scores, end = reply["token_logprobs"], len(prefix) + len(answer)
                if len(scores) - end not in (0, 1):
                    raise ValueError
                found.append(np.array([float(score) for score in scores[len(prefix) : end]]))
        except (LookupError, TypeError, ValueError) as error:
            raise BadReplyError("it ignores `echo`, or leaves out some of its scores") from error
        return found

    def _post(self, prompts: Sequence[Tokens], **asked: object) -> list[Any]:
        """Ask for one token after each prompt, and return each prompt's `logprobs`."""
        body = {"model": self._model, "prompt": prompts, "max_tokens": 1, "temperature": 0}
        reply = self._client.request(self._url, body | {"logprobs": 1} | asked)
        if "choices" not in reply:
            raise BadReplyError(f"{self._url} answers {reply!r:.200}")
        return [choice["logprobs"] for choice in sorted(reply["choices"], key=lambda c: c["index"])]
