"""What `kprobe run` says of a chat model."""

import json
import re

from chat_server import completion
from results.stored_runs import kprobe


def test_right_wrong_declined_and_the_form_stand_side_by_side(api, sums, tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path / "cache"))
    replies = {1: "11", 2: "It is 12.", 3: "13", 4: "14", 5: "99", 6: "99", 7: "I don't know."}

    def reply(prompt, _):
        asked = re.search(r"plus (\d)", prompt)
        return asked and replies.get(int(asked[1]), completion(""))

    api.rule = reply
    arguments = ("run", api.name("m"), "--tasks", "kprobex_qa", "--options", json.dumps(sums))
    header, row = kprobe(*arguments).out.splitlines()[2:4]
    cells = dict(zip(re.split(" {2,}", header), re.split(" {2,}", row), strict=True))
    shown = [cells[column] for column in ("Measure", "Score", "Wrong", "Declined", "Note")]
    assert shown == ["right", "0.50", "0.25", "0.12", "12% no reply"]

    api.requests.clear()
    replies[8] = "18"
    assert "0.62" in kprobe(*arguments).out
    assert len(api.asked("plus")) == 1
