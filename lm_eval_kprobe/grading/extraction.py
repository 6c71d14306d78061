"""The first step of grading: take the answer out of a reply, without thinking and markup."""

import re

from lm_eval_kprobe.models.generation import Reply

_ENCLOSED = re.compile(
    r"<answer>([^<]+)|\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}|\"answer\": *\"?([^\"}]+)", re.IGNORECASE
)
_MARKUP = re.compile(
    r"<\|\w+\|>|</?[a-z]+ ?/?>|~~[^~]*~~"  # special tokens, tags, text that is struck out
    r"|\[\^?\d{1,2}\^?\]|(?<=\])\(http[^\s()]*\)"  # footnotes, links
    r"|\\(?:text|math)[a-z]*|\\[()\[\],!]|[{}]"  # LaTeX
    r"|^```\w*$|[*`]+|^#+ |(?<!\w)_{1,2}(?=[^\W_])|(?<=[^\W_])_{1,2}(?!\w)",  # Markdown
    re.MULTILINE,
)
_HEADING = re.compile(r"^#+ ([^\n:]*):?(?=\n)", re.MULTILINE)
_BULLET = re.compile(r"^ *(?:[-*•]|\d{1,2}[.)]) +(?=\S)", re.MULTILINE)
# A model that was shown examples may go on to invent the next one.
_NEXT_EXAMPLE = re.compile(r"\n(?:Q|Question|Sentence|Passage|New Fact|Prompt):")
_ANNOUNCEMENT = re.compile(
    r"\b(?:^|(?<=[.!?,;] )|(?<=\bso )|(?<=\bbut ))"
    r"(?:(?:the|my) )?(?:(?:final|correct|right|short) )?"
    r"(?:answer|reply|missing words?)(?: is\b:?| are\b:?|:|$)\s*(?=[^\s.])",
    re.IGNORECASE | re.MULTILINE,
)
_CORRECTION = re.compile(
    r"[.!?,…—\n]\s?(?:"
    r"(?i:(?:oh|no|but|wait|sorry|oops|hmm|actually|on second thought)[,.!]? ){1,4}"
    r"(?:(?i:that(?:'s| is| was) (?:wrong|incorrect|not right)|i was wrong|i meant?|make that)\W+"
    r"|(?i:it(?:'s| is| was) )(?=[A-Z\d])|(?=(?:[A-Z\d]\w* ?){1,3}\.?\Z)|(?<=[Nn]o[,.] ))"
    r"|(?i:correction:|i meant?\b,?|scratch that\W) *)"
)
# A lead-in, a courtesy, or the question with its blank still empty.
_COURTESY = (
    r"(?:sure|certainly|of course|ok|okay|alright|well|hm+|ah|easy|let me think"
    r"|let's see|(?:good|great) question)[!.,]+"
)
_PREAMBLE = re.compile(
    rf"(?:{_COURTESY} ?)?(?:(?=.*\b(?:here|answers?|words?|sentence)\b)[^.]{{0,60}}:|.*___\W*)?",
    re.IGNORECASE,
)
_OPENING = re.compile(rf"{_COURTESY} +|(?:sentence|prompt): *", re.IGNORECASE)


def extract_answer(reply: Reply) -> str:
    """Return the part of a reply that answers, as plain text with "•" before each list item.

    If the reply marks an answer or corrects itself, the text begins at the last such place.
    """
    text = reply.without_thinking.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = text.replace("\N{NO-BREAK SPACE}", " ").strip()
    if enclosed := _ENCLOSED.findall(text):
        text = "".join(enclosed[-1])
    text = _NEXT_EXAMPLE.split(_without_preamble(_without_markup(text)), maxsplit=1)[0]
    text = _CORRECTION.split(text)[-1] or text
    if any(map(text.lower().__contains__, ("answer", "reply", "missing word"))):
        text = _ANNOUNCEMENT.split(text)[-1] or text
    return text.strip()


def answer_line(answer: str) -> str:
    """Return the first line of an extracted answer, for tasks that ask for a few words only."""
    lines = answer.split("\n")
    return next((line for line in lines if not line.endswith(":")), lines[0]).removeprefix("• ")


def has_finished_line(reply: Reply) -> bool:
    """Tell whether a reply ended a line that is more than a lead-in such as "Sure!"."""
    *finished, _ = map(str.strip, _without_markup(reply.without_thinking).split("\n"))
    return any(not (line.endswith(":") or _PREAMBLE.fullmatch(line)) for line in finished)


def _without_markup(text: str) -> str:
    """Remove Markdown, LaTeX and tags. A heading ends in ":", and a list item begins with "•"."""
    return _MARKUP.sub("", _BULLET.sub("• ", _HEADING.sub(r"\1:", text)))


def _without_preamble(text: str) -> str:
    """Remove blank lines, and the lead-ins and courtesies with which a reply opens."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    start = next((n for n, line in enumerate(lines) if not _PREAMBLE.fullmatch(line)), 0)
    text = "\n".join(lines[start:])
    return text[opening.end() :] if (opening := _OPENING.match(text)) else text
