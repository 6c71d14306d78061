"""Left-to-right models: turns questions into tokens, which an engine then scores."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from jinja2 import TemplateError

from lm_eval_kprobe.common import KprobeError, digest, first_line
from lm_eval_kprobe.models.answers import AnswerTokens, ScoreRequest, answer_tokeniser
from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.queries import (
    Floats,
    Gap,
    Pll,
    Ranking,
    Scores,
    Sentence,
    by_piece,
    checked,
    require_fit,
    require_tokens,
)
from lm_eval_kprobe.models.tokens import (
    ANCHOR,
    TextEncoder,
    Tokens,
    context_tokeniser,
    shared_length,
    split_trailing_space,
)
from lm_eval_kprobe.models.walk import AnswerTree, score_all, score_what_matters

USER_TURN = "Write some text."
_REPLY_MARK = "90001"
_SAMPLE_REPLY = "Peru is"


class ReplyEncoder(TextEncoder):
    """A tokenizer wrapper that encodes texts as the start of an assistant's chat reply."""

    def __init__(self, plain: TextEncoder, template_args: Mapping[str, Any]) -> None:
        self._plain, self.unknown_id = plain, plain.unknown_id
        before_reply = _template_before_reply(plain, template_args)
        text = before_reply.rstrip(" ")
        self._space = before_reply[len(text) :]  # tokenizers attach it to the reply's first word
        written = plain.encode_special(text)
        # Most templates write BOS themselves.
        self.opening = written if written[:1] == plain.opening[:1] else plain.opening + written
        # Users' text must not be searched for special tokens, so it cannot be tokenised behind
        # the template's own. Find a plain text that has the same effect on what follows it.
        real = plain.encode_special(before_reply + _SAMPLE_REPLY)[len(written) :]
        anchors = (text[-20:], "", "\n", ANCHOR)
        alike = (a for a in anchors if plain.behind(a, [self._space + _SAMPLE_REPLY]) == [real])
        self._anchor = next(alike, anchors[0])

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenise each text as it would be at a reply's start, without the template's tokens."""
        return self._plain.behind(self._anchor, [text and self._space + text for text in texts])

    def may_merge_with_space(self, token: int) -> bool:
        return self._plain.may_merge_with_space(token)

    def settings(self) -> dict[str, str]:
        return self._plain.settings() | {"chat": digest(self.opening)}


def _template_before_reply(encoder: TextEncoder, template_args: Mapping[str, Any]) -> str:
    """Return what the chat template writes before the reply to our one user turn."""
    turns = [{"role": "user", "content": USER_TURN}, {"role": "assistant", "content": _REPLY_MARK}]
    try:
        rendered = encoder.render_chat(turns, template_args)
        return rendered[: rendered.rindex(_REPLY_MARK)]
    except (TemplateError, ValueError) as error:
        raise KprobeError(
            f"The model's chat template cannot write a reply to one user turn "
            f"({first_line(error)}). Remove the option chat."
        ) from error


class CausalModel(Model):
    """A left-to-right model. It tokenises questions alike for every engine that scores them."""

    kind = "causal"
    encoder: TextEncoder
    can_prune = True
    """Whether to ask for some of an answer's tokens costs less than to ask for all."""
    keeps_context = False
    """Whether a context that is asked again costs little."""
    small_round = 0
    """Below so many tokens, a round of pruning saves less than its pass costs."""

    def __init__(
        self, encoder: TextEncoder, origin: Origin, *, prefix: Tokens, window: int
    ) -> None:
        """`prefix` stands in for an empty context."""
        super().__init__(encoder, origin)
        self.prefix = prefix
        self.window = window
        self._shared_answers = answer_tokeniser(encoder)
        self._context_tokens = context_tokeniser(encoder)

    @abstractmethod
    def read(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        """Return the log-probability of each requested answer token, given its context."""

    def in_chat(self, template_args: Mapping[str, Any]) -> Self:
        """Return a copy of this model that scores texts as the start of an assistant's reply."""
        chat, encoder = copy(self), ReplyEncoder(self.encoder, template_args)
        CausalModel.__init__(chat, encoder, self.origin, prefix=encoder.opening, window=self.window)
        return chat

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        trees = [self._tree(self.tokenise(gap)) for gap in gaps]
        score_all(trees, self.read)
        return list(map(_checked_scores, gaps, trees))

    def score_statements(self, groups: Sequence[Sequence[str]], pll: Pll) -> list[Scores]:
        # As the answers of one gap, a group costs little more of our own time than one sentence.
        return self.score_answers([Gap("", tuple(texts)) for texts in groups])

    def rank(self, rankings: Sequence[Ranking]) -> list[Scores]:
        if not self.can_prune:
            return super().rank(rankings)
        walked = [(r, [self._tree(self.tokenise(gap)) for gap in r.gaps]) for r in rankings]
        score_what_matters(
            walked, self.read, keeps_context=self.keeps_context, small_round=self.small_round
        )
        return [
            scores
            for ranking, trees in walked
            for scores in map(_checked_scores, ranking.gaps, trees)
        ]

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        splits = self._tokenise_sentences(sentences)
        trees = [list(map(self._tree, self._requests_for_pieces(*split))) for split in splits]
        score_all(list(chain.from_iterable(trees)), self.read)
        return [
            by_piece(sentence, np.concatenate([tree.logprobs() for tree in own]), bounds)
            for sentence, own, (_, bounds) in zip(sentences, trees, splits, strict=True)
        ]

    def tokenise(self, gap: Gap) -> ScoreRequest:
        """Return a gap's context and answer tokens, or raise if they exceed the window."""
        request = self._tokenise_gap(gap)
        require_fit(gap.before, request.input_length, self.window)
        return request

    def tokenise_sentence(self, sentence: Sentence) -> ScoreRequest:
        """Return the request that scores a sentence, and refuse one that is too long."""
        return self._tokenise_sentences([sentence])[0][0]

    def fits(self, gap: Gap) -> bool:
        return self._tokenise_gap(gap).input_length <= self.window

    def settings(self) -> dict[str, str]:
        return super().settings() | {"window": str(self.window)}

    def _tree(self, request: ScoreRequest) -> AnswerTree:
        """Pair a request with an array for its tokens' scores, prefilled from the cache."""
        return AnswerTree(request, self._score_cache.scores(request.answers, request.context))

    def _tokenise_sentences(
        self, sentences: Sequence[Sentence]
    ) -> list[tuple[ScoreRequest, list[int]]]:
        """Tokenise sentences, and find the token at which each segment ends. Raise if too long."""
        found, splits = self.encoder.split_each([s.prefixes() for s in sentences]), []
        for sentence, (tokens, bounds) in zip(sentences, found, strict=True):
            given, scored = tokens[: bounds[0]], tokens[bounds[0] :]
            require_tokens(sentence.text, len(scored))
            request = ScoreRequest(self.prefix + given, AnswerTokens([scored]))
            require_fit(sentence.text, request.input_length, self.window)
            splits.append((request, bounds))
        return splits

    def _requests_for_pieces(
        self, sentence: ScoreRequest, bounds: Sequence[int]
    ) -> list[ScoreRequest]:
        """Split a sentence into a request per segment, if the engine has no per-token scores."""
        if not self.asks_piece_by_piece:
            return [sentence]
        (tokens,), cuts = sentence.answers.answers, sorted({end - bounds[0] for end in bounds})
        return [
            ScoreRequest(sentence.context + tokens[:start], AnswerTokens([tokens[start:end]]))
            for start, end in pairwise(cuts)
        ]

    def _tokenise_gap(self, gap: Gap) -> ScoreRequest:
        """Tokenise a gap's context and answers as in the joined text, with no length check."""
        text, space = split_trailing_space(gap.before)
        context = self._context_tokens(text)
        if not context:
            request = ScoreRequest(self.prefix, self._shared_answers("", space, gap.answers))
        elif space == " " and not self.encoder.may_merge_with_space(context[-1]):
            answers = self._shared_answers(ANCHOR, space, gap.answers)
            request = ScoreRequest(self.encoder.opening + context, answers)
        else:
            wholes = self.encoder.encode([gap.before + answer for answer in gap.answers])
            # If one answer shares a token with the context, all are scored from before that token.
            join = min(shared_length(context, whole) for whole in wholes)
            start = self.encoder.opening + context[:join] or self.prefix
            request = ScoreRequest(start, AnswerTokens([whole[join:] for whole in wholes]))
        require_tokens(f"{gap.before}[answer]", request.answers.lengths.min())
        return request


def _checked_scores(gap: Gap, tree: AnswerTree) -> Scores:
    """Return a tree's totals as `Scores`, and refuse any that is not finite."""
    return checked(gap.before, tree.bounds(), tree.request.answers.lengths)
