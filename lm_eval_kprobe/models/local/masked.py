"""A masked language model in this process."""

from collections.abc import Collection, Sequence

import numpy as np
from transformers import PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.answers import AnswerTokens, answer_tokeniser
from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.local.forward import Readout, Row
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.queries import (
    Floats,
    Gap,
    HiddenSpan,
    Pll,
    Scores,
    Sentence,
    Span,
    by_piece,
    checked,
    require_tokens,
    too_long,
)
from lm_eval_kprobe.models.score_cache import UNKNOWN
from lm_eval_kprobe.models.tokens import ANCHOR, Tokens, TransformersEncoder, split_trailing_space

# The tokens left of a gap, its answers, and the tokens right of it.
_Frame = tuple[Tokens, AnswerTokens, Tokens]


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
        self._mask: int = tokenizer.mask_token_id
        self._window: int = min(window, tokenizer.model_max_length)
        self._shared_answers = answer_tokeniser(encoder)

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """Run one pass per answer length, with that many masks in the gap."""
        frames = self._tokenise_gaps(gaps)
        # Prompts that differ only in spacing or case often become the same tokens.
        distinct = dict(zip(frames, gaps, strict=True))
        known = {
            frame: self._score_cache.scores(frame[1], frame[0], frame[2]) for frame in distinct
        }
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
        for (own, places), found in zip(
            filling, self.network.read(rows, causal=False), strict=True
        ):
            own[places] = found.logprobs
        return [
            checked(gap.before, frame[1].totals(known[frame].astype(np.float64)), frame[1].lengths)
            for gap, frame in zip(gaps, frames, strict=True)
        ]

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        return [
            by_piece(sentence, readout.logprobs, bounds)
            for sentence, (readout, bounds) in zip(
                sentences, self.read(sentences, pll), strict=True
            )
        ]

    def read(self, sentences: Sequence[Sentence], pll: Pll) -> list[tuple[Readout, list[int]]]:
        """Hide each scored token in turn. Return the tokens' scores and the pieces' bounds."""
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
        readouts = iter(self.network.read(rows, causal=False))
        return [
            (Readout.join([next(readouts) for _ in range(bounds[0], bounds[-1])]), bounds)
            for bounds in all_bounds
        ]

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        encoded = self.encoder.encode([query.text for query in queries])
        pending = [self._tokens_in(query.text, query.span) for query in queries]
        hidden = [self._tokens_in(query.text, query.also_hidden) for query in queries]
        for query, places in zip(queries, pending, strict=True):
            require_tokens(query.text, len(places))
        totals = np.zeros(len(queries))
        # All queries advance together, one revealed token per round.
        while active := [i for i, places in enumerate(pending) if places]:
            rows = [
                self._masked_row(queries[i].text, encoded[i], pending[i], hidden[i]) for i in active
            ]
            for i, readout in zip(active, self.network.read(rows, causal=False), strict=True):
                logprobs = checked(queries[i].text, readout.logprobs, None).totals
                totals[i] += logprobs.max()
                del pending[i][int(logprobs.argmax())]
        return totals

    def fits(self, gap: Gap) -> bool:
        ((left, answers, right),) = self._tokenise_gaps([gap])
        around = self.encoder.opening + left + right + self.encoder.closing
        return len(around) + int(answers.lengths.max()) <= self._window

    def settings(self) -> dict[str, str]:
        own = {"scorer": "masked", "window": str(self._window)}
        return own | super().settings() | self.network.settings()

    def weights_hash(self) -> str:
        return self.network.weights_hash(causal=False)

    def parameters(self) -> int:
        return self.network.parameters()

    def _tokenise_gaps(self, gaps: Sequence[Gap]) -> list[_Frame]:
        starts = [split_trailing_space(gap.before) for gap in gaps]
        lefts = self.encoder.encode([text for text, _ in starts])
        rights = self.encoder.behind(ANCHOR, [gap.after for gap in gaps])
        frames = []
        for gap, (text, space), left, right in zip(gaps, starts, lefts, rights, strict=True):
            anchor = ANCHOR if text and space else text[-1:]
            answers = self._shared_answers(anchor, space, gap.answers)
            require_tokens(f"{gap.before}[answer]", answers.lengths.min())
            frames.append((left, answers, right))
        return frames

    def _tokens_in(self, text: str, span: Span | None) -> list[int]:
        """Return the indices of the tokens that overlap a span of characters."""
        if span is None:
            return []
        layout = self.encoder.layout(text)
        return [i for i, (start, end, _) in enumerate(layout) if start < span[1] and end > span[0]]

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
        if len(tokens) > self._window:
            raise too_long(text, len(tokens), self._window)
        return tokens
