"""`kprobe check`, on tiny models."""

import json
import weakref

import pytest
import tiny
from servers import Completions, serving
from stored_runs import kprobe
from support import ROOT

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.harness.loading import NamedModel
from lm_eval_kprobe.probes.facts.lama_bear import Lama, SinglePromptProbe
from lm_eval_kprobe.results.store import read_run

PASS, FAIL, CANNOT_COMPARE, INCONCLUSIVE = range(4)
ANSWERS = ("Paris", "turkey", "Answer")  # each is one token
FACTS = 600


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A tiny model, a copy, another model, and a file of facts that are the first one's beliefs."""
    root = tmp_path_factory.mktemp("check")
    for name, seed in (("old", 0), ("copy", 0), ("other", 1)):
        tiny.save("gpt2", root / name, seed=seed)
    facts = [
        {"relation": f"R{i % 3}", "subject": f"item {i}", "object": ANSWERS[i // 3 % 3]}
        for i in range(FACTS)
    ]
    (root / "prompt.txt").write_text("[X] [Y]")
    options = {"facts": facts, "prompts": root / "prompt.txt"}
    said = evaluate(str(root / "old"), "kprobe_lama_manual", options=options).outcomes
    beliefs = {outcome.question.removesuffix(" ___"): outcome.prediction for outcome in said}
    lines = [json.dumps(fact | {"object": beliefs[fact["subject"]]}) for fact in facts]
    (root / "facts.jsonl").write_text("\n".join(lines))
    return root


def own_facts(folders):
    return {"facts": str(folders / "facts.jsonl"), "prompts": str(folders / "prompt.txt")}


@pytest.fixture
def check(folders):
    def run(baseline, candidate, *flags):
        sides = (folders / s if (folders / s).exists() else s for s in (baseline, candidate))
        if "--tasks" not in flags:
            flags += ("--tasks", "kprobe_lama_manual", "--options", json.dumps(own_facts(folders)))
        return kprobe("check", *sides, "--format", "json", *flags)

    return run


@pytest.fixture
def loads(monkeypatch):
    """The models that were loaded. None may be in memory when the next one comes."""
    load, loaded = NamedModel.load, []

    def load_alone(self):
        assert all(weights() is None for _, weights in loaded)
        lm = load(self)
        loaded.append((self.arguments["pretrained"].rpartition("/")[2], weakref.ref(lm.model)))
        return lm

    monkeypatch.setattr(NamedModel, "load", load_alone)
    return loaded


@pytest.fixture
def scored(monkeypatch):
    """The facts that reached a model."""
    score, seen = SinglePromptProbe.score_across_parts, []

    def counting(self, model, items, fit):
        outcomes = score(self, model, items, fit)
        seen.extend(item.id for item in items)
        return outcomes

    monkeypatch.setattr(SinglePromptProbe, "score_across_parts", counting)
    return seen


@pytest.mark.parametrize(("candidate", "code"), [("copy", PASS), ("other", FAIL)])
def test_a_clear_case_is_settled_at_the_first_look(check, scored, tmp_path, candidate, code):
    found = check("old", candidate, "--output", tmp_path / "runs")
    (task,) = found.json["tasks"]
    assert (found.code, task["items_scored"], task["items_total"]) == (code, 134, FACTS)
    assert len(scored) == 2 * 134
    gated = {m["metric"]: m["rule"]["tolerance"] for m in task["metrics"] if m["verdict"]}
    assert gated == {"acc": 0.06, "logp": 0.7}

    runs = [tmp_path / "runs" / role for role in ("baseline", "candidate")]
    compared = kprobe("compare", *runs, "--tolerance", 0.06, "--format", "json")
    assert compared.code == code
    assert compared.json["tasks"][0]["changes"] == task["changes"]
    assert kprobe("report", *runs, "--output", tmp_path / "report.html").code == 0


def test_a_hard_case_takes_more_stages_with_one_model_in_memory(check, loads, scored, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(
        "format_version = 1\n[tasks.kprobe_bear.acc]\nfloor = 1\n"
        "[tasks.kprobe_lama_manual.acc]\nfloor = 1\n"
    )
    found = check("old", "copy", "--policy", policy)
    assert (found.code, found.json["tasks"][0]["items_scored"]) == (PASS, FACTS)
    assert [name for name, _ in loads] == ["old", "copy", "old", "copy", "old"]
    assert len(scored) == 2 * FACTS
    assert "Stage 3" in found.err


def test_editors_and_ensembles_let_go_of_their_model(check, loads):
    tasks = "kprobex_mini_ike,kprobex_mini_lama"
    found = check("old", "other", "--tasks", tasks, "--options", '{"k": 1, "test_facts": 2}')
    assert found.code in (FAIL, INCONCLUSIVE)
    assert len(loads) >= 2


def test_a_killed_check_resumes_and_the_next_one_reuses_its_baseline(check, scored, monkeypatch):
    score = SinglePromptProbe.score_across_parts
    monkeypatch.setattr(Lama, "tokens_per_item", 400)  # or the stage would be one batch

    def dying(*arguments):
        if len(scored) > 200:
            raise KeyboardInterrupt
        return score(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SinglePromptProbe, "score_across_parts", dying)
        assert check("old", "copy").code not in (PASS, FAIL, INCONCLUSIVE)
    assert check("old", "copy").code == PASS
    assert len(scored) == 2 * 134
    assert check("old", "other").code == FAIL
    assert len(scored) == 3 * 134


def test_a_stored_run_stands_in_for_the_baseline(check, folders, loads, tmp_path):
    options = own_facts(folders)
    result = evaluate(str(folders / "old"), "kprobe_lama_manual", limit=500, options=options)
    result.save(stored := tmp_path / "stored")
    loads.clear()
    found = kprobe(
        "check", stored, folders / "copy", "--options", json.dumps(options), "-o", tmp_path
    )
    assert found.code == PASS
    assert "Scored 134 of 500 items" in found.out
    assert "has only 500 of the 600 items" in found.out
    assert [name for name, _ in loads] == ["copy"]
    assert kprobe("compare", tmp_path / "baseline", tmp_path / "candidate").code == PASS

    refused = kprobe(
        "check",
        stored,
        folders / "copy",
        "--options",
        json.dumps(options | {"scoring": "statement"}),
    )
    assert refused.code == CANNOT_COMPARE
    assert "options.scoring" in refused.err


def test_a_run_of_the_first_release_can_be_the_baseline(check, tmp_path):
    tasks = "kprobex_mini_lama,kprobex_mini_dual"
    found = check(ROOT / "tests/released/v1/mini", "old", "--tasks", tasks, "-o", tmp_path)
    assert found.code == FAIL
    assert (
        "Only one of the runs has logp, so it is not gated (kprobex_mini_lama)."
        in found.json["notes"]
    )
    assert kprobe("compare", tmp_path / "baseline", tmp_path / "candidate").code == FAIL


def test_a_baseline_without_any_logp_cannot_pass_a_candidate(check, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("format_version = 1\ntolerance = 0.9")
    flags = "--tasks", "kprobex_mini_lama", "--policy", policy
    found = check(ROOT / "tests/released/v1/mini", "old", *flags)
    gated = {m["metric"]: m["reason"] for m in found.json["tasks"][0]["metrics"] if m["verdict"]}
    assert found.code == INCONCLUSIVE
    assert gated == {"acc": None, "logp": "the baseline's run has no logp; repeat that run"}


def test_a_rule_on_macro_accuracy_takes_all_items(check, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(
        "format_version = 1\n[tasks.'*'.acc_macro]\ntolerance = 0.2"
    )
    found = check("old", "copy", "--policy", policy)
    assert (found.code, found.json["tasks"][0]["items_scored"]) == (PASS, FACTS)


def test_the_candidate_is_asked_with_the_baseline_s_ensemble(check, folders, tmp_path):
    check("old", "other", "--tasks", "kprobex_mini_lama", "-o", tmp_path)
    old, new = (
        read_run(tmp_path / role).tasks["kprobex_mini_lama"] for role in ("baseline", "candidate")
    )
    assert len(old.fits) == 8
    for relation, fit in old.fits.items():
        assert new.fits[relation] == fit | {"fitted_with": old.model.name}
    assert kprobe("compare", tmp_path / "baseline", tmp_path / "candidate").code != CANNOT_COMPARE
    evaluate(str(folders / "other"), "kprobex_mini_lama").save(tmp_path / "ordinary")
    assert kprobe("compare", tmp_path / "baseline", tmp_path / "ordinary").code == CANNOT_COMPARE


def test_either_side_may_be_behind_a_server(check, folders, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(Completions(tiny.lm("gpt2"))) as address:
        served = f"local-completions:{folders / 'old'},base_url={address}/v1/completions"
        found = check(served, f"hf:{folders / 'copy'}", "--tasks", "kprobex_mini_dual")
    assert found.code == PASS
    assert any("differ in backend: local-completions" in note for note in found.json["notes"])


def test_a_served_candidate_answers_for_itself_however_like_another_it_seems(
    check, folders, scored, monkeypatch, tmp_path
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    options = json.dumps(own_facts(folders))
    flags = "--tasks", "kprobe_lama_manual", "--options", options, "--tolerance", 0.25
    with serving(Completions(tiny.lm("gpt2"))) as address:
        served = f"local-completions:{folders / 'old'},base_url={address}/v1/completions"
        for asked_in_all in (2 * 32, 3 * 32):
            assert check(served, served, *flags).code == PASS
            assert len(scored) == asked_in_all
    assert [file.name for file in (tmp_path / "cache").glob("*.db")] == ["checks.db"]


def test_a_model_that_is_overwritten_during_the_check_gets_no_verdict(
    check, folders, tmp_path, monkeypatch
):
    load, seeds = NamedModel.load, iter(range(9))

    def load_anew(self):
        tiny.save("gpt2", tmp_path / "moving", seed=next(seeds))
        return load(self)

    monkeypatch.setattr(NamedModel, "load", load_anew)
    (policy := tmp_path / "policy.toml").write_text(
        "format_version = 1\n[tasks.'*'.acc]\nfloor = 1"
    )
    tiny.save("gpt2", tmp_path / "moving")
    refused = check(tmp_path / "moving", "copy", "--policy", policy)
    assert refused.code == CANNOT_COMPARE
    assert "The baseline changed during the check" in refused.err


@pytest.mark.parametrize(
    ("text", "backend", "arguments"),
    [
        ("org/name,dtype=float32", "kprobe", {"pretrained": "org/name", "dtype": "float32"}),
        ("lr=0.1,max_length=9", "kprobe", {"pretrained": "lr=0.1", "max_length": 9}),
        ("vllm:ab:c,d", "vllm", {"pretrained": "ab:c,d"}),
        ("ab:c,d", "kprobe", {"pretrained": "ab:c,d"}),
        ("gguf:base_url=http://host:1/v1", "gguf", {"base_url": "http://host:1/v1"}),
    ],
)
def test_how_a_model_is_named(tmp_path, monkeypatch, text, backend, arguments):
    monkeypatch.chdir(tmp_path)
    for folder in ("lr=0.1", "ab:c,d"):
        (tmp_path / folder).mkdir()
    assert NamedModel.parse(text, "dtype=auto") == NamedModel(
        backend, {"dtype": "auto"} | arguments
    )


def test_a_damaged_cache_is_named(check, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "checks.db").write_text("no database" * 99)
    refused = check("old", "copy")
    assert refused.code == CANNOT_COMPARE
    assert "checks.db" in refused.err.splitlines()[-1]
    assert "Traceback" not in refused.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("old", "vlm:model"), "Did you mean 'vllm'?"),
        (("old", "dtype=float32"), "has no name"),
        (("old", ROOT / "tests" / "results" / "run_v1"), "use `kprobe compare`"),
        (("./no/such/folder", "old"), "Could not load ./no/such/folder"),
        (("old", "copy", "--tolerance", 2), "write 0.02"),
        (("old", "copy", "--tasks", "kprobex_mini_lam"), "Did you mean"),
        (("old", "copy", "--output", __file__), "Cannot write"),
        ((ROOT / "tests" / "results" / "run_v1", "old"), "has no task kprobe_lama_manual"),
    ],
)
def test_bad_input_gets_one_message(check, arguments, message):
    refused = check(*arguments)
    assert (refused.code, refused.out) == (CANNOT_COMPARE, "")
    assert message in refused.err
    assert "Traceback" not in refused.err
