"""What pyproject.toml promises, and what the tests assume of the machine."""

import json
import os
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_version_is_above_that_of_every_released_run():
    released = {
        Version(config["metadata"]["kprobe"]["kprobe_version"])
        for file in (ROOT / "tests" / "released").rglob("results_*.json")
        for config in json.loads(file.read_text())["configs"].values()
    }
    assert Version(PROJECT["version"]) > max(released)


def test_no_typer_is_admitted_that_cannot_read_a_literal():
    # .ci/run starts the command on the oldest one that is admitted.
    (typer,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "typer")
    assert list(typer.specifier.filter(["0.16.0", "0.17.4", "0.18.0"])) == []


def test_a_test_that_does_not_ask_for_published_data_cannot_see_it():
    assert "KPROBE_DATA" not in os.environ
