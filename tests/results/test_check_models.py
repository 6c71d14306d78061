"""What `kprobe check` finds out about the two models themselves: their files, chat and replies."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import tiny
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from servers import serving
from stored_runs import facts, kprobe, write_run
from transformers import AutoModelForCausalLM

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.models.generation import Generator, Reply
from lm_eval_kprobe.running.check.chat import ChatSample, judge_chat, sample_chat
from lm_eval_kprobe.running.task_run import TaskRun

PASS, FAIL, CANNOT_COMPARE, INCONCLUSIVE = range(4)
DUAL = "--tasks", "kprobex_mini_dual", "--tolerance", 0.3
TEMPLATE = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
KNOWN = "Paris, Tokyo, Rome, Tuesday, cold, Jupiter."
QUESTIONS = 60


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def twins(tmp_path):
    return [Path(tiny.save("mistral", tmp_path / name)) for name in ("old", "new")]


@pytest.fixture
def _no_scoring(monkeypatch):
    monkeypatch.setattr(TaskRun, "score", lambda *_: pytest.fail("An item was scored."))


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_a_config_that_changed_in_place_is_named_and_scored_anew(twins):
    same = kprobe("check", *twins, *DUAL)
    assert same.code == PASS
    assert "they seem to be one model" in same.out
    change(twins[1] / "config.json", sliding_window=2)
    changed = kprobe("check", *twins, *DUAL)
    assert changed.code != PASS
    assert "The two models differ in: config (sliding_window: 24 to 2)." in changed.out
    assert "they seem to be one model" not in changed.out


def test_an_adapter_is_checked_under_its_own_name(twins, tmp_path):
    base, adapter = twins[0], tmp_path / "adapter"
    lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(adapter)
    found = kprobe("check", base, adapter, *DUAL, "--format", "json").json
    assert (found["baseline"]["model"], found["candidate"]["model"]) == (str(base), str(adapter))
    assert {change["part"] for change in found["differences"]} == {"adapter"}
    assert found["tasks"][0]["causes"]["answers_changed"] > 0


@pytest.mark.usefixtures("_no_scoring")
@pytest.mark.parametrize("fault", ["cut short", "cannot write"])
def test_a_faulty_candidate_is_refused_before_any_scoring(twins, tiny_checkpoints, fault):
    old, new = twins
    if fault == "cut short":
        (file := new / "model.safetensors").write_bytes(file.read_bytes()[:-10])
    else:
        new = tiny_checkpoints["masked"]
    refused = kprobe("check", old, new, "--tasks", "kprobex_mini_generate")
    assert (refused.code, refused.out) == (CANNOT_COMPARE, "")
    assert fault in refused.err


def damage_chat(folder, fault):
    template = folder / "chat_template.jinja"
    if fault == "gone":
        template.unlink(missing_ok=True)
        change(folder / "tokenizer_config.json", chat_template=None)
    elif fault == "end token":
        change(folder / "generation_config.json", eos_token_id=1)
    else:
        template.write_text(fault)


@pytest.fixture
def chat_twins(twins, monkeypatch):
    """Their replies are noise, and cut short, so that only their files can show a fault."""
    monkeypatch.setattr("lm_eval_kprobe.running.check.chat._REPLY_TOKENS", (2,))
    for folder in twins:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return twins


@pytest.mark.usefixtures("_no_scoring")
@pytest.mark.parametrize(
    ("fault", "reason", "part"),
    [
        ("gone", "it has no chat template", "chat template"),
        ("{% for", "its chat template fails", "chat template"),
        ("Hello</s>", "leaves out the user's message", "chat template"),
        ("end token", "ends a reply with </s>, which is not its end token", "end tokens"),
    ],
)
def test_a_candidate_whose_chat_is_broken_fails(chat_twins, fault, reason, part):
    damage_chat(chat_twins[1], fault)
    found = kprobe("check", *chat_twins, *DUAL)
    assert found.code == FAIL
    assert "no longer works as a chat model" in found.out
    assert reason in found.out
    assert f"differ in: {part}" in found.out


def test_a_changed_template_that_cannot_be_tested_is_no_pass(chat_twins, tmp_path):
    old, new = chat_twins
    evaluate(str(old), DUAL[1]).save(stored := tmp_path / "stored")
    assert kprobe("check", old, new, *DUAL).code == PASS
    assert "Name the baseline's model" in kprobe("check", stored, new, *DUAL).out
    damage_chat(new, f"Hi. {TEMPLATE}")
    for baseline in (old, stored):
        found = kprobe("check", baseline, new, *DUAL)
        assert found.code == INCONCLUSIVE
        assert "the change cannot be tested" in found.out
    assert kprobe("check", old, new, *DUAL, "--options", '{"chat": false}').code == PASS


@pytest.mark.parametrize(
    ("reply", "verdict", "reason"),
    [
        (lambda _: Reply(KNOWN), "pass", "answered 6 of 6"),
        (lambda _: Reply("assistant assistant"), "fail", "answered 0 of 6"),
        (lambda _: Reply(KNOWN * 9, cut_off=True), "fail", "ended 0 of its replies"),
        (lambda _: Reply(f"<think>{KNOWN}", cut_off=True), "fail", "answered 0 of 6"),
        (
            lambda most: Reply(f"<think></think>{KNOWN}") if most > 999 else Reply("<think>", True),
            "pass",
            "answered 6 of 6",
        ),
    ],
)
def test_a_chat_model_must_still_answer_and_stop(reply, verdict, reason):
    def send(texts, decoding):
        return [reply(decoding.max_tokens) for _ in texts]

    after = sample_chat(Generator(send, as_turn=str))
    found = judge_chat({}, {}, ChatSample(answered=5, stopped=6), after)
    assert found.verdict == verdict
    assert reason in found.reason


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (ChatSample(6, 6), ChatSample(6, 5), "pass"),
        (ChatSample(6, 6), ChatSample(6, 4), "inconclusive"),
        (ChatSample(is_unavailable=True), ChatSample(6, 6), "inconclusive"),
        (ChatSample(6, 6), ChatSample(is_unavailable=True), "inconclusive"),
        (None, ChatSample(6, 0), "inconclusive"),
        (None, ChatSample(6, 6), None),
        (ChatSample(0, 0), ChatSample(0, 0), None),
    ],
)
def test_a_chat_that_is_in_doubt_is_no_pass(before, after, verdict):
    assert judge_chat({}, {}, before, after).verdict == verdict


def test_a_required_gain_is_not_dropped_with_its_task(twins, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(
        "format_version = 1\n[tasks.kprobe_bear.acc]\nmin_gain = 0.3"
    )
    refused = kprobe("check", *twins, *DUAL, "--policy", policy)
    assert refused.code == CANNOT_COMPARE
    assert "kprobe_bear" in refused.err


@pytest.mark.reference
def test_a_real_chat_model_passes_only_with_its_template_and_end_token(tmp_path):
    original = "HuggingFaceTB/SmolLM2-135M-Instruct"
    files = snapshot_download(original, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    copy = shutil.copytree(files, tmp_path / "copy")
    intact = kprobe("check", original, copy, *DUAL, "--format", "json")
    assert (intact.code, intact.json["chat"]["verdict"]) == (PASS, "pass")
    damage_chat(copy, "{% for turn in messages %}{{ turn.content }}{% endfor %}<|im_end|>" * 2)
    assert kprobe("check", original, copy, *DUAL).code == FAIL


@dataclass
class Quizzed:
    """A chat API that knows the answer to each numbered question, unless it is told otherwise."""

    replies: dict = field(default_factory=dict)
    """By model and number, what it says instead: its content, and why it ends."""

    def __call__(self, _, body):
        word = body["messages"][-1]["content"].rstrip("?").split()[-1]
        usual = (f"Code{word}" if word.isdigit() else KNOWN), "stop"
        content, end = self.replies.get((body["model"], word), usual)
        return {"choices": [{"index": 0, "message": {"content": content}, "finish_reason": end}]}

    def say(self, model, content, end="stop"):
        self.replies |= {(model, str(n)): (content, end) for n in range(0, QUESTIONS, 3)}


@pytest.fixture
def api():
    return Quizzed()


@pytest.fixture
def check_apis(api, tmp_path):
    rows = (f"What is the name of box {n}?,Code{n}" for n in range(QUESTIONS))
    (questions := tmp_path / "questions.csv").write_text("\n".join(["question,answer", *rows]))
    task = "--tasks", "kprobex_qa", "--options", json.dumps({"questions": str(questions)})
    with serving(api) as address:
        url = f"base_url={address}/v1/chat/completions"
        sides = [f"local-chat-completions:model={name},{url}" for name in ("old", "new")]
        yield lambda *flags: kprobe("check", *sides, *task, *flags)


def test_a_baseline_whose_api_glitched_passes_nothing(api, check_apis):
    api.say("new", "Somewhere")
    well = dict(api.replies)
    api.say("old", None)
    glitched = check_apis()
    assert glitched.code == INCONCLUSIVE
    assert "of the baseline's replies are missing" in glitched.out
    api.replies = well
    assert check_apis().code == FAIL


def test_a_candidate_that_is_cut_off_while_thinking_is_told_so(api, check_apis):
    api.say("new", "<think>Let me see", "length")
    found = check_apis()
    assert found.code == INCONCLUSIVE
    assert "cut off while thinking" in found.out.partition("== Statistics")[0]


def test_each_model_s_cost_is_logged_once_however_often_it_is_loaded(check_apis):
    logged = check_apis().err
    assert logged.count("Loading the") > 2
    assert logged.count(f"kprobex_qa: {QUESTIONS} of {QUESTIONS} items") == 2


def test_a_policy_can_gate_wrong_answers(api, check_apis, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(
        "format_version = 1\n[tasks.kprobex_qa.wrong]\ntolerance = 0.15"
    )
    api.say("old", "I don't know.")
    api.say("new", "Somewhere")
    assert check_apis().code == PASS
    found = check_apis("--policy", policy, "--output", tmp_path)
    assert found.code == FAIL
    runs = tmp_path / "baseline", tmp_path / "candidate"
    assert kprobe("compare", *runs, "--policy", policy).code == FAIL


def test_two_checks_of_one_pair_at_once_leave_each_other_alone(check_apis, tmp_path, monkeypatch):
    score, inner = TaskRun.score, []

    def start_a_second_check(self, items):
        monkeypatch.setattr(TaskRun, "score", score)
        inner.append(check_apis())
        assert list((tmp_path / "cache").glob("check-*.db"))
        return score(self, items)

    monkeypatch.setattr(TaskRun, "score", start_a_second_check)
    assert (check_apis().code, inner[0].code) == (PASS, PASS)
    assert not list((tmp_path / "cache").glob("check-*.db"))


def test_a_stored_baseline_keeps_the_tolerances_of_its_suite(twins, tmp_path):
    task = DUAL[1]
    suite = {"families": {"all": [task]}, "tolerances": {task: 0.44}}
    (file := tmp_path / "mine.yaml").write_text(
        json.dumps({"group": "mine", "task": [task], "metadata": {"suite": suite}})
    )
    stored = evaluate(str(twins[0]), file).save(tmp_path / "stored")
    (checked,) = kprobe("check", stored, twins[1], "--format", "json").json["tasks"]
    assert [m["rule"]["tolerance"] for m in checked["metrics"] if m["headline"]] == [0.44]

    file.write_text(file.read_text().replace("0.44", "0.01"))
    widened = kprobe("check", stored, twins[1], "--tasks", file).out
    assert "its suite's tolerance of 0.01, so it was widened to 0.2." in widened


def test_a_stored_task_that_is_not_shipped_asks_for_its_yaml(twins, tmp_path):
    refused = kprobe("check", write_run(tmp_path / "run", {"mine": facts(1, 2)}), twins[1])
    assert refused.code == CANNOT_COMPARE
    assert "Pass its YAML" in refused.err
