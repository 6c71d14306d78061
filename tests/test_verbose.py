import json

from results.stored_runs import kprobe
from support import ROOT

SHOW = ("show", "kprobex_mini_ike")


def test_how_a_shipped_file_was_divided_is_logged_only_under_verbose():
    verbose, plain = kprobe("--verbose", *SHOW), kprobe(*SHOW)
    assert "(16 tested, 32 in the pool)" in verbose.err
    assert (plain.code, plain.err) == (0, "")
    assert plain.out == verbose.out


def test_how_the_users_own_file_was_divided_is_always_logged():
    options = json.dumps({"edits": str(ROOT / "examples" / "edits.jsonl")})
    shown = kprobe("show", "kprobe_counterfact_prompt", "--options", options)
    assert "each is tested, with the others as its pool" in shown.err
