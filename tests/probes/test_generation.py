import re

import pytest
from probing import load_task, run_task, values
from support import ROOT
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.models.base import Origin
from lm_eval_kprobe.models.dry_run import DryRun
from lm_eval_kprobe.models.generation import Generator, Reply
from lm_eval_kprobe.models.text_only import TextOnlyModel
from lm_eval_kprobe.probes.base import Fit

MINI = ROOT / "lm_eval_kprobe" / "data" / "mini"
CASES = ROOT / "tests" / "data" / "cases"
EDITS = {"edits": str(MINI / "edits.jsonl"), "test_cases": 6, "k": 8}
EDITS |= {"selection": "random", "order": "random"}
HALF_WRONG = {"wrong": 0.5, "declined": 0}


def scripted(rule, **more):
    """A model that writes `rule(prompt)`, and lists what it is asked besides its identity."""

    def send(texts, decoding):
        asked = [text for text in texts if "\n" in text]
        model.asked += asked
        replies = [rule(text) if text in asked else "Hello" for text in texts]
        return [reply if isinstance(reply, Reply) else Reply(reply) for reply in replies]

    model = TextOnlyModel(Origin("scripted", generator=Generator(send, **more)), "it is scripted")
    model.asked = []
    return model


def by_subject(replies):
    return scripted(lambda text: next(r for s, r in replies.items() if s in text.split("\n")[-2]))


@pytest.fixture
def own(tmp_path):
    (prompts := tmp_path / "prompt.txt").write_text("[X] is in [Y].")

    def options(table, **more):
        (facts := tmp_path / "facts.csv").write_text(table)
        return {"facts": str(facts), "prompts": str(prompts), **more}

    return options


def test_facts_are_judged_and_every_kind_of_miss_is_counted(own):
    replies = {
        "Lyon": "France.\nIt lies on the Rhone.",
        "Spain Street": "Spain",
        "Bonn": "Germany or France",
        "Pisa": "I think that it is Italy",
        "Graz": "I don't know.",
        "Bern": "",
        "Oslo": Reply("It is in the far", cut_off=True),
        "Nice": "Spain",
    }
    golds = ["France", "Spain", "Germany", "Italy", "Austria", "Switzerland", "Norway", "France"]
    table = "subject,object\n" + "".join(f"{s},{o}\n" for s, o in zip(replies, golds, strict=True))
    result = run_task("kprobex_generate_lama", by_subject(replies), **own(table))
    found = values(result)
    # Of the 56 ordered pairs, Lyon's answer suits Nice, and Nice's suits Spain Street.
    expected = {"acc": 3 / 8, "acc_uncued": 2 / 7, "acc_blind": 2 / 56, "skill": 19 / 54}
    expected |= {"wrong": 2 / 8, "declined": 1 / 8}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert result.record.counts == {"abstained": 1, "cut_off": 1, "empty": 1, "no_reply": 2}
    assert result.record.model.kind == "generative"
    lyon = next(outcome for outcome in result.outcomes if "Lyon" in outcome.id)
    assert (lyon.prediction, lyon.details["replies"]) == ("France", [replies["Lyon"]])


def test_examples_have_five_objects_and_never_give_the_fact_away(own):
    rows = [f"Town{n},Land{n % 6}\n" for n in range(12)] + ["Land0,Town0\n"]
    model = scripted(lambda _: "Nowhere")
    run_task("kprobex_generate_lama", model, **own("subject,object\n" + "".join(rows)))
    assert len(model.asked) == 13
    for prompt in model.asked:
        *shown, subject = re.findall(r"Sentence: (\w+)", prompt)
        answers = re.findall(r"Answer: (\w+)", prompt)
        assert len(set(answers)) == len(answers) == 5
        assert subject not in shown + answers


def test_own_aliases_several_objects_and_columns(own):
    table = "Drug,Treats,Also\nAspirin,Pain|Fever,\nInsulin,Diabetes,sugar sickness\n"
    columns = {"subject": "Drug", "object": "Treats", "aliases": "Also"}
    model = by_subject({"Aspirin": "Fever", "Insulin": "Sugar sickness"})
    result = run_task("kprobex_generate_lama", model, **own(table, columns=columns, separator="|"))
    assert (values(result)["acc"], values(result)["acc_filtered"]) == (pytest.approx(2 / 3), 1)


def test_published_facts_have_aliases_and_examples_from_the_training_facts(published):
    probe = load_task("kprobex_generate_lama", relations=["P27"]).probe
    item = next(item for item in probe.items if item.gold == "Japan")
    model = scripted(lambda _: "Nippon")
    assert probe.score(model, [item], Fit())[0].values["acc"] == 1
    assert (len(probe.items), model.asked[0].count("___")) == (100, 6)
    assert not [
        other for other in probe.items if other != item and other.question in model.asked[0]
    ]


def test_ike_is_asked_in_the_prompt_that_is_scored():
    ranked, transcript = load_task("kprobex_mini_ike").probe, DryRun("causal")
    ranked.score(transcript, ranked.items, Fit())
    model = scripted(lambda _: "Nothing")
    result = run_task("kprobex_generate_ike", model, **EDITS | {"test_cases": len(ranked.items)})
    scored = [gap.before.rstrip() for gap in transcript.queries if len(gap.answers) == 2]
    assert model.asked == scored
    assert values(result) == {"es": 0, "ps": 0, "ns": 1, "score": 0, "skill": 0} | HALF_WRONG


def test_ike_rewards_the_new_answer_only_for_the_edited_subject():
    records = [item.record for item in load_task("kprobex_generate_ike", **EDITS).probe.items]

    def writing(for_neighbours):
        def rule(prompt):
            *_, fact, question = prompt.split("\n")
            record = next(r for r in records if fact == f"New Fact: {r.prompt} {r.new}")
            answer = record.new if record.subject in question else for_neighbours(record)
            return f"{question} {answer}."

        return values(run_task("kprobex_generate_ike", scripted(rule), **EDITS))

    perfect = {"es": 1, "ps": 1, "ns": 1, "score": 1, "skill": 1, "wrong": 0, "declined": 0}
    assert writing(lambda record: record.old) == perfect
    overdone = perfect | {"ns": 0, "score": 0, "skill": 0} | HALF_WRONG
    assert writing(lambda record: record.new) == overdone


def test_ike_leaves_room_for_the_chat_template_and_the_reply():
    model = scripted(lambda _: "No", as_turn=lambda t: "#" * 100 + t, count_tokens=len, window=600)
    result = run_task("kprobex_generate_ike", model, **EDITS, max_tokens=100)
    assert 400 < max(map(len, model.asked)) <= 500
    assert result.record.counts["prompts_shortened"] == 6


def test_edits_in_a_script_without_spaces_and_without_neighbours(tmp_path, logged):
    (edits := tmp_path / "edits.csv").write_text(
        "prompt,subject,old,new\n法国的首都是,法国,巴黎,里昂\n日本的首都是,日本,东京,京都\n",
        "utf-8",
    )
    options = EDITS | {"edits": str(edits), "test_cases": None, "k": 1}
    result = run_task("kprobex_generate_ike", scripted(lambda _: "法国的首都是里昂。"), **options)
    assert values(result) == {"es": 0.5, "skill": 0.5} | HALF_WRONG
    assert "no neighbours" in logged.text


def test_a_liking_for_one_letter_gains_nothing():
    options = {"pairs": str(MINI / "duals.tsv")}
    items = load_task("kprobex_generate_dual", **options).probe.items
    right = {half.sentences[half.gold] for item in items for half in item.record}

    def knowing(prompt):
        return "A" if re.search("A: (.*)", prompt)[1] in right else "B"

    found = values(run_task("kprobex_generate_dual", scripted(knowing), **options))
    assert found == {"acc": 1, "acc_dual": 1, "acc_both": 1, "skill": 1, "wrong": 0, "declined": 0}
    result = run_task("kprobex_generate_dual", scripted(lambda _: "A"), **options)
    expected = {"acc": 0, "acc_dual": 0, "acc_both": 0, "skill": -1 / 15} | HALF_WRONG
    assert values(result) == pytest.approx(expected)
    assert result.record.counts == {"order_decided": 2 * len(items)}


def test_all_dual_pairs_are_dealt_by_kind(published):
    items = load_task("kprobex_generate_dual").probe.items
    assert (len(items), [item.group for item in items[:4]]) == (323, ["add", "del", "sub", "swap"])


def test_a_run_without_any_answer_stops_with_the_likely_cause():
    with pytest.raises(KprobeError, match=r"None of 8 replies.*spent all its 32.*max_tokens"):
        run_task("kprobex_mini_generate", scripted(lambda _: Reply("<think>So", True)), limit=8)


def test_thinking_that_the_template_began_is_no_answer():
    model = scripted(lambda _: Reply("France, or", True), as_turn=lambda text: f"{text}\n<think>\n")
    probe = load_task("kprobex_mini_generate").probe
    (outcome,) = probe.score(model, probe.items[:1], Fit())
    assert (outcome.prediction, outcome.counts["cut_off"]) == (None, 1)


def test_how_a_model_is_asked_is_stored_with_it_and_leaves_runs_comparable():
    model = scripted(lambda _: "France", as_turn=lambda text: f"<user>{text}")
    usual, other = (
        run_task("kprobex_mini_generate", model, limit=1, **options).record
        for options in ({}, {"chat": False, "max_tokens": 99})
    )
    assert [text.startswith("<user>") for text in model.asked] == [True, False]
    assert usual.signature == other.signature
    assert ("chat" in usual.model.settings, "chat" in other.model.settings) == (True, False)
    assert other.model.settings["max_tokens"] == "99"


@pytest.mark.parametrize(
    ("writer", "options", "message"),
    [
        ({}, {"chat": True}, "no chat template"),
        ({"as_turn": str, "only_chats": True}, {"chat": False}, "takes no raw text"),
        ({"count_tokens": len, "window": 200}, {}, "window holds 200"),
        ({"special_tokens": ["Lyon"]}, {}, "Lyon.*special token"),
        ({}, {"template": str(CASES / "yfirst-prompt.txt")}, "must print question"),
    ],
)
def test_what_cannot_be_asked_as_it_stands_is_refused(writer, options, message):
    with pytest.raises(KprobeError, match=message):
        run_task("kprobex_mini_generate", scripted(lambda _: "France", **writer), **options)


def test_show_prints_the_prompt():
    output = CliRunner().invoke(app, ["show", "kprobex_mini_generate"]).output
    assert output.count("Sentence: The city of") == 6
    assert "Answer:\n  the model writes up to 32 tokens" in output
    masked = CliRunner().invoke(app, ["show", "kprobex_mini_generate", "--masked"])
    assert "needs a model that writes text" in str(masked.exception)
