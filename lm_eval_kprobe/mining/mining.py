"""Mines prompts from a corpus: middle words and dependency paths (Jiang et al. 2020)."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache, lru_cache
from itertools import chain
from multiprocessing import get_context
from typing import Any, NamedTuple

from ahocorasick import Automaton
from more_itertools import chunked, map_reduce
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.models.queries import Span

# A mark and a capital after it, unless the mark ends an initial or a common abbreviation.
_SENTENCE_END = re.compile(
    r"[.!?](?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|No|Jr|Sr|vs)\.)(?<!\bMrs\.)"
    r"[\"')\]]?\s+(?=[\"'(]?[A-Z])"
)
# Far more names than a prompt's few words can span. It keeps a long passage from being quadratic.
_NAMES_IN_REACH = 200
_PUNCTUATION = re.compile(r"[^\w ]")
_ASCII_SPACED = re.sub(rb"\W", b" ", bytes(range(256)))
_MAX_WORDS = 10
_MAX_PARSED_CHARACTERS = 2000
_PASSAGES_PER_CHUNK = 2000
_NO_CONTENT = ENGLISH_STOP_WORDS | {"s"}  # the possessive

Counts = Counter[tuple[str, str]]
"""How many mentions gave each (relation, prompt)."""


class _Mention(NamedTuple):
    """Two names of a fact in one sentence: the text, and the characters of each name."""

    text: str
    first: Span
    second: Span
    roles: list[tuple[str, bool]]
    """Each relation that holds between the two names, and whether the second is its subject."""

    def in_its_sentence(self) -> "_Mention":
        """Return this mention with its text cut to the sentence, and the names' spans shifted."""
        earlier = _SENTENCE_END.finditer(self.text, 0, self.first[0] + 1)
        start = max((boundary.end() for boundary in earlier), default=0)
        later = _SENTENCE_END.search(self.text, self.second[1])
        sentence = self.text[start : later.end() if later else None].rstrip()
        first, second = ((begin - start, end - start) for begin, end in (self.first, self.second))
        return _Mention(sentence, first, second, self.roles)


class _PairFinder:
    """Finds all names in one pass (Aho-Corasick), and then pairs up those that make a fact."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        partners: defaultdict[str, dict[str, list[tuple[str, bool]]]] = defaultdict(dict)
        for fact in dict.fromkeys(facts):
            partners[fact.subject].setdefault(fact.object, []).append((fact.relation, True))
            partners[fact.object].setdefault(fact.subject, []).append((fact.relation, False))
        self._automaton = Automaton()
        for key, alike in map_reduce(partners.items(), lambda entry: _spaced(entry[0])).items():
            self._automaton.add_word(key, alike)
        self._automaton.make_automaton()

    def mentions(self, passage: str) -> Iterator[_Mention]:
        """Yield each mention of a fact's subject and object within 10 words, in one sentence."""
        words = _spaced(passage)
        seen: deque[tuple[str, int]] = deque(maxlen=_NAMES_IN_REACH)
        names: set[str] = set()
        for last, alike in self._automaton.iter(words):
            # A match ends on the space after the name, which the leading space shifts by one.
            end = last - 1
            for name, partners in alike:
                # Most names have no partner before them, which one lookup shows.
                for earlier, earlier_end in () if partners.keys().isdisjoint(names) else seen:
                    if (
                        earlier in partners
                        and earlier_end <= (start := end - len(name))
                        and len(words[earlier_end + 1 : start + 1].split()) <= _MAX_WORDS
                        and passage.endswith(earlier, 0, earlier_end)
                        and passage.startswith(name, start)
                        # One character into the name, to see whether it starts a sentence.
                        and not _SENTENCE_END.search(passage, earlier_end, start + 1)
                    ):
                        first = (earlier_end - len(earlier), earlier_end)
                        yield _Mention(passage, first, (start, end), partners[earlier])
                seen.append((name, end))
                names.add(name)


def _spaced(text: str) -> str:
    """Replace punctuation with spaces and add one at each end, so only whole names can match."""
    if text.isascii():  # the common case, and several times faster
        return f" {text.encode().translate(_ASCII_SPACED).decode()} "
    return f" {_PUNCTUATION.sub(' ', text)} "


def _count_prompts(finder: _PairFinder, pipeline: str | None, passages: Iterable[str]) -> Counts:
    """Count middle-word prompts, and also dependency paths if `pipeline` names a spaCy pipeline."""
    mentions: Iterable[_Mention] = chain.from_iterable(map(finder.mentions, passages))
    parses = {}
    if pipeline:
        mentions = [mention.in_its_sentence() for mention in mentions]
        texts = sorted({m.text for m in mentions if len(m.text) <= _MAX_PARSED_CHARACTERS})
        parses = dict(zip(texts, load_pipeline(pipeline).pipe(texts), strict=True))
    counts: Counts = Counter()
    for mention in mentions:
        extents = {(mention.first[0], mention.second[1])}
        if parses and mention.text in parses:
            extents.add(_path_extent(parses[mention.text], mention))
        text, first, second, roles = mention
        for start, end in extents:
            around = (text[start : first[0]], text[first[1] : second[0]], text[second[1] : end])
            if prompts := _prompts(*around):
                for relation, subject_is_second in roles:
                    counts[relation, prompts[subject_is_second]] += 1
    return counts


@cache
def load_pipeline(name: str) -> Any:
    """Load a spaCy pipeline for its dependency parser."""
    import spacy

    try:
        pipeline = spacy.load(name, exclude=["ner", "lemmatizer", "tagger", "attribute_ruler"])
    except OSError as error:
        raise KprobeError(
            f"The spaCy pipeline {name} is not installed. Dependency paths need one: run "
            "`python -m spacy download en_core_web_sm`, or name a folder with --pipeline."
        ) from error
    if not pipeline.has_pipe("parser"):
        raise KprobeError(f"The spaCy pipeline {name} has no parser. Use en_core_web_sm.")
    return pipeline


def _path_extent(parse: Any, mention: _Mention) -> Span:
    """Return the span of text that the dependency path between a mention's two names covers."""
    spans = [parse.char_span(*s, alignment_mode="expand") for s in (mention.first, mention.second)]
    one, other = ([span.root, *span.root.ancestors] for span in spans)
    shared = [token for token in one if token in other]
    # Without a shared ancestor, the parser saw two sentences.
    path = [token for token in one + other if token not in shared[1:]] if shared else []
    starts, ends = [t.idx for t in path], [t.idx + len(t) for t in path]
    return min([mention.first[0], *starts]), max([mention.second[1], *ends])


@lru_cache(maxsize=2**14)
def _prompts(before: str, between: str, after: str) -> tuple[str, str] | None:
    """Make two prompts from the text around two names: one with [X] first, one with [Y] first.

    Return None if the text is too long, or has only stop words.
    """
    own = f"{before} {between} {after}"
    words = _spaced(own).lower().split()
    if len(words) > _MAX_WORDS or _NO_CONTENT.issuperset(words) or "[X]" in own or "[Y]" in own:
        return None
    forward = " ".join(f"{before}[X]{between}[Y]{after}".split())
    backward = " ".join(f"{before}[Y]{between}[X]{after}".split())
    return (forward, backward) if forward.isprintable() else None


def mine(
    passages: Iterable[str], facts: Sequence[Fact], pipeline: str | None, processes: int = 1
) -> Counts:
    """Mine prompts from the passages that mention a fact. Return counts by (relation, prompt)."""
    counts: Counts = Counter()
    chunks = chunked(passages, _PASSAGES_PER_CHUNK)
    if processes == 1:
        finder = _PairFinder(facts)
        for chunk in chunks:
            counts.update(_count_prompts(finder, pipeline, chunk))
        return counts
    context = get_context("spawn")
    with ProcessPoolExecutor(processes, context, _start_worker, (facts,)) as pool:
        # Executor.map would read the whole corpus ahead.
        pending: deque[Future[Counts]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_count_prompts_in_worker, pipeline, chunk))
            if len(pending) > 2 * processes:
                counts.update(pending.popleft().result())
        for future in pending:
            counts.update(future.result())
    return counts


def commonest(counts: Counts, top: int) -> dict[str, list[tuple[str, int]]]:
    """Return each relation's `top` most frequent prompts with counts. Ties go by spelling."""
    best: dict[str, list[tuple[str, int]]] = {}
    for (relation, prompt), count in sorted(counts.items(), key=lambda e: (e[0][0], -e[1], e[0])):
        if len(best.setdefault(relation, [])) < top:
            best[relation].append((prompt, count))
    return best


_worker_finder: _PairFinder


def _start_worker(facts: Sequence[Fact]) -> None:
    """Build the finder of a worker process once, for all the chunks that it will count."""
    global _worker_finder
    _worker_finder = _PairFinder(facts)


def _count_prompts_in_worker(pipeline: str | None, passages: list[str]) -> Counts:
    return _count_prompts(_worker_finder, pipeline, passages)
