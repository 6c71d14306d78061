import hashlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from probing import load_task
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, data
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.data import sources
from lm_eval_kprobe.data.cache import cached, write_atomically
from lm_eval_kprobe.data.sources import PinnedFile

EDITS = Path(data.__file__).parent / "mini" / "edits.jsonl"
CONTENT = json.dumps([json.loads(line) for line in EDITS.read_text().splitlines()]).encode()
PATH = "counterfact/counterfact.json"


class Handler(BaseHTTPRequestHandler):
    def __init__(self, requested, *args):
        self.requested = requested
        super().__init__(*args)

    def do_GET(self):
        self.requested.append(self.path)
        bodies = {"/good": CONTENT, "/cut": CONTENT[:100], "/altered": CONTENT[::-1]}
        refusals = {"/busy": [429, 500, 502, 503, 504], "/down": [503] * 99}.get(self.path, [])
        if refusals and len(self.requested) > len(refusals):
            bodies[self.path] = CONTENT
        if self.path == "/slow":
            time.sleep(0.3)
            bodies[self.path] = CONTENT
        status = 200 if self.path in bodies else (refusals or [404] * 99)[len(self.requested) - 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(CONTENT) if self.path in bodies else 0))
        self.end_headers()
        self.wfile.write(bodies.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("KPROBE_DATA", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def server():
    requested = []
    with HTTPServer(("127.0.0.1", 0), partial(Handler, requested)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        http.requested = requested
        yield http
        http.shutdown()


def pinned(port, *routes):
    urls = tuple(f"http://127.0.0.1:{port}/{route}" for route in routes)
    return PinnedFile(PATH, len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), urls)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_addresses_are_tried_in_order_and_the_file_is_fetched_once(server):
    file = pinned(server.server_port, "gone", "altered", "good", "unused")
    assert sources.fetch(file).read_bytes() == sources.fetch(file).read_bytes() == CONTENT
    assert server.requested == ["/gone", "/altered", "/good"]


@pytest.mark.parametrize("route", ["cut", "altered"])
def test_a_bad_download_is_a_checksum_error_and_leaves_nothing(server, cache, route):
    with pytest.raises(KprobeError, match="checksum"):
        sources.fetch(pinned(server.server_port, route))
    assert files_in(cache) == []


def test_a_busy_server_is_asked_again_but_not_for_ever(server, monkeypatch):
    monkeypatch.setattr(sources, "_BACKOFF_SECONDS", 0)
    sources.fetch(pinned(server.server_port, "busy")).unlink()
    assert server.requested == ["/busy"] * 6
    server.requested.clear()
    with pytest.raises(KprobeError, match="503 Server Error"):
        sources.fetch(pinned(server.server_port, "down"))
    assert server.requested == ["/down"] * 6


def test_eight_ranks_with_an_empty_cache_download_once(server):
    with ThreadPoolExecutor(8) as ranks:
        paths = list(ranks.map(sources.fetch, [pinned(server.server_port, "slow")] * 8))
    assert [path.read_bytes() for path in paths] == [CONTENT] * 8
    assert server.requested == ["/slow"]


def test_no_network_names_the_file_the_address_and_the_ways_out():
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        file = pinned(never_listens.getsockname()[1], "good")
        with pytest.raises(KprobeError) as raised:
            sources.fetch(file)
    for part in (PATH, file.urls[0], "no connection", "KPROBE_DATA", "kprobex_mini"):
        assert part in str(raised.value)


def test_a_damaged_cache_is_repaired_aloud(server, logged):
    file = pinned(server.server_port, "good")
    sources.fetch(file).write_bytes(b"damaged")
    assert sources.fetch(file).read_bytes() == CONTENT
    assert "fails its checksum" in logged.text


def test_kprobe_data_comes_first_and_is_checked_but_never_written(server, tmp_path, monkeypatch):
    file, copy = pinned(server.server_port, "good"), tmp_path / "data" / PATH
    write_atomically(copy, CONTENT)
    monkeypatch.setenv("KPROBE_DATA", str(tmp_path / "data"))
    assert sources.fetch(file) == copy
    copy.write_bytes(b"other data")
    with pytest.raises(KprobeError, match="not the published file"):
        sources.fetch(file)
    assert (copy.read_bytes(), server.requested) == (b"other data", [])


def test_a_mistyped_kprobe_data_is_an_error(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_DATA", str(tmp_path / "nowhere"))
    with pytest.raises(KprobeError, match="not a folder"):
        sources.fetch(pinned(server.server_port, "good"))


def test_an_unwritable_cache_names_the_variable(server, cache):
    cache.write_text("a file where the folder should be")
    with pytest.raises(KprobeError, match="KPROBE_CACHE"):
        sources.fetch(pinned(server.server_port, "good"))


def test_a_cache_of_arrays_that_cannot_be_entered_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path / ("too long" * 50)))
    with pytest.raises(KprobeError, match="KPROBE_CACHE"):
        cached("zeros", 3, lambda: np.zeros(3))


def test_counterfact_is_downloaded_when_no_file_is_named(server, monkeypatch):
    monkeypatch.setitem(
        sources.sources()["counterfact"].files, PATH, pinned(server.server_port, "good")
    )
    task = load_task("kprobe_counterfact_base", test_cases=5)
    assert [item.id for item in task.probe.items] == ["0", "1", "2", "3", "4"]
    assert (list(task.input_hashes), server.requested) == (["counterfact"], ["/good"])


def test_the_command_lists_fetches_and_copies(server, tmp_path, monkeypatch):
    monkeypatch.setitem(
        sources.sources()["counterfact"].files, PATH, pinned(server.server_port, "good")
    )
    kprobe = partial(CliRunner().invoke, app)
    listing = kprobe(["data"]).output
    assert "GPL-3.0" in listing
    assert "ready" not in listing
    assert kprobe(["data", "fetch", "counterfact", "--to", str(tmp_path / "out")]).exit_code == 0
    assert (tmp_path / "out" / PATH).read_bytes() == CONTENT
    assert kprobe(["data"]).output.count("ready") == 1
    assert "Did you mean 'trex'" in str(kprobe(["data", "fetch", "trx"]).exception)


def test_every_published_file_has_a_secure_address():
    for source in sources.sources().values():
        assert source.files
        for file in source.files.values():
            assert file.urls
            assert all(url.startswith("https://") for url in file.urls)


def fetch_and_rewrite(file, shared):
    assert sources.fetch(file).read_bytes() == CONTENT
    for byte in range(50):
        write_atomically(shared, bytes([byte]) * 1_000_000)
        content = shared.read_bytes()
        assert content == content[:1] * 1_000_000


@pytest.mark.slow
def test_runs_that_fill_the_same_folders_at_once_only_ever_see_whole_files(
    in_processes, server, cache
):
    call = (fetch_and_rewrite, pinned(server.server_port, "good"), cache / "derived")
    assert in_processes(call, call, call) == [0, 0, 0]
    assert {path.name for path in files_in(cache)} == {"counterfact.json", "derived"}
    assert server.requested == ["/good"]
