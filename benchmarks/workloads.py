"""The workloads of speed.py: real questions, and how we and our peers score them."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from measuring import Arithmetic
from more_itertools import chunked, divide, repeat_each, split_into

from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.models.dry_run import DryRun
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner

TEMPLATES = 3


@dataclass(frozen=True)
class Peer:
    name: str
    score: Callable[[int], list[float]]
    """Takes a batch size, and returns each answer's or sentence's log-probability."""
    batch_sizes: tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    size: str
    ours: Callable[[], list[float]]
    peers: list[Peer]
    token_counts: list[int]
    arithmetic: Arithmetic


def ike(lm, scale, edits):
    options = {"k": 16} | ({"edits": edits} if edits else {})
    plan = LoadedTask(find_task("kprobe_counterfact_ike", options)).plan(limit=2 * scale)
    return _gaps(lm, plan, "cases", batch_sizes=(1, 4))


def trex(lm, scale, _):
    task = LoadedTask(find_task("kprobe_lama_manual", {"relations": ["P19"]}))
    return _gaps(lm, task.plan(limit=10 * scale), "facts", batch_sizes=(16, 64, 256))


def bear(lm, scale, _):
    from lm_pub_quiz import Evaluator

    task = LoadedTask(find_task("kprobe_bear", {"relations": ["P19", "P20", "P27"]}))
    plan = task.plan(limit=21 * scale)
    sentences, scorer = _questions(lm, plan), open_model(lm)
    pairs = [("", sentence.text) for sentence in sentences]
    quiz = Evaluator.from_model(lm.model, "CLM", tokenizer=lm.config.name_or_path, device=lm.device)
    answers_per_fact = len(sentences) // len(plan.items)

    def by_quiz(batch_size):
        # It scores one fact's statements at a time. The template here is the whole statement.
        return [
            score
            for fact in chunked(pairs, answers_per_fact)
            for score in quiz.evaluate_instance(
                template="[Y]",
                answers=[text for _, text in fact],
                reduction="sum",
                batch_size=batch_size,
            )
        ]

    return _against_hf(
        lm,
        f"{len(plan.items)} facts",
        pairs,
        lambda: _totals(scorer.score_sentences(sentences)),
        batch_sizes=(16, 64, 256),
        others=[Peer("lm-pub-quiz", by_quiz, (8, answers_per_fact))],
    )


def core_facts(lm, parts):
    """Yield all facts of the core suite, under all three templates, in parts of equal size."""
    task = LoadedTask(find_task("kprobex_core_facts", {}))
    by_relation = sorted(range(len(task.probe.items)), key=lambda n: task.probe.items[n].group)
    for places in divide(parts, by_relation):
        yield _statements(lm, task, task.plan(samples=list(places)))


def _statements(lm, task, plan):
    texts, scorer = [sentence.text for sentence in _questions(lm, plan)], open_model(lm)
    sizes = (task.probe.cost(item, scorer) // TEMPLATES for item in plan.items)
    groups = list(split_into(texts, repeat_each(sizes, TEMPLATES)))
    return _against_hf(
        lm,
        f"{len(plan.items)} facts",
        [("", text) for text in texts],
        lambda: _totals(scorer.score_statements(groups, "original")),
        batch_sizes=(16, 64, 256),
    )


def multiple_choice(lm, scale, _):
    """SWAG's endings, as an ordinary task of the harness with five random shots."""
    rows = []
    for item in LoadedTask(find_task("kprobe_cats_swag", {})).probe.items[:200]:
        choice = item.record
        start = os.path.commonprefix(choice.sentences).rpartition(" ")[0]  # noqa: RUF071
        endings = [sentence[len(start) + 1 :] for sentence in choice.sentences]
        rows.append({"start": start, "endings": endings, "label": choice.gold})
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder) / "swag.json").write_text(json.dumps(rows))
        (Path(folder) / "swag.yaml").write_text(
            (Path(__file__).parent / "five_shot.yaml").read_text().replace("DATA_FILE", str(data))
        )
        manager = TaskManager(include_defaults=False, include_path=folder)
        task = manager.load(["five_shot"])["tasks"]["five_shot"]
        task.set_fewshot_seed(0)
        task.build_all_requests(limit=6 * scale)
    pairs = [request.args for request in task.instances]
    return _against_hf(lm, f"{6 * scale} questions", pairs, partial(_ask, lm, pairs), (1, 4, 16))


def pseudo_likelihood(lm, scale, _):
    from minicons.scorer import MaskedLMScorer

    plan = LoadedTask(find_task("kprobe_cats_ca", {})).plan(limit=12 * scale)
    sentences, scorer = _questions(lm, plan), open_model(lm)
    texts = [sentence.text for sentence in sentences]
    lm.tokenizer.batch_encode_plus = lm.tokenizer.__call__  # transformers 5 removed it
    minicons = MaskedLMScorer(lm.model, str(lm.device), tokenizer=lm.tokenizer)

    def by_minicons(batch_size):
        total = partial(minicons.sequence_score, reduction=lambda scores: scores.sum(0).item())
        return [score for batch in chunked(texts, batch_size) for score in total(batch)]

    lengths = [len(lm.tokenizer.tokenize(text)) for text in texts]
    return Workload(
        f"{len(texts)} sentences",
        lambda: _totals(scorer.score_sentences(sentences)),
        [Peer("minicons", by_minicons, (1, 2, 8))],
        lengths,
        Arithmetic.masked(lengths),
    )


def _questions(lm, plan):
    """List what a task asks this model."""
    scorer = open_model(lm)
    Runner(transcript := DryRun(scorer.kind, scorer)).run([plan])[0]
    return transcript.queries


def _gaps(lm, plan, unit, batch_sizes):
    gaps, scorer = _questions(lm, plan), open_model(lm)
    pairs = [(gap.before, answer) for gap in gaps for answer in gap.answers]
    size = f"{len(plan.items)} {unit}"
    return _against_hf(lm, size, pairs, lambda: _totals(scorer.score_answers(gaps)), batch_sizes)


def _against_hf(lm, size, pairs, ours, batch_sizes, others=()):
    def by_hf(batch_size):
        return _ask(HFLM(lm.model, tokenizer=lm.tokenizer, batch_size=batch_size), pairs)

    requests = [
        lm._encode_pair(context, text) if context else ([lm.prefix_token_id], lm.tok_encode(text))
        for context, text in pairs
    ]
    counts = [len(continuation) for _, continuation in requests]
    peers = [Peer("hf", by_hf, batch_sizes), *others]
    return Workload(size, ours, peers, counts, Arithmetic.causal(requests))


def _ask(lm, pairs):
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    return [logprob for logprob, _ in lm.loglikelihood(requests, disable_tqdm=True)]


def _totals(scored):
    return np.concatenate([scores.totals for scores in scored])
