"""Helpers for running probes, with real models or with scripted scores."""

from functools import cache

import numpy as np
import tiny
from more_itertools import flatten, map_reduce
from support import missing

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.models.dry_run import DryRun
from lm_eval_kprobe.models.queries import checked
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner


@cache
def pretrained(name, dtype="float32"):
    """Load a real model, once for all tests."""
    try:
        return load_model(name, device=tiny.DEVICE, dtype=dtype)
    except KprobeError as error:
        missing(str(error))


def load_task(name, **options):
    return LoadedTask(find_task(name, options))


def run_task(name, scorer, *, limit=None, **options):
    return Runner(scorer).run([load_task(name, **options).plan(limit=limit)])[0]


def fit_part(probe, scorer, part, training):
    measured = ((item, probe.measure(scorer, [item])[0]) for item in training)
    return probe.fit(scorer, part, measured)


def run_probe(probe, scorer):
    """Fit and score a probe directly. Return its outcomes by id, and its fits by part."""
    parts = map_reduce(probe.items, probe.part)
    fits = {part: fit_part(probe, scorer, part, probe.training_items(part)) for part in parts}
    outcomes = probe.score_across_parts(scorer, list(flatten(parts.values())), fits)
    return {outcome.id: outcome for outcome in outcomes}, fits


def values(result):
    return {name: estimate.value for name, estimate in result.metrics.items()}


class ScriptedModel(DryRun):
    """Scores an answer by `rule(text before the gap, answer)`, and a piece likewise."""

    def __init__(self, rule, kind="causal"):
        super().__init__(kind)
        self._rule = rule

    def score_answers(self, gaps):
        super().score_answers(gaps)
        return [self._scores([(gap.before, answer) for answer in gap.answers]) for gap in gaps]

    def score_sentences(self, sentences, pll="original"):
        super().score_sentences(sentences)
        return [self._scores(list(zip(s.prefixes(), s.pieces, strict=False))) for s in sentences]

    def _scores(self, pairs):
        totals = np.array([float(self._rule(*pair)) for pair in pairs])
        return checked(pairs[0][0], totals, np.ones(len(pairs), dtype=int))


def noise(*texts):
    """A repeatable number between -5 and 0 that has nothing to do with the texts' meaning."""
    return -5 * int(digest(texts), 16) / 16**16


def relation(test, *, prompts=("[X] is in [Y].",), train=(), name="R"):
    """Build a relation from (subject, object) pairs. Its first prompt is the manual one."""
    test, train = (tuple(Fact(name, *pair) for pair in pairs) for pairs in (test, train))
    return Relation(name, Prompt(prompts[0]), test, tuple(map(Prompt, prompts)), train)
