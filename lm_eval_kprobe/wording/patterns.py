"""Sentence patterns for ConceptNet's relations, and a triple worded by one of them."""

import re
from dataclasses import dataclass
from typing import Literal

import yaml

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.models.queries import Gap, Span

Role = Literal["head", "tail"]


@dataclass(frozen=True)
class Form:
    """A head or tail as a sentence has it, such as "playing chess" or "a" and "cat"."""

    words: str
    article: str = ""
    """With its trailing space. A masked model sees it as context, not as part of the entity."""


@dataclass(frozen=True)
class Slot:
    """The place of the head or the tail in a pattern, and whether its words may be inflected."""

    role: Role
    inflects: bool = True


Pattern = tuple[str | Slot, ...]

# Templates are rendered with one private-use character per slot, and then cut at those. So a
# triple's own text never passes through Jinja, and its place in the sentence is known.
_SLOTS = {
    "head": Slot("head"),
    "tail": Slot("tail"),
    "bare_head": Slot("head", inflects=False),
    "bare_tail": Slot("tail", inflects=False),
}
_MARKS = {name: chr(0xE000 + number) for number, name in enumerate(_SLOTS)}


@dataclass(frozen=True)
class Wording:
    """A triple as a sentence: a pattern, filled with a form of the head and of the tail."""

    pattern: Pattern
    head: Form
    tail: Form

    @property
    def text(self) -> str:
        """The whole sentence, capitalised."""
        text = self._join(self.pattern)
        return text[0].upper()[0] + text[1:]

    def span(self, role: Role) -> Span:
        """Return the characters of the entity's own words."""
        place = [isinstance(part, Slot) and part.role for part in self.pattern].index(role)
        end = len(self._join(self.pattern[: place + 1]))
        return end - len(getattr(self, role).words), end

    def gap_for_tail(self, answers: tuple[str, ...]) -> Gap:
        """Return the sentence with a gap for these answers in place of its tail."""
        start, end = self.span("tail")
        return Gap(self.text[:start], answers, self.text[end:])

    def _join(self, parts: Pattern) -> str:
        """Write out parts of the pattern, with the head and the tail in their slots."""
        forms = {"head": self.head, "tail": self.tail}
        return "".join(
            part if isinstance(part, str) else forms[part.role].article + forms[part.role].words
            for part in parts
        )


def read_patterns(inputs: Inputs) -> dict[str, list[Pattern]]:
    """Read the shipped sentence patterns, by relation."""
    file = inputs.open("template", shipped_folder("templates") / "conceptnet.yaml")
    return {
        relation: [_split_at_slots(Template(source, file.name)) for source in sources]
        for relation, sources in yaml.safe_load(file.text).items()
    }


def name_pattern(relation: str) -> Pattern:
    """Use the relation's own name, split into words, as the sentence."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", relation).lower()
    return (Slot("head"), f" {words} ", Slot("tail"), ".")


def _split_at_slots(template: Template) -> Pattern:
    """Turn a template into its fixed pieces of text and the slots between them."""
    slots = {mark: _SLOTS[name] for name, mark in _MARKS.items()}
    parts = re.split(f"([{''.join(slots)}])", template.render(**_MARKS))
    return tuple(slots.get(part, part) for part in parts if part)
