"""Which of a file's columns fill which fields of a record type.

A record type is a pydantic model whose fields list the names that they go by. A field that is a
tuple takes several values, from any number of columns.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Annotated, Any, Generic, Literal, NamedTuple, get_args, get_origin

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import listing
from lm_eval_kprobe.data.parsing import ModelT

ColumnMap = Mapping[str, str | Sequence[str] | None]
"""From a field to the file's column or columns for it, or to None for no column."""
_NUMBERED = re.compile(r"(\D+?)_?(\d{1,9})")
# Names of columns that number the records, and of others that hold nothing to ask.
_NUMBERING = re.compile(r"(.*[_.])?(id|idx|index|uuid|key|no|nr|n|number|row|#)|unnamed.*")
_REMARKS = re.compile(r"(.*[_.])?(meta|metadata|note|comment|source|url|date|topic|version)s?")
_ALIKE = 0.8
_SPELLINGS = {
    "training": "train",
    "testing": "test",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
}


def column(*names: str, default: Any = ...) -> Any:
    """Declare a pydantic field read from the first column in `names`. "a#" means a1, a2, ..."""
    return Field(default, validation_alias=AliasChoices(*names))


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Normalise a column's name, so that "Sub Label", "subLabel" and "sub_label" are one."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z])", "_", name.strip()).casefold()


@cache
def _column_names(model: type[BaseModel]) -> dict[str, list[str]]:
    """Map each field of a record type to the column names that may fill it."""
    aliases = {field: info.validation_alias for field, info in model.model_fields.items()}
    return {field: getattr(alias, "choices", [field]) for field, alias in aliases.items()}


class FieldSource(NamedTuple):
    """The columns that fill one field."""

    field: str
    key: str
    """The name under which the record type takes the field's value."""
    columns: list[str]
    takes_several: bool


@dataclass(frozen=True)
class ColumnMatch(Generic[ModelT]):
    """How some columns fill one record type."""

    model: type[ModelT]
    sources: list[FieldSource]
    missing: list[str]
    """The required fields that were not found."""
    required: int


class Columns(Generic[ModelT]):
    """Matches a file's columns to the fields of record types, by name or by the user's mapping."""

    def __init__(self, models: Sequence[type[ModelT]], mapping: ColumnMap | None) -> None:
        """Validate `mapping`, the user's `columns` option. It is None if no such option exists."""
        self._models, self._mapping = models, mapping
        self._fields = list(
            dict.fromkeys(field for model in models for field in _column_names(model))
        )
        self._chosen = {
            plain(key): [plain(name) for name in ([to] if isinstance(to, str) else to or ())]
            for key, to in (mapping or {}).items()
        }
        self.mapped = {name for names in self._chosen.values() for name in names}
        known = {
            name for model in models for names in _column_names(model).values() for name in names
        }
        if unknown := self._chosen.keys() - known - set(self._fields):
            raise KprobeError(
                f"The option `columns` has the key {min(unknown)!r}. Its keys are fields, and its "
                f"values are your file's columns. The fields are: {', '.join(self._fields)}."
            )
        paths = [name.split(".") for name in known | self.mapped]
        self._steps = {".".join(path[:n]): path[n] for path in paths for n in range(1, len(path))}
        self.match = lru_cache(maxsize=256)(self._best_match)

    def flat(self, record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield a record's (name, value) pairs, flattening nested fields in use to "a.b" names."""
        for key, value in record.items():
            step = self._steps.get(plain(name := prefix + key))
            if step and isinstance(value, list) and step.isdigit():
                value = {str(place): item for place, item in enumerate(value)}
            elif step and value and isinstance(value, list) and isinstance(value[0], dict):
                value = {k: [isinstance(v, dict) and v.get(k) for v in value] for k in value[0]}
            if step and isinstance(value, dict):
                yield from self.flat(value, f"{name}.")
            else:
                yield name, value

    def match_record(self, record: Mapping[str, Any]) -> ColumnMatch[ModelT]:
        """Find the record type that fits a record best, and the keys that fill its fields."""
        return self.match(tuple(name for name, _ in self.flat(record)))

    def fits_any(self, rows: Iterable[object]) -> bool:
        """Tell whether some row has a column for each required field."""
        return any(isinstance(row, dict) and not self.match_record(row).missing for row in rows)

    def under(self, key: str) -> "Columns[ModelT]":
        """Return a copy for records nested under JSON key `key`, mapping "key.name" to "name"."""
        inner = {
            field: [name.removeprefix(f"{plain(key)}.") for name in names]
            for field, names in self._chosen.items()
        }
        return Columns(self._models, None if self._mapping is None else inner)

    def _best_match(self, columns: tuple[str, ...]) -> ColumnMatch[ModelT]:
        """Return the match of the record type with the lowest share of missing required fields."""
        matches = (self._match(model, {plain(c): c for c in columns}) for model in self._models)
        return min(matches, key=lambda match: len(match.missing) / match.required)

    def _match(self, model: type[ModelT], columns: Mapping[str, str]) -> ColumnMatch[ModelT]:
        """Find the columns for each field of `model`. `columns` maps normalised to real names."""
        unless: Mapping[str, str] = getattr(model, "ignored_beside", {})
        free = [c for c in columns if c not in self.mapped and unless.get(c) not in columns]
        numbered = sorted((int(m[2]), m[1], c) for c in free if (m := _NUMBERED.fullmatch(c)))
        sources, missing = [], []
        for field, names in _column_names(model).items():
            wanted = next((self._chosen[n] for n in (field, *names) if n in self._chosen), None)
            if wanted is None or (wanted and columns.keys().isdisjoint(wanted)):
                wanted = [name for name in names if name in free][:1]
                wanted += [c for _, stem, c in numbered if f"{stem}#" in names]
            info = model.model_fields[field]
            if found := [columns[name] for name in wanted if name in columns]:
                takes_several = get_origin(info.annotation) is tuple
                sources.append(FieldSource(field, names[0], found, takes_several))
            elif info.is_required():
                missing.append(field)
        required = sum(info.is_required() for info in model.model_fields.values())
        return ColumnMatch(model, sources, missing, required)

    def advice(self, match: ColumnMatch[ModelT], columns: Collection[str]) -> str:
        """Write the error message for missing fields: the file's columns, and how to map them."""
        problem = (
            f"found no {' and no '.join(map(repr, match.missing))} among the columns "
            f"{listing(filter(None, columns))}."
        )
        if self._mapping is None:
            return f"{problem} Add or rename one."
        given = {field: names for field, names in self._mapping.items() if names}
        guess = given | dict.fromkeys(match.missing, "COLUMN") | self._guess(match, columns)
        return (
            f"{problem} Map them with the option `columns` (--columns), such as "
            f"{json.dumps(guess, ensure_ascii=False)}. Its keys may be: {', '.join(self._fields)}."
        )

    def _guess(self, match: ColumnMatch[ModelT], columns: Collection[str]) -> dict[str, str]:
        """Map missing fields to unused columns: by similar name, else in order if counts match."""
        used = {name for source in match.sources for name in source.columns}
        free = (c for c in columns if c and c not in used and not _NUMBERING.fullmatch(plain(c)))
        spare, guess = {_name_with_words_sorted(plain(c)): c for c in free}, {}
        for field in match.missing:
            names = map(_name_with_words_sorted, _column_names(match.model)[field])
            alike = (c for name in names for c in get_close_matches(name, spare, cutoff=_ALIKE))
            if closest := next(alike, None):
                guess[field] = spare.pop(closest)
        left = [field for field in match.missing if field not in guess]
        if len(left) == len(spare) and not any(
            _REMARKS.fullmatch(plain(c)) for c in spare.values()
        ):
            guess |= zip(left, spare.values(), strict=True)
        return guess


def _name_with_words_sorted(name: str) -> str:
    return " ".join(sorted(name.split("_")))


def leaves(record: Mapping[str, Any], depth: int = 3) -> Iterable[str]:
    """Yield a record's dotted key paths, such as "answer.text", down to `depth` nested levels."""
    for key, value in record.items():
        inner = value[0] if value and isinstance(value, list) else value
        below = list(leaves(inner, depth - 1)) if depth and isinstance(inner, dict) else []
        yield from [f"{key}.{name}" for name in below] or [key]


def _standard_split(value: object) -> object:
    """Spell a split's name in the standard way: "Validation" becomes "dev", and blank None."""
    if not isinstance(value, str):
        return value
    name = value.strip().casefold()
    return _SPELLINGS.get(name, name) or None


SplitName = Literal["train", "dev", "test"]
SplitField = Annotated[SplitName | None, BeforeValidator(_standard_split)]


def split_named(name: str) -> SplitName | None:
    """Return the split that a name such as "valid" or "test" stands for, or None."""
    return next((split for split in get_args(SplitName) if split == _standard_split(name)), None)


def uses_splits(places: Mapping[SplitName | None, str]) -> bool:
    """Tell whether records name their splits. Refuse them if only some do, or none is tested.

    `places` maps each split, or None, to the place of its first record.
    """
    if not any(places):
        return False
    if None in places:
        raise KprobeError(f"{places[None]}: field 'split' is empty; expected train, dev or test.")
    if "test" not in places:
        first = next(iter(places.values()))
        raise KprobeError(
            f"{first}: no record has the split 'test'. Give that split to the records to be tested."
        )
    return True
