import pytest

from lm_eval_kprobe.running import identity


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def _short_fingerprint(monkeypatch):
    """Identify a served model by two questions. All would take more requests than a small task."""
    for questions in ("_GAPS", "_PROMPTS"):
        monkeypatch.setattr(identity, questions, getattr(identity, questions)[:2])
