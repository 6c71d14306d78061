"""Presents a probe to the harness as a task with one request, of our own type, per item."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.config.task import TaskConfig
from lm_eval.filters import build_filter_ensemble

from lm_eval_kprobe.common import KprobeError, log, print_errors_plainly, warn_once
from lm_eval_kprobe.harness.adapters import runner_for
from lm_eval_kprobe.harness.catalog import check_options, tags_of
from lm_eval_kprobe.harness.groups import recognise_suites
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.results.format import sample_doc
from lm_eval_kprobe.results.notes import form_label
from lm_eval_kprobe.results.result import Result, as_reported
from lm_eval_kprobe.running.definition import check_names, check_wrapping, define_task
from lm_eval_kprobe.running.plan import LoadedTask, Plan
from lm_eval_kprobe.stats.metrics import Outcome, with_skill

REQUEST_TYPE = "kprobe"

_loaded_early: dict[str, LoadedTask] = {}


class ProbeTask(Task):
    """Runs a probe as a task of the harness. Every task YAML names it as its `class`.

    `config` is the YAML's content. Building a task is cheap, since data is read on first use.
    """

    OUTPUT_TYPE = REQUEST_TYPE
    plan: Plan
    result: Result
    _outcomes: dict[str, Outcome]

    def __init__(self, config: dict[str, Any]) -> None:
        # Not Task.__init__, which would load a dataset and warn about generation settings.
        self._filters = [build_filter_ensemble("none", [["take_first", None]])]
        print_errors_plainly()
        self._yaml, self.run_options = config, config["metadata"].get("kprobe", {})
        self.definition = define_task(config, tags_of(config), self.run_options)
        self.VERSION = self.definition.version
        own_files = [Path(path).name for path in self.definition.own_files().values()]
        alias = config.get("task_alias", self.definition.name)
        self._config = TaskConfig(
            task=self.definition.name,
            task_alias=f"{alias} ({', '.join(own_files)})" if own_files else alias,
            output_type=REQUEST_TYPE,
            num_fewshot=0,
            metadata=config["metadata"],
        )

    @cached_property
    def _loaded(self) -> LoadedTask:
        """The task with its data, which is read now unless `load_early` already has."""
        check_wrapping(self.config.metadata)
        return _loaded_early.pop(repr(self.definition), None) or LoadedTask(self.definition)

    def get_config(self, key: str) -> Any:
        """Return a config value. `output_type` is "generate_until" if `gen_kwargs` is accepted."""
        if key == "output_type" and "gen_kwargs" in self.definition.accepted:
            return "generate_until"
        return super().get_config(key)

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        """Set a config value, and merge `generation_kwargs` into the option `gen_kwargs` too."""
        if key == "generation_kwargs":
            self._set_option("gen_kwargs", dict(self.definition.options)["gen_kwargs"] | value)
            update = False
        super().set_config(key, value, update)

    def _set_option(self, option: str, value: object) -> None:
        """Add an option for this task alone, so that the run records it like any other."""
        name = self.definition.name
        own = self.run_options.get(name, {}) | {option: value}
        self.run_options = self.run_options | {name: own}
        definition = define_task(self._yaml, tags_of(self._yaml), self.run_options)
        self.definition = replace(self.definition, options=definition.options)
        self.__dict__.pop("_loaded", None)

    def build_all_requests(
        self,
        *,
        limit: int | None = None,
        samples: list[int] | None = None,
        rank: int = 0,
        world_size: int = 1,
        system_instruction: str | None = None,
        apply_chat_template: bool = False,
        **_: Any,
    ) -> None:
        """Apply any system instruction, choose the items, and build this rank's requests."""
        if "system" in self.definition.accepted:
            if system_instruction:
                if dict(self.definition.options)["system"] not in (None, system_instruction):
                    raise KprobeError("Give --system_instruction or the option system, not both.")
                self._set_option("system", system_instruction)
        elif apply_chat_template or system_instruction:
            warn_once(
                "The chat template flag and the system instruction do not apply to kprobe tasks "
                "that rank answers. Those score raw text unless their option chat is true."
            )
        self.plan = self._loaded.plan(limit=limit, samples=samples)
        if len(self.plan.items) < world_size:
            raise KprobeError(
                f"{self.task_name} has {len(self.plan.items)} items to test, too few for "
                f"{world_size} processes. Raise --limit, or start fewer processes."
            )
        self._instances = [
            _Request(self, doc, number)
            for number, doc in self.doc_iterator(rank=rank, world_size=world_size)
        ]

    def doc_iterator(
        self, *, rank: int = 0, world_size: int = 1, **_: Any
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        for number in range(rank, len(self.plan.items), world_size):
            item = self.plan.items[number]
            yield number, {"id": item.id, "question": item.question, "gold": item.gold}

    def accept(self, result: Result) -> None:
        """Keep the result, from which the harness then takes the samples and the metrics."""
        self.result = result
        self._outcomes = {outcome.id: outcome for outcome in result.outcomes}

    def prediction(self, doc: dict[str, Any]) -> str | None:
        """Return the model's answer to the item `doc`, from the finished run."""
        return self._outcomes[doc["id"]].prediction

    def process_results(self, doc: dict[str, Any], results: object) -> dict[str, float | None]:
        """Return a doc's metric values from the stored result, and add its details to `doc`."""
        outcome = self._outcomes[doc["id"]]
        # The doc is the one part of a logged sample that the harness stores as structured JSON.
        doc.update(sample_doc(outcome))
        # NAME_stderr must follow NAME, to overwrite the "N/A" that the harness puts there.
        return {name: outcome.values.get(name) for name in as_reported(self.result.metrics)}

    def aggregation(self) -> dict[str, Callable[[object], float | str]]:
        """Return, for each metric, a function that gives its already computed value."""
        return {name: _constant(value) for name, value in as_reported(self.result.metrics).items()}

    def higher_is_better(self) -> dict[str, bool]:
        metrics = with_skill(self._loaded.probe.metrics)
        return {metric.name: metric.higher_is_better for metric in metrics}

    def dump_config(self) -> dict[str, Any]:
        """Return the task's config, with the run's record and metric list once it has run."""
        config: dict[str, Any] = super().dump_config()
        if hasattr(self, "result"):
            record = self.result.record.model_copy(update={"run_options": self.run_options})
            config["metadata"]["kprobe"] = record.model_dump(mode="json")
            if label := form_label(self.result.outcomes):
                config["task_alias"] += f" [{label}]"
            # Without this list, the harness's logger for Weights & Biases drops the samples.
            config["metric_list"] = [{"metric": metric.name} for metric in record.metrics]
        return config

    def override_metric(self, metric_name: str) -> None:
        """Ignore the harness's request to replace the metrics, and log that they still run."""
        log.info("%s computes its metrics even under --predict_only.", self.task_name)

    def has_training_docs(self) -> bool:
        return False

    def has_validation_docs(self) -> bool:
        return False

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> Sequence[Item[Any]]:
        return self._loaded.probe.items

    def doc_to_text(self, doc: dict[str, Any]) -> str:
        return str(doc["question"])

    def doc_to_target(self, doc: dict[str, Any]) -> str:
        return str(doc["gold"])

    def construct_requests(self, doc: dict[str, Any], ctx: str, **kwargs: Any) -> Instance:
        return _Request(self, doc, kwargs["metadata"][1])


def load_early(tasks: Iterable[Task]) -> None:
    """Validate our tasks' options and load their data before lm-eval loads the model."""
    # Helper models start threads, after which vLLM's default, a fork, can hang.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    ours = [task for task in tasks if isinstance(task, ProbeTask)]
    for task in ours:
        check_names(task.run_options, [task.definition for task in ours])
        _loaded_early[repr(task.definition)] = task._loaded


class _Request(Instance):
    """The lm-eval request for one item. It keeps its task, so that tasks can run as a whole."""

    def __init__(self, task: ProbeTask, doc: dict[str, Any], number: int) -> None:
        super().__init__(REQUEST_TYPE, doc, (doc["question"],), 0, (task.task_name, number, 1))
        self.task = task


def _answer_requests(lm: LM, requests: list[_Request]) -> list[str | None]:
    """Answer lm-eval's requests of our own type, by running their tasks on the model `lm`."""
    tasks = list(dict.fromkeys(request.task for request in requests))
    definitions = [task.definition for task in tasks]
    for run_options in {repr(task.run_options): task.run_options for task in tasks}.values():
        check_options(run_options, definitions)
    for task, result in zip(tasks, runner_for(lm).run([task.plan for task in tasks]), strict=True):
        task.accept(result)
    return [request.task.prediction(request.doc) for request in requests]


def _constant(value: float | str) -> Callable[[object], float | str]:
    """Return an aggregation function that ignores its input and returns `value`."""
    return lambda _: value


# The evaluator calls the method named after the request type, on whatever backend is in use.
setattr(LM, REQUEST_TYPE, _answer_requests)
recognise_suites()
