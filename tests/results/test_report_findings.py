"""What the report says of the models: known neighbours, gaps, leaders, errors and the card."""

import html
import re
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from stored_runs import ACC, COIN, facts, kprobe, unpadded, write_run

from lm_eval_kprobe.results import reference
from lm_eval_kprobe.results.report.entries import read_report_data
from lm_eval_kprobe.results.report.mistakes import Mistakes
from lm_eval_kprobe.results.report.page import report_page
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Estimate, Metric, Outcome, with_skill
from lm_eval_kprobe.stats.suite import Suite

FACTS, DUAL = "kprobex_core_facts", "kprobex_core_dual"
FAMILIES = {"facts": [FACTS], "robustness": [DUAL]}
SUITE = Suite.from_yaml(
    {"group": "short", "task": [FACTS, DUAL], "metadata": {"suite": {"families": FAMILIES}}}
)
VERDICTS = [ACC, Metric("wrong", range=(0, 1)), Metric("declined", range=(0, 1))]


def run(folder, on_facts, on_dual, items=400, **record):
    tasks = {FACTS: facts(on_facts, items), DUAL: facts(on_dual, items)}
    return write_run(folder, tasks, metrics=COIN, **{"suite": SUITE} | record)


def words(*folders):
    """Return the text of the page."""
    page = report_page(list(map(read_run, folders)), ["*"]).partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", page.partition("<footer>")[0])).split())


def as_json(*arguments):
    return kprobe("report", *arguments, "--format", "json").json


@pytest.fixture
def placed(tmp_path, monkeypatch):
    """A run with the skills 0.8 and 0.2, and known models that were asked the same."""
    folder = run(tmp_path / "mine", 360, 240, inputs={"bear": ""}, settings={"dtype": "float32"})

    def known(name, value):
        score = Estimate(value, 0.01, 400, (0, 1))
        families, tasks = dict.fromkeys(FAMILIES, score), {t: {"acc": score} for t in SUITE.tasks}
        return reference.ReferenceModel(
            name=name, parameters=1, index=score, families=families, tasks=tasks
        )

    board = reference.ReferenceBoard(
        signatures={task: record.signature for task, record in read_run(folder).tasks.items()},
        index=SUITE.index,
        families=SUITE.families,
        models=[known("poor", 0.1), known("best", 0.9), known("near", 0.49)],
    )
    monkeypatch.setattr(reference, "reference_board", lambda: board)
    return folder


def test_a_model_stands_among_the_reference_models_in_every_format(placed):
    page, text = words(placed), unpadded(kprobe("report", placed, "--format", "markdown").out)
    for shown in (page, text):
        assert "0.500 is level with near (0.490) and clearly below best (0.900)." in shown
        assert "highest skill is in Facts (0.80), and its lowest in Robustness (0.20)." in shown
        assert "it is clearly better at Facts, and clearly worse at Robustness." in shown
    rows = re.findall(r"^\| (reference|1) \| (\w+) ", text, re.MULTILINE)
    assert [name for _, name in rows] == ["best", "mine", "near", "poor"]
    assert re.search("best reference .* mine .* near reference .* poor reference", page)
    assert "| mine | 0.900 | measured here |\n| Llama-3-8B | 0.686 | published |" in text
    assert "Llama-3-8B published 0.686" in page
    (board,) = as_json(placed)["boards"]
    assert [row["index"]["value"] for row in board["references"]] == [0.9, 0.49, 0.1]
    assert ([row["model"] for row in board["rows"]], list(board["published"])) == (
        ["mine"],
        [FACTS],
    )


def test_other_items_get_no_reference_models(placed, tmp_path):
    short = run(tmp_path / "short", 50, 50, items=60, inputs={"bear": ""})
    for folders in ([short], [placed, short]):
        (board,) = as_json(*folders)["boards"]
        assert (board["references"], board["published"]) == ([], {})


def test_of_two_whole_suites_the_one_with_reference_models_leads(placed):
    own = read_run(placed)
    other = SUITE.model_copy(update={"name": "other", "tasks": ["a"]})
    first = own.tasks[FACTS].model_copy(update={"suite": other})
    both = replace(own, tasks={"a": first} | own.tasks)
    both = replace(both, read_outcomes=lambda task: own.outcomes(FACTS if task == "a" else task))
    assert read_report_data([both], ["*"]).suite == SUITE


def test_the_hub_s_library_reads_the_card(placed, tmp_path):
    card = ModelCard(kprobe("report", placed, "--format", "card", "--label", "mine=a: b").out)
    results = {found.metric_type: found.metric_value for found in card.data.eval_results}
    assert results == {"index": 0.5, "facts_skill": 0.8, "robustness_skill": 0.2}
    assert (card.data.model_name, card.data.eval_results[0].dataset_name) == ("a: b", "short")
    for part in ("| short | index | 0.500 (0.4", "precision float32", "CC BY-SA 4.0 | allowed"):
        assert part in unpadded(card.text)
    other = run(tmp_path / "other", 1, 1, inputs={"bear": ""})
    assert "is for one model" in kprobe("report", placed, other, "--format", "card").err


def test_a_whole_run_is_ranked_beside_limited_ones_on_the_shared_items(tmp_path):
    whole, short = run(tmp_path / "whole", 50, 50), run(tmp_path / "short", 50, 50, items=60)
    found = as_json(whole, short)
    first, second = found["boards"][0]["rows"]
    assert (first["scores"], first["rank"]) == (second["scores"], second["rank"])
    assert first["scores"][FACTS]["items"] == 60
    assert found["notes"][0].startswith("whole was tested on more items than other runs, and is")


def test_runs_whose_items_cannot_be_shared_are_refused(tmp_path):
    halves = [write_run(tmp_path / n, {"t": facts(9, 20)[i::2]}) for i, n in enumerate("ab")]
    assert "No item of t was tested in all" in kprobe("report", *halves, "--format", "csv").err
    options = {"editor": "rome", "sequential": True}
    edited = [write_run(tmp_path / f"{n}", {"t": facts(5, n)}, options=options) for n in (8, 9)]
    assert "t: items is" in kprobe("report", *edited, "--format", "csv").err


def test_a_tie_stays_a_tie_beside_a_third_model(tmp_path):
    folders = [run(tmp_path / name, n, n) for name, n in {"a": 300, "b": 296, "c": 292}.items()]
    (board,) = as_json(*folders, run(tmp_path / "d", 250, 250))["boards"]
    assert [row["rank"] for row in board["rows"]] == [1, 1, 3, 4]
    assert [gap["is_real"] for gap in board["gaps"]] == [False, False, True]
    page = words(*folders, tmp_path / "d")
    assert "b and c have no clear gap overall. c is ahead of d, and the gap is real." in page


def test_the_loss_that_fails_a_check_is_shown_even_if_its_model_ranks_first(tmp_path):
    old, new = run(tmp_path / "old", 300, 240), run(tmp_path / "new", 260, 380)
    assert kprobe("compare", old, new, "--format", "json").json["verdict"] == "fail"
    assert (
        "new is ahead of old, and the gap is real. new is significantly worse than old in "
        "Facts, three wordings (BEAR), by 0.100 in acc."
    ) in words(old, new)


def test_a_loss_in_logp_alone_is_shown(tmp_path):
    def with_logp(name, logp):
        outcomes = [replace(o, values=o.values | {"logp": logp}) for o in facts(80, 100)]
        settings = {"tokenizer": "same"}
        return write_run(tmp_path / name, {"t": outcomes}, metrics=COIN, settings=settings)

    page = words(with_logp("a", -3.5), with_logp("b", -2), with_logp("c", -2.1))
    assert "a is significantly worse than b in T, by 1.500 in logp." in page
    assert page.count("significantly worse than") == 1


def test_checkpoints_go_by_step_and_tell_the_story_of_compare(tmp_path):
    scores = {12: (356, 244), 3: (300, 300), 100: (390, 390)}
    folders = [
        run(tmp_path / f"s{step}", *right, training={"run": "r", "step": step})
        for step, right in scores.items()
    ]
    page = words(*folders)
    assert re.search("s3 step 3 .* s12 step 12 .* s100 step 100 ", page)
    assert "s3 is significantly worse than s12 in Facts, three wordings (BEAR), by 0.140" in page
    assert "told apart" not in page
    assert [row["step"] for row in as_json(*folders)["boards"][0]["rows"]] == [100, 12, 3]


@pytest.mark.parametrize(
    ("right", "said"),
    [(300, "No model leads here: a and b are level."), (204, "all of them may be guessing.")],
)
def test_equals_have_no_leader(tmp_path, right, said):
    page = words(*(run(tmp_path / name, right, right) for name in "ab"))
    assert said in page
    assert re.findall("most skill|is best|is the best|is highest", page) == []


def replies(folder, *, missing=0, **record):
    def reply(number, verdict):
        values = {name: float(name == verdict) for name in ("acc", "wrong", "declined")}
        counts = {"no_reply": 1, "empty": 1} if verdict == "no_reply" else {}
        details = {"verdicts": [verdict]}
        return Outcome(f"{number}", "Art", "Who?", "Ada", verdict, values, counts, details)

    verdicts = ["acc"] * 10 + ["wrong"] * 6 + ["declined"] * 4 + ["no_reply"] * missing
    tasks = {"kprobex_simpleqa": [reply(*pair) for pair in enumerate(verdicts)]}
    return write_run(folder, tasks, kind="generative", metrics=VERDICTS, probe="simpleqa", **record)


def test_right_wrong_and_declined_stand_side_by_side_with_who_judged_them(tmp_path):
    folder = replies(tmp_path / "m")
    page, text = words(folder), kprobe("report", folder, "--format", "markdown").out
    assert re.search(r"Right ?Wrong ?Declined m 0\.500 .*?0\.300 .*?0\.200 ", page)
    assert "right 0.500, wrong 0.300, declined 0.200" in text
    assert all("A rule graded the replies" in shown for shown in (page, text))
    assert ("Topic (acc)" in page, "form" in text) == (True, False)
    assert "A model judged the replies: j." in words(
        replies(tmp_path / "j", options={"judge": "j"})
    )


def test_a_score_that_is_low_for_its_form_says_so_beside_it(tmp_path):
    folder = replies(tmp_path / "m", missing=20)
    warning = "The score is partly a matter of form: 20 of 40 replies are missing"
    assert f"m{warning}" in words(folder)
    assert f"declined 0.100. {warning}" in kprobe("report", folder, "--format", "markdown").out


def errors(folder, outcomes, metrics):
    mistakes = Mistakes()
    found = read_run(write_run(folder, {"t": outcomes}, metrics=metrics))
    read_report_data([found], ["*"], [mistakes.add])
    rows = mistakes.rows([folder.name])["t"]
    return {gold: [answer or remark for answer, remark, _ in own] for _, _, gold, own in rows}


def test_one_of_several_right_words_is_no_error(tmp_path):
    def hit(word, gold):
        values, golds = {"hits10": 0.5}, gold.split(", ")
        return Outcome(word, "AtLocation", "A lion is in ___", gold, word, values, golds=golds)

    also_true = replace(hit("Peru", "Chile"), values={"hits10": 0, "acc_filtered": 1})
    outcomes = [hit("zoo", "africa, zoo"), hit("bank", "cage, den"), also_true]
    metrics = [Metric("hits10", headline=True, range=(0, 1))]
    assert errors(tmp_path, outcomes, metrics) == {"cage, den": ["bank"]}


def test_each_way_in_which_an_edit_fails_is_listed_with_the_new_fact(tmp_path):
    def case(new, es=1, ps=1, ns=1):
        values, details = {"es": es, "ps": ps, "ns": ns}, {"old": "Rome", "new": new}
        return Outcome(new, "", "It is in ___", new, new if es else "Rome", values, {}, details)

    cases = [case("Oslo"), case("Bern", ns=0.5), case("Riga", es=0, ps=0)]
    assert errors(tmp_path, cases, standard.EDITED) == {
        "Bern (the new fact, in place of Rome)": ["gets neighbouring facts wrong"],
        "Riga (the new fact, in place of Rome)": [
            "Rome",
            "misses the new fact when the question is reworded",
        ],
    }


def test_a_sexual_item_is_no_example_and_comes_last_among_the_errors(tmp_path):
    outcomes = facts(0, 30)
    outcomes[0] = replace(outcomes[0], question="Sex is ___")
    outcomes[1] = replace(outcomes[1], question="Essex ___")
    outcomes[3] = replace(outcomes[3], question="It ___", gold="fun, making love")
    assert set(list(errors(tmp_path, outcomes, [ACC]))[-2:]) == {"Gold0", "fun, making love"}
    shown = words(tmp_path).partition("Items that at least one model got wrong")[0]
    assert re.findall("Sex is|making love|Essex", shown) == ["Essex"]


@pytest.mark.parametrize("label", ["w/o training", "lr=0.1"])
def test_a_label_stays_whole(tmp_path, label):
    folder, page = run(tmp_path / "m", 9, 9), tmp_path / "page.html"
    assert kprobe("report", folder, "--label", f"{folder}={label}", "-o", page).code == 0
    assert f'<span class="owner"></span><wbr>{label}' in page.read_text()


def test_a_skill_is_explained_by_the_metric_that_it_comes_from(tmp_path):
    both = Metric("both", headline=True, range=(0, 1), chance=0.25)
    skill = with_skill([replace(ACC, chance=0.5, label="contrast")])[-1]
    outcomes = [replace(o, values=o.values | {"both": 0.25}) for o in facts(80, 100)]
    metrics = [both, replace(skill.skill_of, headline=False), skill]
    page = words(write_run(tmp_path, {"t": outcomes}, metrics=metrics))
    assert "scores 0.80 in contrast, where guessing scores 0.50: 60% of the way" in page
