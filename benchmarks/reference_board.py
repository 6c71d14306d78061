"""Makes the reference board that the package ships, and prints the tables of docs/results.md.

Each model is run whole with `kprobe run`, in float32, unless its run is in the folder already.
"""

import argparse
import subprocess
from itertools import pairwise
from pathlib import Path

from tabulate import tabulate

from lm_eval_kprobe.results.reference import BOARD_FILE, ReferenceBoard, ReferenceModel
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats.metrics import estimate
from lm_eval_kprobe.stats.suite import mean_interval, paired_p, skills_by_task

UNTRAINED = "untrained"
BY_SIZE = [
    [UNTRAINED, "EleutherAI/pythia-70m", "EleutherAI/pythia-160m", "EleutherAI/pythia-410m"],
    ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"],
]
MODELS = [*BY_SIZE[0], *BY_SIZE[1], "HuggingFaceTB/SmolLM2-135M-Instruct"]


def save_untrained(folder):
    """Save pythia-70m with fresh random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    set_seed(0)
    config = AutoConfig.from_pretrained(MODELS[1])
    AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODELS[1]).save_pretrained(folder)
    return str(folder)


def run_of(model, runs):
    folder = runs / short(model)
    if not any(folder.glob("results_*.json")):
        named = save_untrained(runs / "untrained-weights") if model == UNTRAINED else model
        subprocess.run(["kprobe", "run", f"{named},dtype=float32", "--output", folder], check=True)
    return read_run(folder)


def short(model):
    return model.rpartition("/")[2]


def measured(model, run):
    """Return a model's entry on the board, and its skills."""
    (suite,) = run.suites
    tasks = {task: (record.metrics, run.outcomes(task)) for task, record in run.tasks.items()}
    skills = skills_by_task(tasks, suite.index)
    families = suite.summary(skills)
    entry = ReferenceModel(
        name=model,
        parameters=run.model.parameters,
        index=families.pop("index"),
        families=families,
        tasks={
            task: {metric.name: estimate(metric, outcomes) for metric in metrics}
            for task, (metrics, outcomes) in tasks.items()
        },
    )
    return entry, skills


def print_board(entries):
    rows = [
        {
            "Model": short(entry.name),
            "Index": "{:.2f} ({:.2f} to {:.2f})".format(
                entry.index.value, *mean_interval(entry.index)
            ),
            "Standard error": f"{entry.index.stderr:.3f}",
            **{name.capitalize(): f"{mean.value:.2f}" for name, mean in entry.families.items()},
        }
        for entry in sorted(entries, key=lambda entry: -entry.index.value)
    ]
    print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n")


def print_steps(suite, skills):
    """Print what each step up in size gains, with the p-value of a paired test."""
    rows = []
    for smaller, larger in (step for family in BY_SIZE for step in pairwise(family)):
        before, after = suite.summary(skills[smaller]), suite.summary(skills[larger])
        row = {"Step": f"{short(smaller)} to {short(larger)}"}
        for name, weights in ({"index": suite.index} | suite.families).items():
            p = paired_p(weights, skills[smaller], skills[larger])
            chance = "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
            row[name.capitalize()] = f"{after[name].value - before[name].value:+.3f} ({chance})"
        rows.append(row)
    print(tabulate(rows, "keys", "github"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/board"))
    folder = parser.parse_args().runs
    runs = {model: run_of(model, folder) for model in MODELS}
    signatures = [{task: r.signature for task, r in run.tasks.items()} for run in runs.values()]
    if any(own != signatures[0] for own in signatures):
        raise SystemExit(f"The runs in {folder} were not asked alike. Delete the old ones.")
    (suite,) = runs[UNTRAINED].suites
    entries, skills = zip(*(measured(model, run) for model, run in runs.items()), strict=True)
    board = ReferenceBoard(
        signatures=signatures[0], index=suite.index, families=suite.families, models=entries
    )
    BOARD_FILE.write_text(board.model_dump_json(indent=1) + "\n")
    print_board(entries)
    print_steps(suite, dict(zip(MODELS, skills, strict=True)))


if __name__ == "__main__":
    main()
