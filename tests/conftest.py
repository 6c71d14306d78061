import gc
import logging
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import jinja2
import pytest
from hypothesis import settings
from support import call_in_processes, collect_garbage_rarely, missing, no_survey_of_the_machine

from lm_eval_kprobe.common import log, warn_once
from lm_eval_kprobe.data import sources
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.probes.facts import base as facts_base
from lm_eval_kprobe.probes.facts import ensemble, lama_bear
from lm_eval_kprobe.results.report import page

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers share the cores. This is read when torch is first imported.
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None)
settings.load_profile("quick")


def pytest_sessionstart():
    collect_garbage_rarely()


def pytest_collection_modifyitems(items):
    # The tests that start processes come first, so one worker gets them and one fork server starts.
    items.sort(key=lambda item: "in_processes" not in item.fixturenames)


def pytest_runtest_logstart():
    # What is older than this test, such as a library or a cached model, need not be searched again.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide the published data from a test that does not ask for it, as on a newcomer's machine."""
    with pytest.MonkeyPatch.context() as patch:
        if "published" not in item.fixturenames:
            patch.delenv("KPROBE_DATA", raising=False)
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def _no_survey_of_the_machine():
    with no_survey_of_the_machine():
        yield


@pytest.fixture(autouse=True, scope="session")
def _report_templates_compiled_once(tmp_path_factory):
    compiled = jinja2.FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "Environment", partial(jinja2.Environment, bytecode_cache=compiled))
        yield


@pytest.fixture
def in_processes():
    """Return `call_in_processes`. It is a fixture so that its tests can be sorted to the front."""
    return call_in_processes


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    """Keep the tests out of the user's cache, and away from the addresses of published data."""
    download = sources._download

    def download_from_loopback(file):
        assert all(urlsplit(url).hostname == "127.0.0.1" for url in file.urls), file.path
        return download(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KPROBE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(sources, "_download", download_from_loopback)
        yield


@pytest.fixture(scope="session")
def published():
    """The folder that KPROBE_DATA names. A test must ask for it, as an argument, to read it."""
    if not os.environ.get("KPROBE_DATA"):
        missing("KPROBE_DATA names no folder of published data")
    return Path(os.environ["KPROBE_DATA"])


@pytest.fixture(scope="session")
def counterfact(published):
    """CounterFact, or in KPROBE_TEST_EDITS a part of it that has the cases 0 to 59."""
    whole = published / "counterfact" / "counterfact.json"
    path = Path(os.environ.get("KPROBE_TEST_EDITS", whole))
    if not path.is_file():
        missing(f"there is no {path}")
    return str(path)


@pytest.fixture
def logged(caplog, monkeypatch):
    """What the plugin logs. The harness stops those records from reaching pytest by itself."""
    warn_once.cache_clear()
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    with caplog.at_level(logging.INFO, logger=log.name):
        yield caplog


@pytest.fixture(scope="session")
def tiny_checkpoints(tmp_path_factory):
    """Folders that hold a tiny causal and a tiny masked model."""
    import tiny

    return {
        kind: tiny.save(family, tmp_path_factory.mktemp(kind))
        for kind, family in {"causal": "gpt2", "masked": "bert"}.items()
    }


@pytest.fixture
def fact_probe(monkeypatch):
    """Build a fact probe on the given relations, and optionally a vocabulary."""

    def build(probe, *relations, vocabulary=None, **options):
        for module in (lama_bear, ensemble):
            monkeypatch.setattr(module, "read_trex", lambda *_: relations)
        monkeypatch.setattr(facts_base, "read_common_vocabulary", lambda _: vocabulary)
        options["answers"] = "vocab" if vocabulary else "typed"
        return probe(probe.setup_type(), probe.options_type(**options), Inputs())

    return build


@pytest.fixture(scope="session")
def spacy_pipeline():
    """en_core_web_sm, or the folder that KPROBE_TEST_SPACY names."""
    name = os.environ.get("KPROBE_TEST_SPACY", "en_core_web_sm")
    if not Path(name).is_dir() and not find_spec(name):
        missing(f"the spaCy pipeline {name} is not installed")
    return name
