import json
import random
from pathlib import Path

import pytest
import tiny
import torch
from squad_files import write_squad
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.data.triples import Triple, TripleIndex, stop_words
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.queries import Passage
from lm_eval_kprobe.training.c2t import new_layers


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    # With small weights, a token's state still says which word it is, as in a trained reader.
    return tiny.save_reader(tmp_path_factory.mktemp("reader"), initializer_range=0.02)


@pytest.fixture(scope="module")
def riddles(tmp_path_factory):
    """Each asks which of three things something is. No tested thing is asked about in training."""
    folder, generator = tmp_path_factory.mktemp("riddles"), random.Random(0)
    words = sorted(w for w in tiny.tokenizer("words").get_vocab() if w.isalpha() and len(w) > 3)
    words = [word for word in words if word not in stop_words()]
    kinds, things = words[:4], words[4:204]
    kind_of = {thing: generator.choice(kinds) for thing in things}

    def riddle(thing):
        offered = [kind_of[thing], *generator.sample(sorted(set(kinds) - {kind_of[thing]}), 2)]
        return " ".join(generator.sample(offered, 3)), f"{thing} is a", kind_of[thing]

    rows = [f"IsA,{thing},{kind}" for thing, kind in kind_of.items()]
    (folder / "triples.csv").write_text("\n".join(["relation,head,tail", *rows]))
    write_squad(folder / "train.json", map(riddle, things[:150] * 6))
    write_squad(folder / "test.json", map(riddle, things[150:] * 2))
    return folder


def tune(model, output, riddles, *more):
    arguments = ["tune", "--method", "c2t", "--model", model, "-o", output]
    arguments += ["--questions", riddles / "train.json", *more]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return str(output)


def test_it_learns_what_only_a_triple_can_tell_and_the_control_does_not(reader, riddles, tmp_path):
    knowledge = {"c2t": ["--triples", riddles / "triples.csv"], "control": ["--no-knowledge"]}
    results = {
        name: evaluate(
            tune(reader, tmp_path / name, riddles, "--steps", 600, *flags),
            "kprobex_squad1",
            options={"questions": riddles / "test.json"},
        )
        for name, flags in knowledge.items()
    }
    assert results["control"].metrics["em"].value < 0.55
    assert results["c2t"].metrics["em"].value > 0.85
    assert results["c2t"].record.model.fingerprint != results["control"].record.model.fingerprint
    record = json.loads((tmp_path / "control" / "kprobe_tuning.json").read_text())
    assert record.items() >= {"format_version": 1, "method": "c2t", "knowledge": False}.items()


def test_new_layers_change_nothing_and_a_window_does_not_see_another_s_triples(reader):
    model, triples = (
        open_model(load_model(reader)),
        [Triple("IsA", "lyon", "city"), Triple("At", "city", "peru")],
    )
    passages = [Passage("Where is Lyon?", "Lyon is a city in Peru.")]
    plain = model.extract(passages)
    model.knowledge = layers = new_layers(model, triples, seed=0)
    assert model.extract(passages) == plain
    assert new_layers(model, [], seed=0).lstm.weight_ih_l0.equal(layers.lstm.weight_ih_l0)

    torch.nn.init.normal_(layers.output.weight)
    states, each = torch.randn(3, 7, 32), [triples, [], triples[:1]]
    alone = [layers(own[None], [known]) for own, known in zip(states, each, strict=True)]
    torch.testing.assert_close(layers(states, each), torch.cat(alone), rtol=0, atol=1e-4)
    assert not torch.allclose(alone[1], layers(states[1:2], [triples]))


def test_triples_match_whole_words_and_those_that_bridge_come_first():
    pairs = [
        ("Forge", "river"),
        ("water wheel", "forge"),
        ("factory", "forge"),
        ("orge", "forge"),
        ("the", "forge"),
    ]
    index = TripleIndex(Triple("IsA", *pair) for pair in [*pairs, pairs[0], ("forge", "sea")])
    found = index.within("Which factory?", "The forge's water-wheel is on the River.")
    assert [triple.head for triple in found] == ["factory", "forge", "water wheel"]


def test_mistakes_get_one_message_and_leave_no_folder(reader, riddles, tiny_checkpoints, tmp_path):
    trained = tune(reader, tmp_path / "trained", riddles, "--no-knowledge", "--steps", 1)
    (idle := tmp_path / "idle.csv").write_text("relation,head,tail\nIsA,quux,zork\n")
    for model, flags, message in [
        (tiny_checkpoints["causal"], ["--no-knowledge"], "no question-answering checkpoint"),
        (trained, ["--no-knowledge"], "has C2T's layers already"),
        (reader, ["--triples", idle], "No triple has both"),
        (reader, ["--lm-only"], "takes no --margin, --lm-only"),
    ]:
        with pytest.raises(KprobeError, match=message):
            tune(model, tmp_path / "new", riddles, *flags)
    assert {path.name for path in tmp_path.iterdir()} == {"trained", "idle.csv"}
    (Path(trained) / "c2t.pt").unlink()
    with pytest.raises(KprobeError, match="Copy the whole folder again"):
        open_model(load_model(trained))
