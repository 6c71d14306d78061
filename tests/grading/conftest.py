import pytest
from chat_server import chat_server


@pytest.fixture
def api(monkeypatch):
    """A chat server. Waits between attempts are listed in `api.waits`, and not waited."""
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, "test")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with chat_server() as server:
        server.waits = []
        monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": server.waits.append}))
        yield server


@pytest.fixture
def sums(tmp_path):
    """The options for eight questions, "What is 10 plus N?"."""
    rows = "".join(f"What is 10 plus {n}?,{10 + n}\n" for n in range(1, 9))
    (path := tmp_path / "sums.csv").write_text(f"question,answer\n{rows}")
    return {"questions": str(path)}
