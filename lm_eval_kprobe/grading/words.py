"""Splits text into words, so that two spellings of a name, a number or a date become equal."""

import re
import string
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

from lm_eval_kprobe.data.text import UNSPACED

WordKind = Literal["word", "number", "month", "filler", "punctuation"]


class Word(NamedTuple):
    """One word or punctuation mark of a text."""

    key: str
    """Its spelling without case, accents and plural ending. A number is in digits."""
    stem: str
    """What it shares with its other forms."""
    kind: WordKind
    capitalised: bool = False
    is_content: bool = False
    """Whether it is neither punctuation nor a filler such as "the"."""

    @property
    def is_name(self) -> bool:
        """Whether it is a capitalised word, a number or a month."""
        return self.is_content and (self.capitalised or self.kind != "word")


def _numbered(names: str, start: int, step: int = 1) -> dict[str, int]:
    """Map the space-separated `names` to the numbers `start`, `start + step`, and so on."""
    return {name: start + step * place for place, name in enumerate(names.split())}


STEM_LENGTH = 6
_VERB_ENDING = re.compile(r"(?<=.{5})(?:ing|ed)$")
_FILLERS = frozenset(
    """a an the of in on at to by for from with as into about and or but nor not no never than is
    are was were be been being am do does did has have had will would can could may might it its
    this that these those there he she they his her their him them i you we my your our me s which
    who whom what when where why how also so if im ive""".split()  # noqa: SIM905
)
_MONTHS = """january february march april may june july august september october november
    december""".split()  # noqa: SIM905
_MONTH_NAMES = {name: month for month in _MONTHS for name in (month, month[:3])} | {
    "sept": "september"
}
_NUMBER_NAMES = {
    **_numbered("zero one two three four five six seven eight nine ten eleven twelve", 0),
    **_numbered("thirteen fourteen fifteen sixteen seventeen eighteen nineteen", 13),
    **_numbered("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10),
    **_numbered("first second third fourth fifth sixth seventh eighth ninth tenth eleventh", 1),
    **_numbered("twelfth thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth", 12),
    **_numbered("nineteenth twentieth", 19),
    "none": 0,
    "once": 1,
    "twice": 2,
}
# A single "V" or "X" is as often a letter.
_ROMAN_NUMERALS = {
    **_numbered("II III IV", 2),
    **_numbered("VI VII VIII IX", 6),
    **_numbered("XI XII XIII XIV XV XVI XVII XVIII XIX XX", 11),
}
_SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_RESPELLINGS = str.maketrans(
    {
        **dict.fromkeys([*range(0x300, 0x370), *map(ord, "⁰¹²³⁴⁵⁶⁷⁸⁹")], ""),  # accents, footnotes
        **dict(zip("øØłŁđĐ\u0131", "oOlLdDi", strict=True)),
        **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
        **{"æ": "ae", "œ": "oe", "\u2019": "'", "\u2044": "/", "♯": "#", "。": ".", "、": ","},
    }
)
_TOKEN = re.compile(
    r"(?:[A-Z]\.){2,}|[A-Z]\.(?= +[A-Z])|(?:Mrs?|Dr|St|Jr|Mt)\.(?= )"  # these end no sentence
    r"|[A-Z][a-z]{2,3}\.(?= \d\d?,)"  # Nov. 9, 1989
    r"|[A-Za-z][a-z]+(?=[A-Z][a-z])"  # a space was lost, as in "inParis"
    rf"|[^\W\d_{UNSPACED}]+(?:'(?!s\b)[a-zA-Z]+)?(?:[#+]+(?!\w))?"
    r"|(?:(?<![\w.)])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:(?:\.\d+)+|(?<!\d{3})/\d\d?(?![\d/]))?(?:st|nd|rd|th|'?s\b)?"
    rf"|[{UNSPACED}]|[.,;:!?()/&%•—\n]|(?<=\d)-(?=\d)| - "
)
_DIGIT = re.compile(r"[0-9]")
_SPACED_THOUSANDS = re.compile(r"\b(?<![.,])(\d{1,3}) (\d{3})(?: (\d{3}))?\b")
_NUMERIC_DATE = re.compile(r"\b(?:(\d{4})-(\d\d)-(\d\d)|(\d\d?)[./-](\d\d?)[./-](\d{4}))\b")
# Each pattern is tried only on texts that hold its clue.
_REWRITINGS = [
    (clue, re.compile(pattern), replacement)
    for clue, pattern, replacement in [
        ("-", r"\b(\d\d)(\d\d)-(\d\d)\b", r"\1\2-\1\3"),  # 1648-51
        ("A ", r"(?:^|(?<=[.!?:•] )|(?<=\n))A(?= (?!is\b|was\b|or\b|and\b)\w)", "a"),  # article
        (" a", r" a(?=[.,!]|$)", " A"),  # the letter
        (" I", r"(?<=[a-z] )I(?=[.,;)]|$| (?:of|is|was the|and|or|in|who)\b)", "1"),  # Charles I
        ("o longer", r"\b[Nn]o longer\b", "not"),
        ("是", "不是", " not "),
        ("或", "或者?", " or "),
    ]
]
_NUMBER_WORDS = frozenset((*_NUMBER_NAMES, *_SCALES, "minus"))
_TENS = "|".join(name for name, value in _NUMBER_NAMES.items() if value >= 20)
_UNITS = "|".join(name for name, value in _NUMBER_NAMES.items() if value < 10)
_SMALL = rf"(?:(?:{_TENS})[ -](?:{_UNITS})|{'|'.join(_NUMBER_NAMES)})\b"
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_SPELLED_NUMBER = re.compile(
    rf"\b(?!one of\b|(?<=the )one\b)(?P<minus>(?:minus|negative) )?(?P<number>"
    rf"(?:(?<![.,])[0-9]{{1,9}}(?:\.[0-9]{{1,9}})?(?= {_SCALE})|{_SMALL}|{_SCALE})"
    rf"(?: {_SCALE}(?:(?: and)? {_SMALL})?){{0,6}}|(?<=minus )[0-9]{{1,9}}(?:\.[0-9]{{1,9}})?)"
    r"(?P<half> and a half)?",
    re.IGNORECASE | re.ASCII,
)
_SYMBOLS = {
    **{mark: Word(mark, mark, "punctuation") for mark in ".,;:!?()/•—\n-"},
    " - ": Word("—", "—", "punctuation"),
    "&": Word("and", "and", "filler"),
    "%": Word("percent", "percent", "word", is_content=True),
}
_PLAIN_WORD = re.compile(rf"[^\s{UNSPACED}]+|\S")
_PLAIN_NUMBER = re.compile(r"-?\d{0,20}(?:\.\d{1,20})?")


def split_words(text: str) -> list[Word]:
    """Return a text's words and punctuation. In a script without spaces, a character is a word."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text.translate(_RESPELLINGS))
        text = unicodedata.normalize("NFC", decomposed.translate(_RESPELLINGS))
    if _DIGIT.search(text):
        text = _SPACED_THOUSANDS.sub(r"\1\2\3", _NUMERIC_DATE.sub(_date_in_words, text))
    for clue, pattern, replacement in _REWRITINGS:
        if clue in text:
            text = pattern.sub(replacement, text)
    tokens = _TOKEN.findall(text)
    if not _NUMBER_WORDS.isdisjoint(map(str.lower, tokens)):
        tokens = _TOKEN.findall(_SPELLED_NUMBER.sub(_spelled_in_digits, text))
    return list(map(_word, tokens))


def plain_words(text: str) -> tuple[str, ...]:
    """Split a text as SQuAD does, into words without case, punctuation and articles.

    Unlike there, punctuation of any script goes, each character of a script without spaces is a
    word, and an article stays if it is all ("A").
    """
    kept = (
        character
        for character in unicodedata.normalize("NFKC", text).casefold()
        if character not in string.punctuation and unicodedata.category(character)[0] != "P"
    )
    found = tuple(_PLAIN_WORD.findall("".join(kept)))
    return tuple(word for word in found if word not in ("a", "an", "the")) or found


@lru_cache(maxsize=2**16)
def _word(token: str) -> Word:
    """Turn one token into a `Word`: its normalised spelling, stem and type, such as number."""
    if token in _SYMBOLS:
        return _SYMBOLS[token]
    key, kind = _spelling(token)
    stem = _VERB_ENDING.sub("", key)[:STEM_LENGTH] if kind == "word" else key
    return Word(key, stem, kind, token[0].isupper(), is_content=kind != "filler")


def _spelling(token: str) -> tuple[str, WordKind]:
    """Return a token in normal form (lower case, singular, digits), and its type of word."""
    if any(map(str.isdecimal, token)):
        return _in_digits(token), "number"
    if token in _ROMAN_NUMERALS:
        return str(_ROMAN_NUMERALS[token]), "number"
    key = token.casefold().replace(".", "").replace("'", "")
    if token.lower().endswith("n't") or key == "cannot":
        return "not", "filler"
    if key in _MONTH_NAMES and token != "may":
        return _MONTH_NAMES[key], "month"
    if key in _FILLERS and not (token.isupper() and key in ("a", "s", "it", "who", "am")):
        return "an" if key == "a" else key, "filler"
    return _singular(key), "word"


def _in_digits(token: str) -> str:
    """Write a number in its shortest form: "1,500.0" becomes "1500", and "4th" becomes "4"."""
    digits = re.sub(r"[,$€£']|st|nd|rd|th", "", token)
    return f"{Decimal(digits).normalize():f}" if _PLAIN_NUMBER.fullmatch(digits) else digits


def _singular(key: str) -> str:
    """Strip an English plural ending from a word, unless it is under 4 letters or ends in "ss"."""
    if len(key) <= len("gas") or key.endswith("ss"):
        return key
    return re.sub(r"(?<=[sxho])es$|s$", "", re.sub(r"(?<=..)ies$", "y", key))


def _date_in_words(date: re.Match[str]) -> str:
    """Rewrite a matched numeric date as "9 november 1989". Keep an ambiguous or invalid one."""
    year, month, day = date.group(1, 2, 3)
    if not year:
        year, (month, day) = date[6], sorted(date.group(4, 5), key=int)
        if int(month) != int(day) <= len(_MONTHS):
            return date[0]
    return f"{day} {_MONTHS[int(month) - 1]} {year}" if 0 < int(month) <= 12 else date[0]


def _spelled_in_digits(spelled: re.Match[str]) -> str:
    """Return a matched spelled-out number in digits: "minus twenty-one" becomes "-21"."""
    total = group = Decimal(0)
    for name in re.split("[ -]", spelled["number"].casefold()):
        if name == "hundred":
            group = (group or Decimal(1)) * _SCALES[name]
        elif name in _SCALES:
            total, group = total + (group or 1) * _SCALES[name], Decimal(0)
        elif name != "and":
            group += _NUMBER_NAMES[name] if name in _NUMBER_NAMES else Decimal(name)
    half = Decimal("0.5") if spelled["half"] else 0
    return f"{'-' if spelled['minus'] else ''}{total + group + half:f}"
