"""Turns subjects, prompts and candidates into a table of scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from more_itertools import chunked, split_into, unique_everseen

from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap, ModelKind, Pll, PruningRule, Ranking, Scores
from lm_eval_kprobe.probes.candidates import Candidates, answer_scores, per_token

Scoring = Literal["cloze", "statement"]

# This bounds the memory in use.
_SCORES_PER_CALL = {"cloze": 2**21, "statement": 2**14}


@dataclass(frozen=True)
class FactQuery:
    """One subject, to be asked under several prompts with the same candidate answers."""

    subject: str
    prompts: Sequence[Prompt]
    candidates: Candidates
    gold: int | None = None
    """The right answer's place among the candidates, if it is known."""
    pruning: PruningRule | None = None
    """With a rule, only the gold and the answers that the rule marks get exact scores."""

    def gaps(self) -> list[Gap]:
        """Return each prompt with the subject filled in, and a gap for the answers."""
        sides = (prompt.around_object(self.subject) for prompt in self.prompts)
        return [Gap(before, self.candidates.names, after) for before, after in sides]

    def ranking(self) -> Ranking:
        """Build a pruned scoring request: the cloze texts, and which answers need exact scores."""
        # Pruning would take each alias for a candidate of its own.
        if self.pruning and not self.candidates.has_aliases:
            return Ranking(self.gaps(), [] if self.gold is None else [self.gold], self.pruning)
        return Ranking(self.gaps(), range(len(self.candidates.names)), lambda _, exact: ~exact)


@dataclass(frozen=True)
class Asker:
    """Scores candidate answers under prompts, as fillers of the gap or as whole statements."""

    scoring: Scoring = "cloze"
    pll: Pll = "original"
    capitalise: bool = False
    prunes: bool = False

    def hides_subject(self, prompt: Prompt, kind: ModelKind) -> bool:
        """Tell whether this kind of model would have to answer before it has read the subject."""
        return self._sees_left_only(kind) and not prompt.subject_first

    def usable(self, prompts: Iterable[Prompt], kind: ModelKind) -> list[Prompt]:
        """Drop duplicate prompts, and those where a causal model would not yet see the subject."""
        allowed = (prompt for prompt in prompts if not self.hides_subject(prompt, kind))
        return list(unique_everseen(allowed, lambda prompt: self.as_seen(prompt, kind)))

    def as_seen(self, prompt: Prompt, kind: ModelKind) -> str:
        """Return a prompt's text, cut off before [Y] for a causal model under cloze scoring."""
        return prompt.text.partition("[Y]")[0] if self._sees_left_only(kind) else prompt.text

    def tables(self, model: Model, queries: Sequence[FactQuery]) -> Iterator[tuple[Floats, Floats]]:
        """Yield two (prompt x candidate) tables per query: scores, and mean token log-probs."""
        largest = max((len(q.prompts) * len(q.candidates.names) for q in queries), default=1)
        for batch in chunked(queries, max(1, _SCORES_PER_CALL[self.scoring] // largest)):
            scored = split_into(self._score(model, batch), (len(q.prompts) for q in batch))
            for query, rows in zip(batch, scored, strict=True):
                is_cloze = self.scoring == "cloze"
                table = [answer_scores(r, model.kind) if is_cloze else r.totals for r in rows]
                yield query.candidates.by_word(np.array(table), np.array([*map(per_token, rows)]))

    def _score(self, model: Model, queries: Sequence[FactQuery]) -> list[Scores]:
        """Score the candidates under each prompt of each query, in one call of the model."""
        if self.scoring == "cloze" and self.prunes and any(query.pruning for query in queries):
            return model.rank([query.ranking() for query in queries])
        gaps = [gap for query in queries for gap in query.gaps()]
        if self.scoring == "cloze":
            return model.score_answers(gaps)
        statements = [
            [self._capitalised(gap.before + text + gap.after) for text in gap.answers]
            for gap in gaps
        ]
        return model.score_statements(statements, self.pll)

    def _sees_left_only(self, kind: ModelKind) -> bool:
        """Tell whether the model reads only the text before the answer."""
        return kind == "causal" and self.scoring == "cloze"

    def _capitalised(self, text: str) -> str:
        """Capitalise the first letter, if this asker is set to."""
        return text[:1].upper() + text[1:] if self.capitalise else text
