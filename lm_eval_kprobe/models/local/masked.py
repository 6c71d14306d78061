"""A masked language model in this process."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import NamedTuple
from unicodedata import category

import numpy as np
from more_itertools import map_reduce, split_into
from transformers import PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.answers import UNKNOWN, AnswerTokens, answer_tokeniser
from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.local.forward import Readout, Row
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.queries import (
    Floats,
    Gap,
    HiddenSpan,
    Ints,
    Pll,
    Scores,
    Sentence,
    Span,
    by_piece,
    checked,
    require_fit,
    require_tokens,
)
from lm_eval_kprobe.models.tokens import ANCHOR, Tokens, TransformersEncoder, split_trailing_space


class _Frame(NamedTuple):
    """Some answers of a gap, and the tokens that they have on either side."""

    left: Tokens
    answers: AnswerTokens
    right: Tokens


class _TokenisedGap(NamedTuple):
    """A gap's frames. There are several only if some answers join the word before them."""

    frames: list[_Frame]
    order: Ints | slice = slice(None)
    """Where each of the gap's answers stands among those of all frames."""


def is_masked(config: PretrainedConfig) -> bool:
    """Tell whether a checkpoint is a bidirectional encoder."""
    reads_leftwards = any(
        getattr(config, flag, False) for flag in ("is_decoder", "is_encoder_decoder", "causal")
    )
    names_masked_head = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or names_masked_head
    return is_encoder and not reads_leftwards


class MaskedModel(Model):
    """A masked model, such as BERT. It scores tokens by hiding them behind masks."""

    kind = "masked"
    encoder: TransformersEncoder

    def __init__(
        self, network: Network, encoder: TransformersEncoder, origin: Origin, *, window: int
    ) -> None:
        super().__init__(encoder, origin)
        tokenizer = encoder.tokenizer
        if tokenizer.mask_token_id is None or not tokenizer.is_fast:
            raise KprobeError(
                "A masked model needs a fast tokenizer with a mask token. "
                "Name one with tokenizer=NAME in --model_args."
            )
        self.network = network
        self.tokens_per_call = network.tokens_per_pass  # it reads most texts many times over
        self._mask: int = tokenizer.mask_token_id
        self._window: int = min(window, tokenizer.model_max_length)
        self._shared_answers = answer_tokeniser(encoder)
        self._joined_answers = lru_cache(maxsize=64)(partial(_joined_to, encoder))

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """Score each gap's answers by filling the gap with one mask per answer token."""
        tokenised = self._tokenise_gaps(gaps)
        # Prompts that differ only in spacing or case often become the same tokens.
        distinct = {f: gap for gap, own in zip(gaps, tokenised, strict=True) for f in own.frames}
        known = {f: self._score_cache.scores(f.answers, f.left, f.right) for f in distinct}
        rows, filling = [], []
        for frame, gap in distinct.items():
            left, answers, right = frame
            for length, places in answers.by_length.items():
                if known[frame][places[0]] == UNKNOWN:
                    body = left + (self._mask,) * length + right
                    columns = len(self.encoder.opening + left) + np.arange(len(places)) % length
                    tokens = self._with_special_tokens(gap.before + gap.after, body)
                    rows.append(Row(tokens, columns, answers.flat[places]))
                    filling.append((known[frame], places))
        for (own, places), found in zip(filling, self.network.read(rows), strict=True):
            own[places] = found.logprobs
        scores = []
        for gap, (frames, order) in zip(gaps, tokenised, strict=True):
            totals = np.concatenate([f.answers.totals(known[f].astype(np.float64)) for f in frames])
            lengths = np.concatenate([f.answers.lengths for f in frames])
            scores.append(checked(gap.before, totals[order], lengths[order]))
        return scores

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        found = self.read(sentences, pll)
        return [
            by_piece(sentence, readout.logprobs, bounds)
            for sentence, (readout, bounds) in zip(sentences, found, strict=True)
        ]

    def read(self, sentences: Sequence[Sentence], pll: Pll) -> list[tuple[Readout, list[int]]]:
        """Mask and score each token in turn. Return the scores, and where each segment ends."""
        rows, all_bounds = [], []
        for sentence in sentences:
            text = sentence.text
            tokens, bounds = self.encoder.split(sentence.prefixes())
            require_tokens(text, len(tokens) - bounds[0])
            words = [word for *_, word in self.encoder.layout(text)] if pll == "word_l2r" else []
            for place in range(bounds[0], len(tokens)):
                rest_of_word = [i for i in range(place, len(words)) if words[i] == words[place]]
                rows.append(self._masked_row(text, tokens, scored=[place], hidden=rest_of_word))
            all_bounds.append(bounds)
        sizes = (bounds[-1] - bounds[0] for bounds in all_bounds)
        readouts = map(Readout.join, split_into(self.network.read(rows), sizes))
        return list(zip(readouts, all_bounds, strict=True))

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        encoded = self.encoder.encode([query.text for query in queries])
        pending = [_tokens_in(self.encoder, query.text, query.span) for query in queries]
        hidden = [_tokens_in(self.encoder, query.text, query.also_hidden) for query in queries]
        for query, places in zip(queries, pending, strict=True):
            require_tokens(query.text, len(places))
        totals = np.zeros(len(queries))
        # All queries advance together, one revealed token per round.
        while active := [i for i, places in enumerate(pending) if places]:
            rows = [
                self._masked_row(queries[i].text, encoded[i], pending[i], hidden[i]) for i in active
            ]
            for i, readout in zip(active, self.network.read(rows), strict=True):
                logprobs = checked(queries[i].text, readout.logprobs, None).totals
                totals[i] += logprobs.max()
                del pending[i][int(logprobs.argmax())]
        return totals

    def fits(self, gap: Gap) -> bool:
        ((frames, _),) = self._tokenise_gaps([gap])
        longest = max(len(f.left + f.right) + int(f.answers.lengths.max()) for f in frames)
        return len(self.encoder.opening + self.encoder.closing) + longest <= self._window

    def settings(self) -> dict[str, str]:
        own = {"scorer": "masked", "window": str(self._window)}
        return own | super().settings() | self.network.settings()

    def weights_hash(self) -> str:
        return self.network.weights_hash()

    def parameters(self) -> int:
        return self.network.parameters()

    def _tokenise_gaps(self, gaps: Sequence[Gap]) -> list[_TokenisedGap]:
        """Tokenise each gap into left context, answers and right context. Refuse empty answers."""
        starts = [split_trailing_space(gap.before) for gap in gaps]
        lefts = self.encoder.encode([text for text, _ in starts])
        rights = self.encoder.behind(ANCHOR, [gap.after for gap in gaps])
        tokenised = []
        for gap, (text, space), left, right in zip(gaps, starts, lefts, rights, strict=True):
            if _ends_in_letter(gap.before):
                own = self._tokenise_joined(gap, left, right)
            else:
                anchor = ANCHOR if text and space else text[-1:]
                answers = self._shared_answers(anchor, space, gap.answers)
                own = _TokenisedGap([_Frame(left, answers, right)])
            for frame in own.frames:
                require_tokens(f"{gap.before}[answer]", frame.answers.lengths.min())
            tokenised.append(own)
        return tokenised

    def _tokenise_joined(self, gap: Gap, left: Tokens, right: Tokens) -> _TokenisedGap:
        """Tokenise a gap whose answers attach to the word before them, with no space between."""
        _, space, word = gap.before.rpartition(" ")
        # Gaps that end in the same word share this work.
        alone, answers_by_start, order = self._joined_answers(space + word, gap.answers)
        earlier = left[: len(left) - len(alone)]
        frames = [
            _Frame(earlier + own, answers, right) for own, answers in answers_by_start.items()
        ]
        return _TokenisedGap(frames, order)

    def _masked_row(
        self, text: str, tokens: Tokens, scored: list[int], hidden: Collection[int]
    ) -> Row:
        """Return a row that masks the `scored` and `hidden` tokens, and asks for the former."""
        masked = {*scored, *hidden}
        body = tuple(self._mask if i in masked else token for i, token in enumerate(tokens))
        columns = np.array(scored, dtype=np.intp) + len(self.encoder.opening)
        return Row(
            self._with_special_tokens(text, body), columns, np.array([tokens[i] for i in scored])
        )

    def _with_special_tokens(self, text: str, body: Tokens) -> Tokens:
        """Add the tokenizer's opening and closing tokens, and refuse a row that is too long."""
        tokens = self.encoder.opening + body + self.encoder.closing
        require_fit(text, len(tokens), self._window)
        return tokens


def _tokens_in(encoder: TransformersEncoder, text: str, span: Span | None) -> list[int]:
    """Return the indices of the tokens that overlap a span of characters."""
    if span is None:
        return []
    layout = encoder.layout(text)
    return [i for i, (start, end, _) in enumerate(layout) if start < span[1] and end > span[0]]


def _ends_in_letter(text: str) -> bool:
    """Tell whether a text ends in a letter, or in a mark on one, such as a vowel point."""
    return bool(text) and category(text[-1]).startswith(("L", "M"))


def _joined_to(
    encoder: TransformersEncoder, start: str, answers: tuple[str, ...]
) -> tuple[Tokens, dict[Tokens, AnswerTokens], Ints]:
    """Tokenise answers that attach to the word `start` without a space, as a suffix does.

    Return the tokens of `start`, the answers grouped by the tokens that precede them, and each
    answer's index in that grouping. A token that spans the join counts as the answer's.
    """
    texts = [start + answer for answer in answers]
    alone, *wholes = encoder.encode([start, *texts])

    def tokens_preceding_answer(number: int) -> Tokens:
        text, whole = texts[number], wholes[number]
        if whole[: len(alone)] == alone and len(whole) > len(alone):
            return alone
        return whole[: min(_tokens_in(encoder, text, (len(start), len(text))), default=len(whole))]

    groups = map_reduce(range(len(answers)), tokens_preceding_answer)
    by_start = {
        before: AnswerTokens([wholes[number][len(before) :] for number in numbers])
        for before, numbers in groups.items()
    }
    return alone, by_start, np.argsort(np.concatenate(list(groups.values())))
