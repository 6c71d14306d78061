"""Which words decided a choice between two sentences (Zhou et al. 2020)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from lm_eval_kprobe.data.scripts import UNSPACED
from lm_eval_kprobe.models.queries import Scores, Sentence


@dataclass(frozen=True)
class Contribution:
    """A word that both sentences have, or the words in which they differ at one place."""

    right: str
    wrong: str
    q: float
    """log P(these words | the right sentence) - log P(these words | the wrong sentence)."""


def by_word(text: str) -> Sentence:
    """Divide a text at its spaces, and a script that has none into its characters."""
    return Sentence(tuple(re.findall(rf"\s*(?:[^\s{UNSPACED}]+|\S)", text)))


def contributions(sentences: Sequence[Sentence], scores: Sequence[Scores]) -> list[Contribution]:
    """Align the words of the right sentence, which comes first, with those of the wrong one."""
    right, wrong = ([piece.strip() for piece in sentence.pieces] for sentence in sentences)
    blocks = []
    for tag, i, i_end, j, j_end in SequenceMatcher(
        None, right, wrong, autojunk=False
    ).get_opcodes():
        if tag == "equal":
            blocks += [(slice(i + n, i + n + 1), slice(j + n, j + n + 1)) for n in range(i_end - i)]
        else:
            blocks.append((slice(i, i_end), slice(j, j_end)))
    return [
        Contribution(
            _text(sentences[0].pieces[a]),
            _text(sentences[1].pieces[b]),
            float(scores[0].totals[a].sum() - scores[1].totals[b].sum()),
        )
        for a, b in blocks
    ]


def _text(pieces: Sequence[str]) -> str:
    return " ".join("".join(pieces).split())


def shared_total(parts: Sequence[Contribution]) -> float:
    """Return Q, the sum over the words that both sentences have."""
    return sum(part.q for part in parts if part.right == part.wrong)
