"""What an install gives the stock command. These tests start new interpreters."""

import json
import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.tasks import TaskManager

from lm_eval_kprobe import KprobeError, register
from lm_eval_kprobe.common import shipped_folder


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_starting_python_imports_nothing_but_the_hook(tmp_path):
    code = "import sys; print([name for name in sys.modules if 'lm_eval' in name])"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "['_lm_eval_kprobe_autoload']"


@pytest.mark.parametrize(("autoload", "expected"), [("1", "True True"), ("0", "True False")])
def test_the_hook_adds_our_backend_beside_the_built_in_ones(tmp_path, autoload, expected):
    code = (
        "import lm_eval.models; from lm_eval.api.registry import model_registry as models;"
        "print('hf' in models, 'kprobe' in models)"
    )
    assert python("-c", code, cwd=tmp_path, KPROBE_AUTOLOAD=autoload).stdout.strip() == expected


def test_a_broken_plugin_does_not_break_the_harness(tmp_path):
    code = "import sys; sys.modules['lm_eval_kprobe'] = None; import lm_eval.models"
    finished = python("-c", code, cwd=tmp_path)
    assert finished.returncode == 0
    assert "could not register" in finished.stderr


def test_our_folder_is_indexed_once_and_below_the_user_s(monkeypatch, tmp_path):
    indexed = []
    monkeypatch.setattr(
        "lm_eval.tasks.manager.TaskIndex.build",
        staticmethod(lambda paths: indexed.append(paths) or {}),
    )
    register()
    register()
    TaskManager(include_path=str(tmp_path))
    TaskManager(None, shipped_folder("tasks"))
    TaskManager(include_defaults=False)
    assert indexed[0][1:] == [shipped_folder("tasks"), tmp_path]
    assert indexed[1][1:] == [shipped_folder("tasks")]
    assert indexed[2] == []


def test_a_harness_that_reads_our_entry_point_gets_no_warnings(monkeypatch):
    register()
    monkeypatch.setattr("lm_eval.tasks._index.log", log := Mock())
    # Such a harness puts our folder before the include_path, to which the hook adds it as well.
    manager = TaskManager(include_defaults=False, include_path=[shipped_folder("tasks")] * 2)
    assert "kprobe_bear" in manager.all_subtasks
    assert log.debug.called
    assert not log.warning.called


@pytest.fixture
def command(monkeypatch):
    """Do what the command does before it loads the model, without the harness's own tasks."""
    register()
    monkeypatch.setattr(os, "environ", os.environ.copy())
    only_ours = partial(TaskManager, include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", only_ours)
    return lambda task, **options: EvaluatorConfig(
        tasks=task, include_path=shipped_folder("tasks"), metadata={"kprobe": options}
    ).process_tasks()


def test_missing_data_stops_the_command_before_it_loads_the_model(command):
    with pytest.raises(KprobeError, match="Cannot read nowhere"):
        command("kprobe_dual", pairs="nowhere.csv")


def test_what_was_loaded_before_the_model_is_not_loaded_again(command, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("right,wrong,dual_right,dual_wrong\na,b,c,d\n")
    manager = command("kprobe_dual_add", pairs=str(pairs))
    pairs.unlink()
    (task,) = manager.load(["kprobe_dual_add"])["tasks"].values()
    assert [item.gold for item in task.test_docs()] == ["a / c"]


@pytest.mark.slow
def test_the_stock_command_runs_our_tasks_beside_others(tiny_checkpoints, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps([{"q": "Fish can", "a": [" swim", " fly"]}]))
    (tmp_path / "other.yaml").write_text(
        "task: other\ndataset_path: json\ndataset_kwargs: {data_files: other.json}\n"
        "test_split: train\noutput_type: multiple_choice\n"
        "doc_to_text: q\ndoc_to_choice: a\ndoc_to_target: 0\nmetric_list: [{metric: acc}]\n"
    )
    finished = python(
        *("-m", "lm_eval", "--model", "kprobe", "--tasks", "kprobex_mini,other.yaml"),
        *("--model_args", f"pretrained={tiny_checkpoints['masked']}", "--limit", "2"),
        *("--output_path", "out", "--log_samples"),
        *("--metadata", '{"kprobe": {"sentences": "template"}}'),  # grammar takes seconds to load
        cwd=tmp_path,
        HF_DATASETS_CACHE=str(tmp_path / "datasets"),
        HF_HUB_OFFLINE="1",
    )
    assert finished.returncode == 0, finished.stderr
    results = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())
    assert len(results["results"]) == len(list(tmp_path.glob("out/*/samples*"))) == 5


def test_our_errors_end_the_program_without_a_traceback(tmp_path):
    code = (
        "from lm_eval_kprobe.common import *; print_errors_plainly(); raise KprobeError('Do this.')"
    )
    finished = python("-c", code, cwd=tmp_path)
    assert (finished.returncode, finished.stderr.strip()) == (1, "kprobe error: Do this.")
