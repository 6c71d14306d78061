"""Scripts that put no spaces between words, such as Chinese, Japanese and Thai."""

import re

UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3001-\u30ff"  # Chinese and Japanese punctuation, kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\uff01-\uff9f"  # full-width forms, half-width kana
)
"""The inside of a character class."""

_CHARACTER = re.compile(f"[{UNSPACED}]")
_ENDING = re.compile(rf"[{UNSPACED}][\W\d]{{0,20}}\Z")


def has_unspaced_text(text: str) -> bool:
    return not text.isascii() and bool(_CHARACTER.search(text))


def space_after(prompt: str) -> str:
    """Return what stands between a prompt and its answer. The prompt's last letter decides."""
    return " " if prompt.isascii() or not _ENDING.search(prompt) else ""
