import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from probing import ScriptedModel, load_task, noise, run_task, values

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.editors import ike as ike_module
from lm_eval_kprobe.editors.ike import apportion, drawn
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.auxiliary import AuxiliaryModel
from lm_eval_kprobe.results.format import Signature
from lm_eval_kprobe.results.migration import canonical_signature
from lm_eval_kprobe.running.runner import Runner
from lm_eval_kprobe.running.task_run import Ranks
from lm_eval_kprobe.stats.metrics import Outcome


def record(number, **changes):
    rewrite = {
        "prompt": "{} lies in",
        "relation_id": "P17",
        "subject": f"S{number}",
        "target_true": {"str": f"old{number}"},
        "target_new": {"str": f"new{number}"},
    }
    return {
        "case_id": number,
        "requested_rewrite": rewrite | changes,
        "paraphrase_prompts": [f"S{number} is in"],
        "neighborhood_prompts": [f"N{number} is in"],
    }


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """An encoder under which records are as near as their numbers. Lists what it was given."""
    calls = []

    def encode(texts, **_):
        calls.append(texts)
        angles = np.array([int(text.rpartition("new")[2]) for text in texts]) / 100
        return np.column_stack([np.cos(angles), np.sin(angles)])

    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path))
    monkeypatch.setattr(
        ike_module,
        "load_encoder",
        lambda name: AuxiliaryModel(SimpleNamespace(encode=encode), name),
    )
    return calls


@pytest.fixture
def edits(tmp_path, encoded, monkeypatch):
    """Write records to a file, and return the options that name it."""
    monkeypatch.setattr(
        "lm_eval_kprobe.data.inputs.Inputs.published",
        lambda self, _: self.mini("wrong_relations.jsonl"),
    )

    def write(records=None, test_cases=1):
        path = tmp_path / "edits.json"
        path.write_text(json.dumps(records or [record(number) for number in range(40)]))
        return {"edits": str(path), "test_cases": test_cases}

    return write


def ike(task="kprobe_counterfact_ike", scorer=None, **options):
    return run_task(task, scorer or ScriptedModel(noise), **options)


def shown(outcome):
    """Return the demonstrations' kinds and record numbers, in the order of the prompt."""
    pairs = [entry.split() for entry in outcome.details["demonstrations"]]
    return [kind for kind, _ in pairs], [int(number) for _, number in pairs]


def test_the_rendered_text(edits):
    ike(scorer=(scorer := ScriptedModel(noise)), k=3, ratio=[1, 1, 1], **edits())
    before_the_edit, _, paraphrase, *_ = scorer.queries
    assert (before_the_edit.before, paraphrase.answers) == ("S0 lies in ", ("old0", "new0"))
    assert paraphrase.before == (
        "New Fact: S3 lies in new3\nPrompt: S3 is in new3\n\n"
        "New Fact: S2 lies in new2\nPrompt: S2 lies in new2\n\n"
        "New Fact: S1 lies in new1\nPrompt: N1 is in old1\n\n"
        "New Fact: S0 lies in new0\nPrompt: S0 is in "
    )


def test_prompt_shows_the_new_fact_alone_and_text_stays_text(edits):
    options = edits([record(0, subject="{{ 1 + 1 }} {}")])
    ike("kprobe_counterfact_prompt", scorer := ScriptedModel(noise), **options)
    fact = "{{ 1 + 1 }} {} lies in"
    assert scorer.queries[1].before == f"New Fact: {fact} new0\nPrompt: {fact} "


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("kprobe_counterfact_ike", (4, 12, 16)),
        ("kprobex_ike_no_copy", (0, 14, 18)),
        ("kprobex_ike_no_update", (6, 0, 26)),
        ("kprobex_ike_no_retain", (8, 24, 0)),
        ("kprobex_ike_k8", (1, 3, 4)),
        ("kprobex_ike_k4", (1, 1, 2)),
    ],
)
def test_the_ratio_of_kinds_and_the_nearest_record_last(edits, task, expected):
    kinds, numbers = shown(ike(task, **edits()).outcomes[0])
    assert tuple(map(kinds.count, ("copy", "update", "retain"))) == expected
    assert numbers == list(range(sum(expected), 0, -1))


@given(st.integers(0, 99), st.tuples(*[st.integers(0, 9)] * 3).filter(any))
def test_apportioning_keeps_the_total_and_stays_within_one_of_each_quota(count, ratio):
    shares = Counter(apportion(count, ratio))
    assert shares.total() == count
    for kind, part in zip(("copy", "update", "retain"), ratio, strict=True):
        assert abs(shares[kind] - count * part / sum(ratio)) < 1


def test_random_selection_and_random_order_each_change_one_thing(edits):
    nearest = list(range(8, 0, -1))
    _, selected = shown(ike("kprobex_ike_random_selection", k=8, **edits()).outcomes[0])
    _, reordered = shown(ike("kprobex_ike_random_order", k=8, **edits()).outcomes[0])
    assert selected == sorted(selected, reverse=True) != nearest
    assert sorted(reordered, reverse=True) == nearest != reordered


@pytest.mark.parametrize("selection", ["nearest", "random"])
def test_neither_the_record_nor_its_twin_is_ever_a_demonstration(edits, selection):
    records = [record(0), record(1, subject="S0"), record(2), record(3)]
    result = ike(selection=selection, **edits(records, test_cases=None))
    numbers = [sorted(shown(outcome)[1]) for outcome in result.outcomes]
    assert numbers == [[2, 3], [2, 3], [0, 1, 3], [0, 1, 2]]
    assert result.outcomes[0].counts["demonstrations_missing"] == 30


@pytest.mark.parametrize("selection", ["nearest", "random"])
def test_a_prompt_is_the_same_whatever_the_limit_or_the_rank(edits, selection):
    task = load_task("kprobe_counterfact_ike", k=8, selection=selection, **edits(test_cases=6))
    everyone = Runner(ScriptedModel(noise)).run([task.plan()])[0].outcomes

    def gather(mine):
        return everyone if mine and isinstance(mine[0], Outcome) else mine

    def prompts_of_case_3(plan, **rank):
        Runner(scorer := ScriptedModel(noise), ranks=Ranks(gather=gather, **rank)).run([plan])
        return [gap.before for gap in scorer.queries if "New Fact: S3 " in gap.before]

    whole = prompts_of_case_3(task.plan())
    assert len(whole) == 5
    assert prompts_of_case_3(task.plan(limit=4)) == whole
    assert prompts_of_case_3(task.plan(samples=[3])) == whole
    assert prompts_of_case_3(task.plan(), rank=1, count=2) == whole


def test_records_are_embedded_once_per_data_and_encoder(edits, encoded):
    ike(**edits())
    ike(k=2, **edits())
    assert len(encoded) == 1
    assert encoded[0][0] == "S0 lies in old0 new0"
    ike(encoder="another", **edits())
    ike(**edits([record(0), record(1)]))
    assert len(encoded) == 3


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("order", ["similarity", "random"])
def test_a_long_prompt_loses_whole_demonstrations_least_similar_first(edits, family, order):
    result = ike(scorer=tiny.scorer(family, max_length=150), k=16, order=order, **edits())
    kept = sorted(shown(result.outcomes[0])[1])
    assert 0 < len(kept) < 16
    assert kept == list(range(1, len(kept) + 1))
    assert result.record.counts["demonstrations_dropped"] == 16 - len(kept)


def test_demonstrations_pass_through_the_model_once_per_case(edits):
    lm, tokens = tiny.lm("gpt2"), []
    options = {"k": 16, **edits()}
    ike(scorer=(transcript := ScriptedModel(noise)), **options)
    longest = max(len(lm.tok_encode(gap.before)) for gap in transcript.queries)
    ike(scorer=open_model(lm), **options)  # runs the self-check
    lm.model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: tokens.append(args[0].numel())
    )
    ike(scorer=open_model(lm), **options)
    assert longest < sum(tokens) < 1.25 * longest


def test_metrics_follow_their_formulas(edits):
    probabilities = {
        "S0 lies in": {"old0": 0.1, "new0": 0.6},
        "S0 is in": {"old0": 0.3, "new0": 0.2},
        "N0 is in": {"old0": 0.5, "new0": 0.1},
        "S0 is far away from": {"new0": 0.1},
        "S0 trades with": {"new0": 0.2},
    }

    def rule(before, answer):
        if "Prompt: " not in before:
            return math.log(0.4)
        return math.log(probabilities[before.rpartition("Prompt: ")[2].strip()][answer])

    result = ike("kprobe_counterfact_prompt", ScriptedModel(rule), **edits())
    assert values(result) == pytest.approx(
        {"es": 1, "em": 0.5, "ps": 0, "pm": -0.1, "ns": 1, "nm": 0.4, "score": 0}
        | {"cka": 4, "cka_false": 0, "prob_drop": 0.3, "forgotten": 1}
        | {"logp": math.log(0.6), "selectivity": 0, "skill": 0}
    )
    strict = ike("kprobe_counterfact_prompt", ScriptedModel(rule), cka_threshold=5, **edits())
    assert strict.metrics["cka_false"].value == 1


def test_odd_records_are_kept_and_counted(edits):
    same = record(0, target_new={"str": "old0"}, relation_id="P0") | {"paraphrase_prompts": []}
    result = ike("kprobe_counterfact_prompt", **edits([same, record(1)], test_cases=2))
    assert result.outcomes[0].values["es"] == 0
    assert [result.metrics[name].items for name in ("es", "ps", "cka")] == [2, 1, 1]
    for reason in ("new_equals_old", "no_paraphrases", "no_wrong_relations"):
        assert result.record.counts[reason] == 1


def test_an_own_template_is_used_and_its_content_is_in_the_signature(edits, tmp_path):
    path, signatures = tmp_path / "own.jinja", []
    for word in ("Suppose", "Imagine"):
        path.write_text(word + " {{ new_facts[0].answer | upper }}. {{ question }}\n")
        scorer = ScriptedModel(noise)
        result = ike("kprobe_counterfact_prompt", scorer, template=str(path), **edits())
        assert scorer.queries[1].before == f"{word} NEW0. S0 lies in "
        signatures.append(result.record.signature)
    assert signatures[0].inputs["template"] != signatures[1].inputs["template"]
    assert signatures[0].options == signatures[1].options


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ qestion }}", "'qestion' is undefined"),
        ("{{ question.__class__.__mro__ }}", "unsafe"),
        ("\n{% for %}", "line 2"),
        ("{{ new_facts[0].answer }}", "must print question"),
    ],
)
def test_a_bad_template_fails_before_any_scoring(edits, tmp_path, source, message):
    (path := tmp_path / "own.jinja").write_text(source)
    with pytest.raises(KprobeError, match=message):
        load_task("kprobe_counterfact_prompt", template=str(path), **edits())


def test_the_authors_protocol_takes_their_neighbours_and_copies_the_tested_fact(edits, monkeypatch):
    monkeypatch.setattr(
        "lm_eval_kprobe.editors.ike.read_authors_neighbours",
        lambda _: {"0": ["30", "999", "7"]},
    )
    (outcome,) = ike("kprobex_ike_paper", k=3, **edits()).outcomes
    kinds, numbers = shown(outcome)
    assert (numbers, kinds[-1]) == ([7, 30, 0], "copy")
    assert outcome.counts["demonstrations_missing"] == 1


def test_templama_piles_up_its_edits_behind_other_chains(published):
    options = {"k": 8, "selection": "random", "order": "random"}
    chain = load_task("kprobe_templama", **options).probe.items[0].record
    facts = [f"New Fact: In {year}, {chain.question} {answer}\n" for year, answer in chain.answers]

    def repeats_the_last_fact(before, answer):
        return math.log(0.8 if f" {answer}\nPrompt: " in before.rpartition("New Fact")[2] else 0.2)

    result = run_task(
        "kprobe_templama", scorer := ScriptedModel(repeats_the_last_fact), limit=1, **options
    )
    oldest = f"Prompt: In {chain.answers[0][0]}, {chain.question} "
    assert scorer.queries[0].before.endswith("\n\n" + facts[0] + oldest)
    assert scorer.queries[1].before.endswith("\n\n" + "".join(facts) + oldest)
    assert chain.question not in scorer.queries[1].before.rpartition("\n\n")[0]
    logp = (math.log(0.8) + (len(facts) - 1) * math.log(0.2)) / len(facts)
    expected = {"acc": 1 / len(facts), "memorization": 0.25, "logp": logp, "skill": 0}
    assert values(result) == pytest.approx(expected)


def test_templama_shows_the_same_demonstrations_after_the_first_edit_and_after_all(published):
    options = {"k": 8, "selection": "random", "order": "random"}
    scorer = ScriptedModel(noise)
    for room in range(4, 9):
        scorer.fits = lambda gap, room=room: gap.before.count("New Fact") <= room + 1
        scorer.queries.clear()
        result = run_task("kprobe_templama", scorer, limit=1, **options)
        assert len({gap.before.rpartition("\n\n")[0] for gap in scorer.queries}) == 1
        assert result.record.counts["prompts_shortened"] == 1


def test_the_batch_size_changes_neither_demonstrations_nor_values(edits):
    small, large = (
        ike(scorer=tiny.scorer("gpt2", batch_size=size, max_length=150), **edits(test_cases=2))
        for size in (1, 8)
    )
    assert list(map(shown, small.outcomes)) == list(map(shown, large.outcomes))
    assert values(small) == pytest.approx(values(large), abs=1e-4)


def test_only_what_changes_scores_is_signed(edits, encoded, monkeypatch):
    load = ike_module.load_encoder
    monkeypatch.setattr(ike_module, "load_encoder", lambda name: load(Path(name).name))

    def signature(**options):
        return load_task("kprobe_counterfact_ike", **options, **edits()).plan().signature()

    assert signature(encoder="here/a") == signature(encoder="there/a") != signature(encoder="b")
    stored = signature(encoder="a").model_dump()
    stored["options"]["encoder"] = "as/an/old/run/has/it/a"
    assert canonical_signature(Signature(**stored)) == signature(encoder="a")


def test_drawing_from_a_large_pool_looks_at_few_of_its_records():
    class Pool(Sequence):
        looks = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, place):
            self.looks += 1
            return SimpleNamespace(subject=place % 10, relation="", place=place)

    pool, tested = Pool(), SimpleNamespace(subject=0, relation="")
    chosen = [other for case in range(100) for other in drawn(tested, pool, 32, str(case))]
    assert pool.looks <= 100 * 64
    assert len(chosen) == 3200
    assert all(other.subject for other in chosen)
    assert np.mean([other.place for other in chosen]) == pytest.approx(500_000, rel=0.05)


def test_edits_in_context_go_to_the_model_in_one_call(edits, monkeypatch):
    model, calls = ScriptedModel(noise), []
    score = model.score_answers
    monkeypatch.setattr(model, "score_answers", lambda gaps: calls.append(len(gaps)) or score(gaps))
    ike(scorer=model, k=2, **edits(test_cases=20))
    assert calls == [20, 20 * 5]  # before the edits, and under them
