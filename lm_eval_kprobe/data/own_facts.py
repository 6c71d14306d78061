"""Reads a user's facts, and divides them into those to test and those to fit on."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from sys import intern
from typing import Annotated, ClassVar, Self
from unicodedata import normalize

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from lm_eval_kprobe.common import KprobeError, log, warn_once
from lm_eval_kprobe.data.columns import SplitField, SplitName, column, uses_splits
from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.tables import Layout, RecordReader, open_tables
from lm_eval_kprobe.data.text import OptionalText, Text

RELATION_COLUMNS = (
    *("relation", "predicate_id", "relation_id"),
    *("predicate", "pred", "rel", "property"),
)
# A label comes first, since beside one the plain column holds ids.
_SUBJECT = ("subject_label", "subject", "sub_label", "sub", "head", "entity")
_OBJECT = ("object_label", "object", "obj_label", "obj", "tail", "answer")
_SENTENCE = ("sentence", "masked_sentences", "cloze")
_GAP = re.compile(r"\[MASK\]|<mask>|\[Y\]|_X_|_{3,}")

# LAMA lists the sentences of one passage.
_Joined = BeforeValidator(lambda v: " ".join(map(str, v)) if isinstance(v, list) else v)

_WithoutBlanks = BeforeValidator(lambda names: [name for name in names if name != ""])

ONLY_RELATION = "facts"
# It stands in the results file where a relation's prompt would, and is never asked.
_OWN_WORDS = Prompt("(each fact's own sentence on [X] and [Y])")
_LIKELY_SEPARATOR = re.compile(r"\|+|;|\n|,(?= )")
_WIKIDATA_RELATION = re.compile(r"P\d+")
_NEEDS_A_GAP = "should hold one gap: [MASK], [Y] or ___."


class _FactRow(BaseModel):
    ignored_beside: ClassVar = {"masked_sentences": "evidences"}
    """In LAMA's Google-RE part these sentences quote the evidence, and are not to be asked."""

    subject: Text = column(*_SUBJECT)
    object: Annotated[tuple[Text, ...], Field(min_length=1)] = column(*_OBJECT)
    relation: OptionalText = column(*RELATION_COLUMNS, default="")
    aliases: Annotated[tuple[Text | tuple[Text, ...], ...], _WithoutBlanks] = column(
        *("aliases", "alias", "alias#", "object_aliases", "obj_aliases", "o_aliases"),
        *("answer_aliases", "answer_alias"),
        default=(),
    )
    wrong: tuple[Text, ...] = column(
        "wrong", "wrong#", "wrong_answers", "distractors", "distractor#", default=()
    )
    sentence: Annotated[OptionalText, _Joined] = column(*_SENTENCE, default="")
    question: OptionalText = column("question", default="")
    split: SplitField = None

    @model_validator(mode="after")
    def _require_consistent_fields(self) -> Self:
        """Raise if a row contradicts itself, such as by listing only true objects as wrong."""
        if len(self.alias_lists()) != len(self.object):
            raise ValueError(
                "'aliases' could belong to any of the objects. Give each object a row of its "
                "own, or its own list of aliases"
            )
        if self.wrong and set(self.wrong) <= set(self.object):
            raise ValueError("'wrong' holds only true objects. Add a wrong answer, or empty it")
        if not self.subject and "[X]" in self.sentence + self.question:
            raise ValueError("'subject' is missing, and the text has an [X] for it")
        return self

    def alias_lists(self) -> list[tuple[str, ...]]:
        """Return a tuple of aliases for each of the row's objects."""
        flat = tuple(name for name in self.aliases if isinstance(name, str))
        if not self.aliases:
            return [()] * len(self.object)
        if len(flat) == len(self.aliases):
            return [flat]
        return [(names,) if isinstance(names, str) else names for names in self.aliases]

    def prompt(self) -> Prompt | None:
        """Make a prompt from the row's one-gap sentence, else from its question, else None."""
        for text in (self.sentence, self.question):
            if len(sides := _GAP.split(text)) == 2:
                before, after = sides
                # With the slot, a model that reads only up to the gap is known to miss the subject.
                if self.subject and self.subject.casefold() not in before.casefold():
                    after = after.replace(self.subject, "[X]", 1)
                return Prompt(f"{before}[Y]{after}")
        if self.question and not _GAP.search(self.question):
            return Prompt(f"Q: {self.question} A: [Y].")
        return None


class _SentenceRow(_FactRow):
    subject: OptionalText = column(*_SUBJECT, default="")
    sentence: Annotated[Text, _Joined] = column(*_SENTENCE)


class _QuestionRow(_FactRow):
    subject: OptionalText = column(*_SUBJECT, default="")
    question: Text = column("question")


@dataclass
class _RelationRows:
    """One relation's facts, as the files have them."""

    place: str
    facts: defaultdict[SplitName | None, list[Fact]] = field(
        default_factory=lambda: defaultdict(list)
    )
    aliases: set[tuple[str, str]] = field(default_factory=set)
    """(object, alias) pairs."""


def read_facts(
    path: Path, inputs: Inputs, seed: int | None, layout: Layout | None = None
) -> dict[str, Relation]:
    """Read a user's facts from a file or folder, by relation, split into test and training.

    A `split` column decides which facts are tested. Without one, a half of each relation's subjects
    is drawn with `seed`, or all are tested if `seed` is None.
    """
    layout = layout or Layout()
    if seed is not None:  # a fit needs the same prompts and candidates for a relation's facts
        unused = dict.fromkeys(("sentence", "question", "wrong"))
        layout = replace(layout, columns={**layout.columns, **unused})
    relations: dict[str, _RelationRows] = {}
    splits: dict[SplitName | None, str] = {}
    for file, path_relation, path_split in open_tables(path, "facts", inputs):
        for place, row, prompt in _rows(file, path_relation, layout):
            name = intern(row.relation or path_relation or ONLY_RELATION)
            split, place = row.split or path_split, f"{file.name}, {place}"
            splits.setdefault(split, place)
            found = relations.get(name) or relations.setdefault(name, _RelationRows(place))
            subject = row.subject or (prompt.question("") if prompt else "")
            wrong = tuple(word for word in dict.fromkeys(row.wrong) if word not in row.object)
            for gold, aliases in zip(row.object, row.alias_lists(), strict=True):
                found.facts[split].append(Fact(name, subject, intern(gold), prompt, wrong))
                found.aliases.update((gold, alias) for alias in aliases if alias != gold)
            if prompt or wrong or found.aliases:
                file.log.features.add("fact_details")
    _require_one_spelling(relations)
    if aliased := [found for found in relations.values() if found.aliases]:
        log.info(
            "Aliases are read as other names of the object, so %r may also be called %r.",
            *min(aliased[0].aliases),
        )
    for found in aliased:  # a row that is repeated for another alias is the same fact
        found.facts.update({split: list(dict.fromkeys(own)) for split, own in found.facts.items()})
    rule = "all are tested" if seed is None else f"seed {seed} divides the subjects in half"
    if uses_splits(splits):
        rule = "the column 'split' says which are tested"
    divided = {
        name: facts
        for name, found in relations.items()
        if (facts := _divide(name, found, seed, file.tally)).test
    }
    total = sum(len(facts) for found in relations.values() for facts in found.facts.values())
    tested = sum(len(facts.test) for facts in divided.values())
    training = sum(len(facts.train) for facts in divided.values())
    sizes = f" ({tested} test, {training} training, {total - tested - training} unused)"
    within = f" in {len(divided)} relations" if len(divided) > 1 else ""
    log.info(f"{path.name} has {total} facts{within}: {rule}{sizes if tested < total else ''}.")
    return divided


def _divide(relation: str, found: _RelationRows, seed: int | None, tally: Counter[str]) -> Relation:
    """Divide a relation's facts into test and training facts, by their split or else by `seed`."""
    if facts := found.facts[None]:
        # By subject, so that no subject is both fitted on and tested.
        subjects = set() if seed is None else {fact.subject for fact in facts}
        training = set(hash_order(subjects, lambda name: f"{seed}/{name}")[: len(subjects) // 2])
        test = tuple(fact for fact in facts if fact.subject not in training)
        train = tuple(fact for fact in facts if fact.subject in training)
    else:
        facts = found.facts["test"]
        test, tested = tuple(facts), {(fact.subject, fact.object) for fact in facts}
        train = tuple(f for f in found.facts["train"] if (f.subject, f.object) not in tested)
    answers = tuple(sorted({fact.object for fact in facts}))
    candidates = {*answers, *(word for fact in test for word in fact.wrong)}
    aliases = _unambiguous_aliases(found.aliases, candidates, tally)
    untested = (*train, *found.facts["dev"])
    return Relation(
        relation,
        _OWN_WORDS,
        test,
        train=train,
        answer_list=answers,
        aliases=aliases,
        untested=untested,
    )


def _unambiguous_aliases(
    pairs: Iterable[tuple[str, str]], candidates: set[str], tally: Counter[str]
) -> dict[str, tuple[str, ...]]:
    """Group (object, alias) pairs by object. Drop and count aliases that name two candidates."""
    pairs = sorted(pair for pair in pairs if pair[0] in candidates)
    uses = Counter(alias for _, alias in pairs)
    kept = defaultdict(list)
    for name, alias in pairs:
        if uses[alias] > 1 or alias in candidates:
            tally["aliases_dropped"] += 1
        else:
            kept[name].append(alias)
    return {name: tuple(aliases) for name, aliases in kept.items()}


def _rows(
    file: InputFile, path_relation: str, layout: Layout
) -> Iterator[tuple[str, _FactRow, Prompt | None]]:
    """Yield (line, parsed row, own prompt) from a facts file. Raise if rows differ in form."""
    name = file.folder or file.name
    table = RecordReader(file, _FactRow, _SentenceRow, _QuestionRow, layout=layout)
    # The first place of each kind of row.
    has_relation: dict[bool, str] = {}
    has_gap: dict[bool, str] = {}
    separators: set[str] = set()
    for place, row in table:
        is_published = _WIKIDATA_RELATION.fullmatch(row.relation or path_relation)
        if row.question and row.subject and is_published and not layout.columns.get("question"):
            row.question = ""
            warn_once(
                f"{name}: ignoring the questions, since Wikidata's relations are asked with "
                'published prompts. To ask them, set the option `columns` to {"question": COLUMN}.'
            )
        prompt = row.prompt()
        is_meant = not row.subject or True in has_gap or layout.columns.get("sentence")
        if not prompt and (row.question or (row.sentence and is_meant)):
            asked = "question" if row.question else "sentence"
            table.reject(file.error(place, f"field {asked!r} {_NEEDS_A_GAP}"))
            continue
        if row.sentence and not row.question:
            has_gap.setdefault(bool(prompt), place)
        has_relation.setdefault(bool(row.relation), place)
        table.count(len(row.object) - 1)
        for cell in (row.object, row.wrong, *row.alias_lists()) if not layout.separator else ():
            mark = _LIKELY_SEPARATOR.search(cell[0]) if len(cell) == 1 else None
            if mark and mark[0] not in separators:
                separators.add(mark[0])
                warn_once(
                    f"{file.name}, {place}: {cell[0][:60]!r} is read as one name. If it is "
                    f"several, set the option `separator` to {json.dumps(mark[0])}."
                )
        yield place, row, prompt
    if len(has_relation) > 1:
        raise file.error(
            has_relation[False],
            "field 'relation' is empty, but other records have one. Fill it in.",
        )
    if len(has_gap) > 1:
        raise file.error(
            has_gap[False], f"field 'sentence' {_NEEDS_A_GAP} Other records have a gap."
        )
    if False in has_gap:
        warn_once(
            f"{name}: ignoring the facts' sentences, which have no gap. A sentence {_NEEDS_A_GAP}"
        )


def _require_one_spelling(relations: Mapping[str, _RelationRows]) -> None:
    """Raise if two relation names differ only in case, spacing, Unicode form or a final dot."""
    spellings: dict[str, str] = {}
    for name, found in relations.items():
        plain = " ".join(normalize("NFKC", name).casefold().rstrip(".").split())
        if (other := spellings.setdefault(plain, name)) != name:
            raise KprobeError(
                f"{found.place}: field 'relation' is {name[:60]!r}, but elsewhere {other[:60]!r}. "
                "Spell it in one way."
            )
