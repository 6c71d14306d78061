import pytest
import tiny
from datasets import Dataset
from harness_run import harness
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from lm_eval_kprobe import KprobeError, register
from lm_eval_kprobe.harness.catalog import find_task, find_tasks
from lm_eval_kprobe.probes.sentences import Dual, DualOptions
from lm_eval_kprobe.running.definition import check_wrapping


def test_the_task_s_scope_beats_the_tag_s_which_beats_plain_options_and_the_yaml():
    options = {"k": 1, "kprobe_counterfact": {"k": 2}, "kprobe_counterfact_ike": {"k": 3}}
    assert find_task("kprobe_counterfact_ike", options).options.k == 3
    del options["kprobe_counterfact_ike"]
    assert find_task("kprobe_counterfact_ike", options).options.k == 2
    assert find_task("kprobex_ike_k8", options).options.k == 1
    assert find_task("kprobex_ike_k8", {}).options.k == 8


def test_an_option_applies_only_to_the_tasks_that_have_it():
    assert find_task("kprobe_lama_manual", {"k": 4}) == find_task("kprobe_lama_manual", {})


def test_the_mini_tasks_keep_their_data():
    assert find_task("kprobex_mini_ike", {"edits": "mine.json"}).own_files() == {}


def test_the_order_of_relations_is_not_in_the_signature():
    first, second = ({"relations": names} for names in (["P19", "P20"], ["P20", "P19"]))
    assert find_task("kprobe_bear", first) == find_task("kprobe_bear", second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relation": ["P17"]}, "No task has the option 'relation'. Did you mean 'relations'"),
        ({"kprobe_lamma": {"k": 1}}, "no task or tag. Did you mean 'kprobe_lama'"),
        ({"kprobex_mini_lama": {"k": 1}}, "kprobex_mini_lama has no option 'k'"),
        ({"answers": "all"}, "'answers' should be 'typed' or 'vocab', not 'all'"),
        ({"test_facts": 0}, "'test_facts' should be a positive number or \"all\", not 0"),
        ({"relations": "P17"}, "'relations' should be a list"),
        ({"relations": ["P9"]}, "no relation P9; it has P17"),
        ("k=4", "must be a JSON object"),
    ],
)
def test_a_bad_option_gets_one_message_with_the_fix(options, message):
    with pytest.raises(KprobeError, match=message):
        harness(tiny.lm("gpt2"), ["kprobex_mini_lama"], options)


def test_options_that_no_task_of_the_run_takes_are_pointed_out(logged):
    harness(tiny.lm("gpt2"), ["kprobex_mini_dual"], {"k": 4, "kprobe_lama": {}}, limit=1)
    assert "apply to no task of this run: k, kprobe_lama" in logged.text


def test_options_outside_their_key_do_not_pass_unnoticed(logged):
    with pytest.raises(KprobeError, match="go under the key 'kprobe'"):
        check_wrapping({"kprobe_lama": {"relations": ["P30"]}})
    check_wrapping({"relations": ["P30"], "seed": 1, "pretrained": "gpt2"})
    assert logged.text.count("outside the key") == 1


def test_a_plain_option_that_undoes_an_ablation_is_pointed_out(logged):
    find_task("kprobex_ike_k4", {"k": 16})
    assert "kprobex_ike_k4 sets k to 4, but your plain option makes it 16" in logged.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("probe: lama", "'task' is missing"),
        ("task: a\nprobe: lama\noption: {}", "'option' is not known"),
        ("task: a\nprobe: lamma", "Did you mean 'lama'"),
        ("[1, 2", "no task YAML"),
    ],
)
def test_a_bad_task_yaml_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "task.yaml").write_text(text)
    with pytest.raises(KprobeError, match=message):
        find_task(str(path), {})


class WeightedOptions(DualOptions):
    weights: dict[str, float] | None = None


class Weighted(Dual):
    options_type = WeightedOptions


@pytest.mark.parametrize("scoped", [False, True])
def test_a_mapping_is_the_value_of_an_option_that_a_task_has(scoped, logged):
    options = {"weights": {"a": 1.0}}
    _, own = find_tasks(
        ["kprobex_mini_ike", Weighted], {"Weighted": options} if scoped else options
    )
    assert own.options.weights == {"a": 1.0}
    assert not logged.text


@pytest.mark.parametrize("task", ["kprobex_mini_dual", "kprobex_mini_ike"])
def test_an_unknown_option_gets_a_few_names_of_this_run_s_tasks(task):
    with pytest.raises(KprobeError, match="No task has the option 'zzz'") as raised:
        find_tasks([task], {"zzz": 1})
    offered = str(raised.value).rpartition(": ")[2].rstrip(".").split(", ")
    assert 0 < len(offered) < 10
    assert set(offered) <= find_tasks([task], {})[0].accepted


def test_a_judge_s_key_is_not_stored_with_another_task_of_the_harness():
    rows = Dataset.from_list([{"text": "Fish can", "choices": [" swim", " fly"]}])
    other = {"task": "other", "custom_dataset": lambda **_: {"test": rows}, "test_split": "test"}
    other |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    other |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": 0}
    options = {"kprobex_qa": {"judge": "local-chat-completions:judge,auth_token=sesame"}}
    register()
    manager = TaskManager(include_defaults=False, metadata={"kprobe": options, "theirs": 1})
    results = simple_evaluate(tiny.lm("gpt2"), tasks=[other], task_manager=manager)
    assert results["configs"]["other"]["metadata"]["theirs"] == 1
    assert "sesame" not in str(results)
