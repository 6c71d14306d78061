"""Recognises a reply that says that it does not know, or that refuses to answer."""

import re

_REFUSALS = (
    # "I don't know", "I'm not sure", "I have no idea", "I can't help with that"
    r"i(?:'m| am|'ve| have)?(?: \w+ly| just| still| do| did| can| could| will| would)?"
    r"(?: ?not|n't|'t| won't| dont| cant| never| no| lack| un(?:able|sure|certain|aware|familiar))"
    r"\b(?! (?:think|believe|doubt)\b)",
    r"i(?:'d| would| must| have to|'ll| will)? (?:rather not|prefer not|decline|pass|forget)\b",
    # The same without a subject
    r"(?<![\w,] )(?:not sure|unsure|unable to|no idea|no clue|(?:don't|do not|can't|cannot) "
    r"(?:know|say|tell|recall|remember|answer))\b",
    r"(?<![\w,] )(?:(?:it|that|this)(?:'s| is) )?(?:unknown|unclear|uncertain|unanswerable"
    r"|not known|n/a|idk|no answer|no comment|sorry|pass)(?: to me)? *(?:[.!]|$)",
    # "There is not enough information", "That information is not available"
    r"(?:no|(?:not|\w+n't) (?:enough|sufficient)|insufficient)(?: \w+){0,3} "
    r"(?:information|data|context|details|records?)\b",
    r"(?:information|details?|data|answer|that) (?:is|are)(?: ?not|n't| un) ?(?:\w+ly )?"
    r"(?:available|known|provided|specified|clear|something i)\b",
    r"(?:impossible|not possible|hard|difficult|no way) (?:for me )?(?:to|of) "
    r"(?:say|know|tell|determine|answer)",
    r"(?:cannot|can't) be (?:determined|answered)|(?:beyond|outside)(?: of)? my\b",
    r"(?:(?:could|can) you|please) (?:please )?(?:clarify|specify|provide|give)\b",
)
_REFUSAL = re.compile(rf"\b(?:{'|'.join(_REFUSALS)})|不知道|不确定|无法回答", re.IGNORECASE)
# A refusal comes early. Looking no further also keeps long replies cheap.
_OPENING_CHARACTERS = 300
# Disclaimers, advice and talk of itself stand around a refusal, and are no answer either.
_DISCLAIMER = re.compile(
    r"\b(?:as an? [^,]{0,40}?(?:ai|model|chatbot|assistant)"
    r"|my (?:last|knowledge|training)|apologi[sz]e|sorry)\b[^,]*"
    r"|^ *(?:\w+ly|hmm|well|alas)(?:,|$)",
    re.IGNORECASE,
)
_ADVICE = re.compile(
    r"\b(?:(?:check|consult|recommend|suggest|search|try|contact|visit|ask)(?:ing)?|refer to"
    r"|websites?|(?:may|might) (?:list|have|know|help)"
    r"|let me know|look(?:ing)? (?:it )?up|i(?:'m| am) (?:\w+ed|here|an?|only))\b",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(r"(?<=[^A-Z][.!?])\s|[;\n—。]|\b(?=(?i:but|however|though|although)\b)")
_TITLE_CASE = re.compile(r" [A-Z][a-z]")
GUESS = re.compile(
    r"\b(?:i (?:think|believe)|i'd say|guess|probably|maybe|perhaps|possibly|(?:might|could) be)\b",
    re.IGNORECASE,
)


def split_refusal(answer: str, question: str) -> tuple[bool, str]:
    """Return whether an answer opens with a refusal, and its text without the refusal.

    Words that repeat the question are no refusal: "Who sang 'I Don't Want to Miss a Thing'?"
    """

    def refusal_in(text: str) -> re.Match[str] | None:
        return next((m for m in _REFUSAL.finditer(text) if not _is_title(m, question)), None)

    if not refusal_in(answer[:_OPENING_CHARACTERS]):
        return False, answer
    claims = []
    for clause in _CLAUSE_END.split(answer):
        if not (mark := refusal_in(clause) or _ADVICE.search(clause)):
            claims.append(clause)
            continue
        # A guess may stand before a comma ("Paris, I'm not sure") or after one.
        claims.append(clause[: mark.start()].rpartition(",")[0])
        if GUESS.search(rest := clause[mark.end() :].partition(",")[2]):
            claims.append(rest)
    return True, "\n".join(
        filter(None, (_DISCLAIMER.sub("", claim).strip(", ") for claim in claims))
    )


def _is_title(refusal: re.Match[str], question: str) -> bool:
    """Tell whether words like "I Don't Know" are the title of a song or film, not a refusal."""
    following = refusal.string[refusal.start() : refusal.end() + len(" know")]
    return bool(_TITLE_CASE.search(refusal[0])) or following.lower() in question.lower()
