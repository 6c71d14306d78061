"""Tests whether a candidate still answers and stops in a chat, which ranked tasks do not show."""

from dataclasses import dataclass, replace

from lm_eval_kprobe.common import KprobeError, first_line
from lm_eval_kprobe.models.generation import Decoding, Generator
from lm_eval_kprobe.models.queries import Makeup
from lm_eval_kprobe.results.compare.comparison import ChatCheck
from lm_eval_kprobe.results.compare.explanation import makeup_changes

# Easy enough for the smallest chat models. No question holds its own answer.
_ANSWERS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
    "Which day of the week comes after Monday?": "tuesday",
    "What is the opposite of hot?": "cold",
    "Which planet is the largest in the solar system?": "jupiter",
}
# The second limit is for a model that is still thinking at the first.
_REPLY_TOKENS = (256, 4096)
_HALF = len(_ANSWERS) / 2
_CHAT_PARTS = ("chat template", "end tokens")


@dataclass(frozen=True)
class ChatSample:
    """How one model did on the plain questions."""

    answered: int = 0
    stopped: int = 0
    fault: str | None = None
    """Why it could not be asked at all."""
    is_unavailable: bool = False
    """Whether it is an API that left half of the questions without a reply."""

    @property
    def can_chat(self) -> bool:
        """Whether the model got at least half the questions right, and ended half its replies."""
        return min(self.answered, self.stopped) >= _HALF

    def describe(self) -> str:
        """Return a phrase that says how many questions were answered and how many replies ended."""
        answered = f"answered {self.answered} of {len(_ANSWERS)} plain questions"
        return f"{answered}, and ended {self.stopped} of its replies"


def sample_chat(generator: Generator | None) -> ChatSample:
    """Ask six easy questions in the chat template, and count right answers and ended replies."""
    if generator is None or generator.as_turn is None:
        return ChatSample(fault="it has no chat template")
    questions = list(_ANSWERS)
    try:
        texts = [generator.as_sent(question, Decoding(chat=True)) for question in questions]
    except (KprobeError, TypeError) as error:
        return ChatSample(fault=f"its chat template fails ({first_line(error.__cause__ or error)})")
    if not all(question in text for question, text in zip(questions, texts, strict=True)):
        return ChatSample(fault="its chat template leaves out the user's message")
    for limit in _REPLY_TOKENS:
        replies = generator.write(questions, _within_window(generator, Decoding(limit, chat=True)))
        if not any(reply.cut_off_thinking for reply in replies):
            break
    # An API that fails says nothing about the model behind it.
    if generator.only_chats and sum(reply.is_missing for reply in replies) >= _HALF:
        return ChatSample(is_unavailable=True)
    answers = zip(_ANSWERS.values(), replies, strict=True)
    return ChatSample(
        answered=sum(answer in reply.without_thinking.casefold() for answer, reply in answers),
        stopped=sum(not reply.cut_off for reply in replies),
    )


def judge_chat(
    baseline: Makeup, candidate: Makeup, before: ChatSample | None, after: ChatSample
) -> ChatCheck:
    """Pass or fail the new model on answering easy chat questions and ending its replies.

    `before` is None for a stored baseline, which cannot be asked.
    """
    if after.fault:
        return ChatCheck("fail", f"the candidate cannot be asked, since {after.fault}.")
    for role, sample in (("baseline", before), ("candidate", after)):
        if sample and sample.is_unavailable:
            return ChatCheck("inconclusive", f"the {role}'s API left plain questions unanswered.")
    if ending := _lost_ending(baseline, candidate):
        reason = f"its chat template ends a reply with {ending}, which is not its end token"
        return ChatCheck("fail", f"the candidate would not stop, since {reason}.")
    if before and (decline := _find_decline(before, after)):
        return decline
    did = f"the candidate {after.describe()}"
    if before and before.can_chat:
        return ChatCheck("pass", f"{did}.")
    why = "does not answer plain questions and stop" if before else "is a stored run"
    if any(change.part in _CHAT_PARTS for change in makeup_changes(baseline, candidate)):
        reason = f"the chat template or the end tokens changed, and the baseline {why}"
        return ChatCheck("inconclusive", f"{reason}, so the change cannot be tested.")
    if not before and not after.can_chat:
        return ChatCheck("inconclusive", f"{did}. Name the baseline's model, to ask that too.")
    return ChatCheck(None, f"{did}. That was not compared, since the baseline {why}.")


def _find_decline(before: ChatSample, after: ChatSample) -> ChatCheck | None:
    """Return "fail" or "inconclusive" if the new model chats much worse than the old, else None."""
    reason = f"the candidate {after.describe()}. The baseline {before.describe()}."
    for old, new in ((before.answered, after.answered), (before.stopped, after.stopped)):
        if old >= _HALF and 2 * new < old:
            return ChatCheck("fail", reason)
    is_doubtful = before.stopped >= _HALF and after.stopped <= before.stopped - 2
    return ChatCheck("inconclusive", reason) if is_doubtful else None


def _within_window(generator: Generator, decoding: Decoding) -> Decoding:
    """Halve the token limit until the questions and their replies fit the model's window."""
    while decoding.max_tokens > 1 and not all(generator.fits(q, decoding) for q in _ANSWERS):
        decoding = replace(decoding, max_tokens=decoding.max_tokens // 2)
    return decoding


def _lost_ending(baseline: Makeup, candidate: Makeup) -> str | None:
    """Return the new chat template's end-of-reply text if it is not a stop token, else None.

    It is None too if the baseline had that mismatch. Test questions can miss it, since the harness
    stops at both the tokenizer's and the generation settings' tokens, and other programs at only
    one.
    """
    sides = baseline, candidate
    old, new = (side.get("chat template", {}).get("after_reply") or "" for side in sides)
    before, after = (side.get("end tokens", {}) for side in sides)
    # Under another template, the tokenizer's end token may rightly be kept for plain text.
    for source in ("generation", "tokenizer") if old == new else ("generation",):
        ended = any(token in old for token in before.get(source, ()))
        if new and ended and source in after and not any(token in new for token in after[source]):
            return new.strip()
    return None
