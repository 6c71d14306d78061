"""Ranks the tails of a head and a relation: hits, and opposite relations (Kwon et al. 2019)."""

import heapq
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_common_vocabulary
from lm_eval_kprobe.data.ordering import hash_order, round_robin
from lm_eval_kprobe.data.triples import read_known_triples, read_own_triples
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap, Ranking
from lm_eval_kprobe.options import FileOptions, HowMany, first
from lm_eval_kprobe.probes.base import Fit, Item, Probe, Setup
from lm_eval_kprobe.probes.candidates import (
    Candidates,
    CandidateSource,
    answer_scores,
    contenders,
    leaders,
    logp,
    per_token,
    ranks,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.wording import Form, Wording, read_patterns

_CANDIDATES = 1000
_GOLDS_SHOWN = 20
_OPPOSITES = (
    ("Synonym", "Antonym"),
    ("Desires", "NotDesires"),
    ("HasProperty", "NotHasProperty"),
    ("CapableOf", "NotCapableOf"),
)


class TailOptions(FileOptions):
    """The user's own triples, the candidate words, and how many heads to test."""

    triples: Path | None = None
    answers: CandidateSource = "typed"
    test_heads: HowMany = 200


@dataclass(frozen=True)
class TailQuery:
    """A gap for the tail of one head and relation, with all its right words."""

    gap: Gap
    golds: tuple[str, ...]


Queries = tuple[TailQuery, ...]


class TailProbe(Probe[Queries]):
    """Ranks candidate words as the tail of commonsense triples: (oven, UsedFor, ___)."""

    options_type = TailOptions
    batch_size = 50
    tokens_per_item: int | None = 32

    def __init__(self, setup: Setup, options: TailOptions, inputs: Inputs) -> None:
        self._options = options
        if options.answers == "vocab":
            self.needs = ("scores", "tokenizer")
            self.tokens_per_item = None  # a large batch's scores would fill the memory
        self._patterns = read_patterns(inputs)
        # ConceptNet is in lower case, and in an uncased model "Port" would tie with "port".
        words = read_common_vocabulary(inputs) if options.answers == "vocab" else ()
        self._vocabulary = tuple(dict.fromkeys(word.lower() for word in words))
        self._candidates_among = Candidates.remembering_last()
        self._tails: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._uses: dict[str, Counter[str]] = defaultdict(Counter)
        self.counts: Counter[str] = Counter()
        if options.triples:
            file = inputs.open("triples", options.triples)
            triples = read_own_triples(file, self._patterns, layout=options.layout())
            self.counts.update(inputs.counts())
        else:
            triples = read_known_triples(inputs)
        for triple in triples:
            if triple.is_true is False or triple.split in ("train", "dev"):
                self.counts["triples_false_or_untested"] += 1
            elif triple.tail == triple.head:
                self.counts["tails_equal_to_head"] += 1
            elif " " in triple.tail:
                self.counts["tails_of_several_words"] += 1
            else:
                self._tails[triple.relation][triple.head].add(triple.tail)
                self._uses[triple.relation][triple.tail] += 1
        all_uses = Counter(word for uses in self._uses.values() for word in uses.elements())
        self._commonest_overall = _commonest_words(all_uses)
        by_relation = (self._items(relations) for relations in self._relation_groups())
        self.items = round_robin(by_relation)

    def _relation_groups(self) -> Iterable[Sequence[str]]:
        """Return the groups of relations to ask about each head: one alone, or two opposites."""
        return [(relation,) for relation in sorted(self._tails)]

    @abstractmethod
    def _judge(
        self, item: Item[Queries], candidates: Candidates, scores: Sequence[Floats]
    ) -> Outcome:
        """Compute an item's metrics, such as hits at k, from its candidate words' scores."""

    def in_scoring_order(self, items: Sequence[Item[Queries]]) -> Sequence[Item[Queries]]:
        """Keep each relation's heads together, since they have the same candidates."""
        return sorted(items, key=lambda item: item.group)

    def cost(self, item: Item[Queries], model: Model) -> int:
        return sum(len(query.gap.answers) for query in item.record)

    def score(self, model: Model, items: Sequence[Item[Queries]], fit: Fit) -> list[Outcome]:
        asked = [
            (item, self._candidates_among(model, item.record[0].gap.answers, self._options.answers))
            for item in items
        ]
        rankings = [_ranking(query, own) for item, own in asked for query in item.record]
        if self._options.prunes:
            scored = model.rank(rankings)
        else:
            scored = model.score_answers([ranking.gaps[0] for ranking in rankings])
        answered, outcomes = zip(rankings, scored, strict=True), []
        for item, candidates in asked:
            own = [next(answered) for _ in item.record]
            counts = candidates.counts([gold for query in item.record for gold in query.golds])
            if any(all(map(candidates.excuses, query.golds)) for query in item.record):
                outcomes.append(item.outcome(counts=counts | {"no_gold_left": 1}))
            else:
                rows = [answer_scores(scores, model.kind) for _, scores in own]
                of_golds = [per_token(scores)[ranking.always] for ranking, scores in own]
                judged = self._judge(item, candidates, rows)
                values = judged.values | logp(np.concatenate(of_golds))
                counts = judged.counts | +Counter(counts)
                outcomes.append(replace(judged, values=values, counts=counts))
        return outcomes

    def _items(self, relations: Sequence[str]) -> list[Item[Queries]]:
        """Build a test item for each head word with a known tail under all of these relations."""
        words = self._vocabulary or tuple(
            sorted({w for r in relations for w in self._tail_words(r)})
        )
        allowed = set(words)
        heads = [
            head
            for head in self._tails[relations[0]]
            if all(allowed & self._tails[relation].get(head, set()) for relation in relations)
        ]
        group, items = "/".join(relations), []
        for head in first(hash_order(heads, str), self._options.test_heads):
            queries = []
            for relation in relations:
                tails = self._tails[relation][head]
                self.counts["gold_not_a_candidate"] += len(tails - allowed)
                wording = Wording(self._patterns[relation][0], Form(head), Form("___"))
                queries.append(
                    TailQuery(wording.gap_for_tail(words), tuple(sorted(tails & allowed)))
                )
            question = " / ".join(f"{q.gap.before}___{q.gap.after}" for q in queries)
            gold = " / ".join(", ".join(q.golds[:_GOLDS_SHOWN]) for q in queries)
            items.append(Item(f"{group}/{head}", group, question, gold, tuple(queries)))
        return items

    def _tail_words(self, relation: str) -> list[str]:
        """Return up to 1000 candidate tails: the relation's commonest, then all relations'."""
        words = dict.fromkeys([*_commonest_words(self._uses[relation]), *self._commonest_overall])
        return list(words)[:_CANDIDATES]


def _ranking(query: TailQuery, candidates: Candidates) -> Ranking:
    """Build a pruned scoring request in which true tails and the top 100 get exact scores."""
    gap = replace(query.gap, answers=candidates.words)
    golds = [candidates.index[gold] for gold in query.golds if gold in candidates.index]
    return Ranking([gap], golds, partial(contenders, best=max(standard.TOP_TAILS)))


def _commonest_words(uses: Counter[str]) -> list[str]:
    """Return the 1000 most frequent words, most frequent first. Ties go alphabetically."""
    return heapq.nsmallest(_CANDIDATES, uses, key=lambda word: (-uses[word], word))


def _top(candidates: Candidates, scores: Floats, k: int, *, with_ties: bool = False) -> set[str]:
    """Return the k highest-scoring words. Words tied at the cut are included only `with_ties`."""
    places = len(scores) + 1 - ranks(-scores) if with_ties else ranks(scores)
    return {candidates.words[place] for place in np.flatnonzero(places <= k)}


def _recall(golds: Sequence[str], candidates: Candidates, top: set[str]) -> float:
    """Return the share of true answers in `top`. In "vocab" mode, skip those outside it."""
    asked = {gold for gold in golds if not candidates.excuses(gold)}
    return len(asked & top) / len(asked)


class Hits(TailProbe):
    """Measures how many of a head's true tails are among the model's best k."""

    metrics = standard.HITS

    def _judge(
        self, item: Item[Queries], candidates: Candidates, scores: Sequence[Floats]
    ) -> Outcome:
        (query,), (row,) = item.record, scores
        tops = {f"hits{k}": _top(candidates, row, k) for k in standard.TOP_TAILS}
        values = {name: _recall(query.golds, candidates, top) for name, top in tops.items()}
        prediction = candidates.prediction(row)
        details = {"top": leaders(candidates.words, row)}
        return replace(
            item.outcome(prediction, values, {"tied": prediction is None}, details),
            answers={"hits10": sorted(tops["hits10"])},
            golds=[gold for gold in query.golds if not candidates.excuses(gold)],
        )


class Opposites(TailProbe):
    """Measures how far the model's best tails overlap under two opposite relations."""

    metrics = standard.OPPOSITES

    def _relation_groups(self) -> Iterable[Sequence[str]]:
        return _OPPOSITES

    def _judge(
        self, item: Item[Queries], candidates: Candidates, scores: Sequence[Floats]
    ) -> Outcome:
        # Lower is better here, so a tie must count as inside the list to be no win.
        tops = {
            k: [_top(candidates, row, k, with_ties=True) for row in scores]
            for k in standard.TOP_TAILS
        }
        values = {f"overlap{k}": min(1, len(one & other) / k) for k, (one, other) in tops.items()}
        crossed = zip(item.record, reversed(tops[10]), strict=True)
        values["wrong_hits10"] = fmean(_recall(q.golds, candidates, top) for q, top in crossed)
        predictions = [candidates.prediction(row) for row in scores]
        return item.outcome(
            " / ".join(prediction or "?" for prediction in predictions),
            values,
            {"tied": predictions.count(None)},
            {"top": [leaders(candidates.words, row) for row in scores]},
        )
