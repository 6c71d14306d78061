"""A causal model behind an engine."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import not_

import numpy as np
from more_itertools import chunked, split_into
from transformers import PreTrainedModel

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.models.answers import ScoreRequest
from lm_eval_kprobe.models.base import Capability, Origin
from lm_eval_kprobe.models.causal import CausalModel
from lm_eval_kprobe.models.engines.base import (
    BadReplyError,
    Engine,
    TokenQuery,
    has_fast_call,
    require_no_positive,
    token_by_token,
)
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.queries import Bools, Floats, Gap
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens

# In the time of one token: what a request costs by itself, and the most that a prefix cache, which
# works in whole blocks, leaves to compute again.
_REQUEST_COST = 10
_UNCACHED_TOKENS = 16
# Enough to fill any engine's batches, and few enough to hold in memory.
_QUESTIONS_PER_CALL = 16_384


class EngineModel(CausalModel):
    """A causal model that an engine runs. It scores token by token or whole answers, by cost."""

    keeps_context = True

    def __init__(
        self,
        engine: Engine,
        encoder: TextEncoder,
        origin: Origin,
        *,
        prefix: Tokens,
        length: int,
        module: PreTrainedModel | None = None,
        is_greedy: Callable[[Sequence[TokenQuery]], list[bool]] | None = None,
    ) -> None:
        """Wrap an inference engine such as vLLM, and test which of its scoring calls work.

        `length` is its context length. `module` has the weights, if they are in this process.
        `is_greedy` tells whether greedy decoding gives each answer.
        """
        self._engine, self._length, self._module = engine, length, module
        self._is_greedy = is_greedy
        self.can_prune = has_fast_call(engine, encoder, origin.name)
        self.asks_piece_by_piece = engine.gives_totals_only
        # To score a whole answer, the engine must read its last token too.
        super().__init__(encoder, origin, prefix=prefix, window=length - 2 + self.can_prune)

    def settings(self) -> dict[str, str]:
        path = "harness" if self._engine.gives_totals_only else "echo"
        own = {"scorer": "chosen_tokens" if self.can_prune else path, **self._engine.settings}
        return own | super().settings()

    def lacks(self, capability: Capability) -> str | None:
        can_rank = capability == "token_ranks" and self._is_greedy
        return None if can_rank else super().lacks(capability)

    def ranks_first(self, gaps: Sequence[Gap]) -> list[Bools]:
        if self._is_greedy is None:
            return super().ranks_first(gaps)
        asked = [
            token_by_token((r.context, r.answers.answers[0])) for r in map(self.tokenise, gaps)
        ]
        found = self._is_greedy(list(chain.from_iterable(asked))) if asked else []
        self.requests_sent += len(found)
        return list(map(np.array, split_into(found, map(len, asked))))

    def weights_hash(self) -> str | None:
        return None if self._module is None else checksum(self._module)

    def read(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        before = self._engine.requests_sent
        by_node = [self._is_cheaper_by_node(request) for request in requests]
        nodes = iter(self._score_by_node(list(compress(requests, by_node))))
        answers = iter(self._score_by_answer(list(compress(requests, map(not_, by_node)))))
        self.requests_sent += self._engine.requests_sent - before
        return [next(nodes if is_by_node else answers) for is_by_node in by_node]

    def _is_cheaper_by_node(self, request: ScoreRequest) -> bool:
        """Tell whether a query per distinct prefix costs less than a query per whole answer."""
        if not (self.can_prune and self._engine.scores_answers):
            return self.can_prune
        if request.input_length + 2 > self._length:
            return True
        answers, context = request.answers, len(request.context)
        by_answer = len(answers.lengths) * (_REQUEST_COST + context) + len(answers.flat)
        node = _REQUEST_COST + min(_UNCACHED_TOKENS, request.input_length)
        return context + len(np.unique(request.stems)) * node < by_answer

    def _score_by_node(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        """Return the tokens' log-probabilities, from one next-token query per distinct prefix."""
        wanted: defaultdict[Tokens, dict[int, float]] = defaultdict(dict)
        cells = []
        for request in requests:
            stems, spelled = request.stems.tolist(), request.answers.stem_tokens
            nodes = {stem: wanted[request.context + spelled[stem]] for stem in set(stems)}
            own = list(zip(map(nodes.__getitem__, stems), request.targets.tolist(), strict=True))
            cells.append(own)
            for node, token in own:
                node[token] = math.nan
        # In order, so that an engine's prefix cache still holds what neighbours share.
        questions = [
            (prefix, tuple(tokens))
            for prefix in sorted(wanted)
            for tokens in chunked(sorted(wanted[prefix]), self._engine.most_tokens)
        ]
        left_out: list[TokenQuery] = []
        for (prefix, tokens), found in _ask_in_chunks(self._engine.next_logprobs, questions):
            wanted[prefix].update(zip(tokens, found.tolist(), strict=True))
            left_out += [(prefix, (tokens[place],)) for place in np.flatnonzero(np.isnan(found))]
        if left_out:
            warn_once(
                "The engine leaves out the scores of some chosen tokens, as vLLM does under "
                "speculative decoding. Each gets a request of its own, which is exact, but slower."
            )
        for (prefix, (token,)), found in _ask_in_chunks(self._engine.answer_logprobs, left_out):
            wanted[prefix][token] = found.item()
        return [np.array([node[token] for node, token in own]) for own in cells]

    def _score_by_answer(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        """Return the requested tokens' log-probabilities, from one query per whole answer."""
        pairs = [[(r.context, answer) for answer in r.answers.answers] for r in requests]
        questions = sorted(set(chain.from_iterable(pairs)))
        found = dict(_ask_in_chunks(self._engine.answer_logprobs, questions))
        return [
            np.concatenate([found[pair] for pair in own])[request.places]
            for request, own in zip(requests, pairs, strict=True)
        ]


def _ask_in_chunks(
    call: Callable[[Sequence[TokenQuery]], list[Floats]], questions: Sequence[TokenQuery]
) -> Iterator[tuple[TokenQuery, Floats]]:
    """Run `call` on chunks of queries, and yield (query, scores). Raise on a bad reply."""
    for part in chunked(questions, _QUESTIONS_PER_CALL):
        try:
            found = call(part)
            require_no_positive(np.concatenate(found))
        except BadReplyError as error:
            raise KprobeError(
                f"The engine no longer gives scores: {error}. Check its log. With --use_cache, the "
                "same command goes on where this one stopped."
            ) from error
        yield from zip(part, found, strict=True)
