"""Reads the commands in the docs, and runs them in this process."""

import io
import re
import shlex
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager
from results.stored_runs import kprobe
from support import ROOT

from lm_eval_kprobe.common import shipped_folder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_NUMBER = re.compile(r"[-+]?\d+\.\d+")


def blocks(page):
    """Return each fenced block's language and text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def words(command):
    """Split a command as a shell would. The package is installed already."""
    split = shlex.split(
        command.replace("\\\n", " ").removeprefix("pip install . &&"), comments=True
    )
    return [found for word in split for found in _expanded(word)]


def _expanded(word):
    return sorted(map(str, Path().glob(word))) if word.endswith("/*") else [word]


def sessions(block):
    """Split a console block into commands, each with the output that is shown for it."""
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


def shown_exit_code(shown):
    """Return the exit code that goes with the verdict in a command's output, or else 0."""
    verdict = re.search(r"^(FAIL|INCONCLUSIVE)\b", shown, re.MULTILINE)
    return {"FAIL": 1, "INCONCLUSIVE": 3}[verdict[1]] if verdict else 0


def run(command, exit_code=0):
    """Run `kprobe` or `lm_eval`, and return what it printed."""
    program, *arguments = words(command)
    if program == "kprobe":
        finished = kprobe(*arguments)
        assert finished.code == exit_code, finished.out + finished.err
        return finished.out + finished.err
    assert program == "lm_eval"
    # The harness's own tasks take far longer to index than these commands to run.
    only_ours = partial(TaskManager, include_defaults=False)
    if "--include_path" not in arguments:
        arguments += ["--include_path", str(shipped_folder("tasks"))]
    with (
        patch("sys.argv", [program, *arguments]),
        patch("lm_eval.tasks.TaskManager", only_ours),
        patch("lm_eval.__main__.setup_logging"),  # its handler would outlive this test's stderr
        redirect_stdout(output := io.StringIO()),
    ):
        cli_evaluate()
    return output.getvalue()


def missing_lines(shown, printed, slack=0.02):
    """Return the shown lines that were not printed. Another CPU may flip one close answer."""

    def parts(line):
        return re.sub(r"[\s─]+|-{2,}", "", _NUMBER.sub("#", line)), list(
            map(float, _NUMBER.findall(line))
        )

    def is_printed(line):
        text, numbers = parts(line)
        return any(
            text == other
            and all(abs(a - b) <= slack + 0.02 * abs(a) for a, b in zip(numbers, own, strict=True))
            for other, own in map(parts, printed.splitlines())
        )

    return [line for line in shown.splitlines() if line.strip(". ") and not is_printed(line)]
