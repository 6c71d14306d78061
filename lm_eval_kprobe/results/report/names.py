"""Plain names for boards, tasks and relations, from templates/report/names.yaml."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from typing import Any

import yaml

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.report.variants import task_of, variant
from lm_eval_kprobe.stats.metrics import Outcome, headline


@dataclass(frozen=True)
class About:
    title: str
    asks: str
    example: str = ""
    scale: str = ""
    """Measured values to hold a result against."""


@cache
def _names() -> Any:
    return yaml.safe_load((shipped_folder("templates") / "report" / "names.yaml").read_bytes())


def about_board(kind: str, chat: bool) -> About:
    return About(**_names()["boards"][f"{kind} chat" if chat else kind])


def board_title(kind: str, chat: bool) -> str:
    return about_board(kind, chat).title


def about_family(family: str) -> About:
    return About(**_names()["families"][family])


def about_task(task: str, record: TaskRecord, item: Outcome) -> About:
    """Describe a task by its name or else its probe, and any other by its headline and an item."""
    task = task_of(task)
    plain = task.removeprefix("kprobe_").removeprefix("kprobex_").replace("_", " ")
    metric = headline(record.metrics) or record.metrics[0]
    about = About(plain[:1].upper() + plain[1:], metric.description, example_of(item))
    about = replace(about, **_names()["probes"].get(record.signature.probe, {}))
    named = replace(about, **_names()["tasks"].get(task, {}))
    if how := variant(record):
        named = replace(named, title=f"{named.title}: {how}")
    if files := [PurePath(path).name for path in record.own_files.values()]:
        return About(f"{named.title}, on {', '.join(files)}", about.asks, example_of(item))
    return named


def example_of(item: Outcome) -> str:
    return f"{item.question} → {item.gold}"


def relation_name(group: str) -> str:
    """Name a relation, or a pair such as "Synonym/Antonym". Unknown ones keep their names."""
    known = _names()["relations"]
    parts = group.split("/")
    return " / ".join(known[part] for part in parts) if known.keys() >= set(parts) else group
