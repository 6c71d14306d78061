"""`kprobe fit`: ranks and weights prompts for a model, and saves them."""

from typing import cast

from lm_eval_kprobe.cli.loading import ModelArgs, ModelName, Task, TaskOptions, load_lm, load_task
from lm_eval_kprobe.cli.output import Output, console, table
from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.cache import require_new, write_atomically

_SHOWN = 3


def fit(
    task: Task,
    model: ModelName,
    output: Output,
    options: TaskOptions = "{}",
    model_args: ModelArgs = "",
) -> None:
    """Rank and weight an ensemble's prompts for a model, and save them for the option `fit`."""
    from lm_eval_kprobe.harness.runners import runner_for
    from lm_eval_kprobe.probes.facts.ensemble import Ensemble, LamaEnsemble
    from lm_eval_kprobe.probes.facts.saved_fit import FORMAT_VERSION, SavedFit, fact_hash

    require_new(output)
    plan = load_task(task, options).plan()
    if not isinstance(probe := plan.task.probe, LamaEnsemble) or probe.saved_fit:
        raise KprobeError(f"{task} has no prompts to fit. Name an ensemble without a saved fit.")
    run = runner_for(load_lm(model, model_args)).start(plan)
    fits = cast(dict[str, Ensemble], run.fit())
    saved = SavedFit(
        format_version=FORMAT_VERSION,
        model=run.model_record.name,
        fingerprint=run.model_record.fingerprint,
        relations={name: chosen.prompts for name, chosen in fits.items()},
        training_facts=[
            fact_hash(item.record) for items in plan.training.values() for item in items
        ],
    )
    write_atomically(output, saved.model_dump_json(indent=2).encode() + b"\n")
    rows = [
        (name, entry.prompt, _share(entry.train_acc), _share(entry.weight))
        for name, ranked in saved.relations.items()
        for entry in ranked[:_SHOWN]
    ]
    console.print(table(["Relation", "Best prompts", "Training accuracy", "Weight"], rows))
    if unfitted := [name for name, chosen in fits.items() if not chosen.train_facts]:
        log.warning("No usable prompt or training fact, so no fit, for: %s.", ", ".join(unfitted))
    console.print(f"\nWrote {output}.", soft_wrap=True)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
