import pytest

from lm_eval_kprobe.running import identity


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def _short_fingerprint(monkeypatch):
    """Cut a served model's fingerprint to two questions, since all of them take many requests."""
    for questions in ("_GAPS", "_PROMPTS"):
        monkeypatch.setattr(identity, questions, getattr(identity, questions)[:2])
