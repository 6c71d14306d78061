"""Plain names for boards, tasks and relations, from templates/report/names.yaml."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import yaml

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.stats.metrics import Outcome


@dataclass(frozen=True)
class About:
    """How the report describes a board, a family or a task."""

    title: str
    asks: str = ""
    example: str = ""
    scale: str = ""
    """Measured values to hold a result against."""
    group: str = "Relation"
    """What a task's items are grouped by. Empty if the groups deserve no table."""


@cache
def _names() -> Any:
    """Load the display names of tasks, relations and leaderboards from names.yaml, once."""
    return yaml.safe_load((shipped_folder("templates") / "report" / "names.yaml").read_bytes())


def about_board(kind: str, chat: bool) -> About:
    """Return the title and description of the report's leaderboard for one kind of model."""
    return About(**_names()["boards"][f"{kind} chat" if chat else kind])


def about_family(family: str) -> About:
    """Return a task family's title and description. One not in names.yaml gets only a title."""
    return About(**_names()["families"].get(family, {"title": _as_title(family)}))


def _as_title(name: str) -> str:
    """Write a name such as "our_products" as "Our products"."""
    return (name[:1].upper() + name[1:]).replace("_", " ")


def about_task(task: str, record: TaskRecord, item: Outcome) -> About:
    """Return a task's title and description from names.yaml, or else from its record and `item`."""
    task = task_of(task)
    title = _as_title(task.removeprefix("kprobe_").removeprefix("kprobex_"))
    metric = record.headline or record.metrics[0]
    about = About(title, metric.description, example_of(item))
    about = replace(about, **_names()["probes"].get(record.signature.probe, {}))
    named = replace(about, **_names()["tasks"].get(task, {}))
    if how := variant(record):
        named = replace(named, title=f"{named.title}: {how}")
    if files := record.own_file_names():
        title = f"{named.title}, on {', '.join(files)}"
        return replace(about, title=title, example=example_of(item))
    return named


def variant(record: TaskRecord) -> str:
    """Describe a task's editor and number of edits, as "rome, 100 in sequence", or return ""."""
    count = record.edit_count
    parts = [record.signature.options.get("editor"), str(count) if count.way else ""]
    return ", ".join(filter(None, parts))


def task_of(name: str) -> str:
    """Strip the variant from a name: "TASK (rome)" becomes "TASK"."""
    return name.partition(" (")[0]


def graded_by(record: TaskRecord) -> str:
    """Return a sentence on who graded the replies, a judge model or a rule, or "" if neither."""
    if judge := record.signature.options.get("judge"):
        return f"A model judged the replies: {judge}."
    has_verdicts = record.metric("declined") is not None
    return "A rule graded the replies, with no model as judge." if has_verdicts else ""


def example_of(item: Outcome) -> str:
    """Write an item as its question, an arrow and its answer."""
    return f"{item.question} → {answer_of(item)}"


def answer_of(item: Outcome) -> str:
    """Return an item's gold answer, followed by "(the new fact...)" if the item is an edit."""
    if not is_edit(item):
        return item.gold
    old = item.details.get("old")
    return (
        f"{item.gold} (the new fact, in place of {old})" if old else f"{item.gold} (the new fact)"
    )


def is_edit(item: Outcome) -> bool:
    """Tell whether an item's right answer is a new fact that an editor was to teach."""
    return item.details.get("new") == item.gold != item.details.get("old")


def is_fit_to_print(*texts: str) -> bool:
    """Tell whether texts are free of offensive or sensitive words, and so may serve as examples."""
    return not _unprintable_words().search(" ".join(texts))


@cache
def _unprintable_words() -> re.Pattern[str]:
    """Return a pattern for the offensive words that names.yaml keeps out of examples."""
    return re.compile(rf"\b({'|'.join(_names()['not_as_examples'].split())})\b", re.IGNORECASE)


def relation_name(group: str) -> str:
    """Return the plain name of a relation or an "A/B" pair, or `group` if a part is unknown."""
    known = _names()["relations"]
    parts = group.split("/")
    return " / ".join(known[part] for part in parts) if known.keys() >= set(parts) else group
