"""Holds the grader, or a judge, against people's verdicts on public replies.

Each file has one JSON record a line: `question`, a list `answer`, and `replies`, which gives each
system's `text` and whether people found it `right`. EVOUNA (Wang et al. 2023) has such verdicts.
The rule was developed on one half of the questions, so only the other half says how good it is.
"""

import argparse
import hashlib
import json
import time
from pathlib import Path

import pandas as pd

from lm_eval_kprobe.grading.grader import grade
from lm_eval_kprobe.grading.names import names_of
from lm_eval_kprobe.models.generation import Reply

HALVES = ("development", "held-out")


def read_replies(path, half):
    """Return the replies to one half of the questions, in an order that mixes them."""
    rows = [
        {"question": row["question"], "answers": row["answer"], "system": system, **reply}
        for row in map(json.loads, path.read_bytes().splitlines())
        if HALVES[hashlib.sha256(row["question"].encode()).digest()[0] % 2] == half
        for system, reply in row["replies"].items()
    ]
    return pd.DataFrame(rows).sample(frac=1, random_state=0)


def by_rule(replies):
    verdicts = []
    for row in replies.itertuples():
        names_of.cache_clear()  # a run sees each question once, and this file five times
        verdicts.append(grade(row.question, row.answers, Reply(row.text)).verdict)
    return verdicts


def by_judge(replies, name, max_tokens):
    """Return the judge's verdicts, with None for one that is unreadable."""
    from lm_eval_kprobe.data.inputs import Inputs
    from lm_eval_kprobe.data.questions import PlainQuestion
    from lm_eval_kprobe.harness.adapters import runner_for
    from lm_eval_kprobe.harness.loading import NamedModel
    from lm_eval_kprobe.probes.generation.questions import Judge

    judge = Judge(max_tokens, Inputs())
    judge.open(runner_for(NamedModel.parse(name, "").load()).generator)
    cases = [
        (PlainQuestion(row.question, tuple(row.answers), ""), Reply(row.text))
        for row in replies.itertuples()
    ]
    return [verdict for verdict, _ in judge.verdicts(cases)]


def show(title, replies, verdicts):
    replies = replies.assign(graded=[verdict == "right" for verdict in verdicts])
    print(f"\n{title}: {len(replies):,} replies, {verdicts.count(None)} unreadable verdicts")
    print(f"agreement with people: {(replies.graded == replies.right).mean():.3f}")
    print(f"wrong replies taken for right: {replies.graded[~replies.right].mean():.3f}")
    print(f"right replies taken for wrong: {1 - replies.graded[replies.right].mean():.3f}")
    accuracy = replies.groupby("system")[["right", "graded"]].mean()
    accuracy["gap"] = accuracy.graded - accuracy.right
    print(accuracy.rename(columns={"right": "people"}).round(3).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--limit", type=int, help="the most replies of each file")
    parser.add_argument("--judge", help="a model, named as for `kprobe check`")
    parser.add_argument("--judge-max-tokens", type=int, default=16)
    arguments = parser.parse_args()
    for path in arguments.files:
        replies = read_replies(path, arguments.half)[: arguments.limit]
        started = time.process_time()
        verdicts = by_rule(replies)
        seconds = time.process_time() - started
        show(f"{path.stem}, by rule", replies, verdicts)
        print(f"replies a second of CPU time: {len(replies) / seconds:,.0f}")
        if arguments.judge:
            verdicts = by_judge(replies, arguments.judge, arguments.judge_max_tokens)
            show(f"{path.stem}, by the judge", replies, verdicts)


if __name__ == "__main__":
    main()
