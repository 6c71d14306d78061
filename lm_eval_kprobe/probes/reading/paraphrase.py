"""Hard questions, asked again with a word of the passage in place of a related one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import read_knowledge, stop_words
from lm_eval_kprobe.grading.reading import wordings_outcome
from lm_eval_kprobe.models.queries import Extract
from lm_eval_kprobe.options import FileOptions
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.probes.reading.squad import (
    HARD_BELOW,
    RatedQuestion,
    Squad,
    SquadOptions,
    SquadSetup,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome

# As for the difficulty, a word has two characters or more.
_WORD = re.compile(r"\w\w+")
_RELATIONS = ("Synonym", "SimilarTo", "IsA")


class ParaphraseOptions(SquadOptions, FileOptions):
    triples: Path | None = None


class ParaphrasedSquad(Squad):
    """Asks each hard question in several wordings, and scores the answer that is surest."""

    options_type = ParaphraseOptions

    def __init__(self, setup: SquadSetup, options: ParaphraseOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self.metrics = standard.PARAPHRASE
        self._related: defaultdict[str, set[str]] = defaultdict(set)
        for triple in read_knowledge(options.triples, options.layout(), inputs):
            if triple.relation in _RELATIONS:
                head, tail = triple.head.lower(), triple.tail.lower()
                self._related[head].add(tail)
                self._related[tail].add(head)
        if not self._related:
            raise KprobeError(
                f"{options.triples} has no triple of the relations {', '.join(_RELATIONS)}. "
                "Add some, or scope the option triples to other tasks."
            )
        if not self.items:
            raise KprobeError(
                f"{options.questions} has no hard question: none with an answer has a cosine under "
                f"{HARD_BELOW}. Add some that share fewer words with their passage."
            )
        self.counts = {**self.counts, **inputs.counts()}

    def _is_tested(self, rated: RatedQuestion) -> bool:
        return rated.is_hard

    def _wordings(self, item: Item[RatedQuestion]) -> list[str]:
        """Return the question, and then each variant with one word replaced."""
        text, told = item.question, set(_WORD.findall(item.record.question.passage.lower()))
        variants = [
            text[: found.start()] + other + text[found.end() :]
            for found in _WORD.finditer(text)
            if (word := found[0].lower()) not in told and word not in stop_words()
            for other in sorted(self._related.get(word, set()) & told)
            if other not in stop_words()
        ]
        return [text, *variants]

    def _compare(self, item: Item[RatedQuestion], extracts: Sequence[Extract]) -> Outcome:
        return wordings_outcome(self._blank(item), extracts, self._key(item), self._wordings(item))
