"""Watches what a model knows while transformers' Trainer trains it."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback

from lm_eval_kprobe.api.evaluation import load_plans, run_plans
from lm_eval_kprobe.api.records import RunOptions
from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import TaskName
from lm_eval_kprobe.harness.loading import load_model
from lm_eval_kprobe.models.queries import UnscorableTextError
from lm_eval_kprobe.results.format import TrainingStep
from lm_eval_kprobe.results.result import Results
from lm_eval_kprobe.running.runner import Runner
from lm_eval_kprobe.running.task_run import Ranks

_CHEAP_TASKS = ("kprobe_lama_manual", "kprobe_bear", "kprobe_cats_sm")


class KprobeCallback(TrainerCallback):
    """Scores the first `limit` items of each task at each evaluation, and logs the metrics.

    Add it with `trainer.add_callback(KprobeCallback(trainer))`. `tasks` and `options` are those of
    `evaluate`. With `output`, each evaluation in training leaves a run in `output/step-N`.
    """

    def __init__(
        self,
        trainer: Trainer,
        tasks: TaskName | Sequence[TaskName] = _CHEAP_TASKS,
        *,
        limit: int | None = 400,
        options: RunOptions = None,
        output: str | os.PathLike[str] | None = None,
    ) -> None:
        _require_usable(trainer)
        self._trainer, self._output = trainer, None if output is None else Path(output).expanduser()
        processor = trainer.processing_class
        # A copy, since the harness gives a tokenizer a padding token.
        self._tokenizer = deepcopy(getattr(processor, "tokenizer", processor))
        with _preserving_random_state():
            self._plans, self._labels = load_plans(tasks, limit, options)
        self._is_training = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Raise if the model cannot run a task, and make this the Trainer's first callback."""
        self._is_training = True
        # Go first, so that callbacks such as EarlyStoppingCallback find our metrics.
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)
        with _preserving_random_state():
            runner = self._new_runner()
            for plan in self._plans:
                runner.check(plan)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Stop saving runs, since later evaluations belong to no step."""
        self._is_training = False

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any
    ) -> None:
        """Score the tasks, log the scores and add them to `metrics`, on the first eval set."""
        # The Trainer calls once for each of its evaluation sets. Our metrics go with the first.
        sets = self._trainer.eval_dataset
        later_sets = list(sets)[1:] if isinstance(sets, dict) else []
        if not any(f"eval_{name}_runtime" in metrics for name in later_sets):
            ours = self._metrics_at(state.global_step)
            self._trainer.log(dict(ours))
            metrics.update(ours)

    def _metrics_at(self, step: int) -> dict[str, float]:
        """Run the tasks, save the run if asked to, and return the metrics by their log names."""
        try:
            with _preserving_random_state():
                results = Results(run_plans(self._new_runner(), self._plans, self._labels))
        except UnscorableTextError as error:
            log.warning("Step %d has no knowledge scores, and training goes on. %s", step, error)
            return {}
        if self._output and self._is_training and self._trainer.is_world_process_zero():
            self._save_step(results, self._output, step)
        return {
            f"eval_{task}_{name}": found.value
            for task, result in results.items()
            for name, found in result.metrics.items()
            if not math.isnan(found.value)
        }

    def _new_runner(self) -> Runner:
        """Return a new Runner for the model's current weights, across the Trainer's processes."""
        args = self._trainer.args
        module = self._trainer.accelerator.unwrap_model(self._trainer.model)
        lm = load_model(module, tokenizer=self._tokenizer)
        return Runner(
            partial(open_model, lm),
            ranks=Ranks(args.process_index, args.world_size, gather_object),
        )

    def _save_step(self, results: Results, output: Path, step: int) -> None:
        """Save the results in `output/step-N`, tagged with the step, replacing any run there."""
        args = self._trainer.args
        for result in results.values():
            result.record.training = TrainingStep(run=args.run_name or args.output_dir, step=step)
        folder = output / f"step-{step}"
        # A training that was resumed comes to some steps again, and replaces their checkpoints too.
        outdated = [*folder.glob("results_*.json"), *folder.glob("samples_*.jsonl")]
        results.save(folder)
        for file in outdated:
            file.unlink()


def _require_usable(trainer: Trainer) -> None:
    """Refuse a Trainer that has no tokenizer, or that shards its model."""
    if not isinstance(trainer, Trainer):
        raise KprobeError(
            "KprobeCallback logs through its trainer, and takes that first: "
            "trainer.add_callback(KprobeCallback(trainer, tasks))."
        )
    if trainer.processing_class is None:
        raise KprobeError("KprobeCallback needs the tokenizer. Give the Trainer processing_class.")
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    is_parallel = getattr(trainer.accelerator, "parallelism_config", None) is not None
    if trainer.is_fsdp_enabled or is_parallel or (deepspeed and deepspeed.zero_stage == 3):
        raise KprobeError(
            "KprobeCallback needs the whole model in each process, and this training shards it. "
            "Run `kprobe check` on its checkpoints instead."
        )


@contextmanager
def _preserving_random_state() -> Iterator[None]:
    """Restore the global random states of Python, NumPy and torch when the `with` block ends."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    try:
        with torch.random.fork_rng(
            devices, device_type=accelerator.type if accelerator else "cuda"
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
