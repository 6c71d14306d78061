import json
import math

import naive
import pytest
import tiny
import torch
from editing import EDITORS, FACT, FAMILIES, OPTIONS, OTHER_FACT, TASKS, build, edit, logprob, state
from harness_run import docs, harness
from probing import load_task, run_task
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.data.edits import read_chains
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors import moment, rome_memit
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.weights import find_projection, read_states
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble


@pytest.mark.parametrize(
    ("family", "config", "name"),
    [
        ("gpt2", {}, "transformer.h.1.mlp.c_proj"),
        ("gpt_neox", {}, "gpt_neox.layers.1.mlp.dense_4h_to_h"),
        ("llama", {}, "model.layers.1.mlp.down_proj"),
        ("qwen3", {"head_dim": 32}, "model.layers.1.mlp.down_proj"),  # wide attention
        ("opt", {}, "model.decoder.layers.1.fc2"),
        ("gemma3_text", {}, "model.layers.1.mlp.down_proj"),
        ("phi3", {}, "model.layers.1.mlp.down_proj"),
        (
            "qwen3_5_text",
            {"layer_types": ["full_attention", "linear_attention"]},
            "model.layers.1.mlp.down_proj",
        ),
    ],
)
def test_the_projection_is_found_from_the_structure(family, config, name):
    model, _ = tiny.model(family, **config)
    assert find_projection(model, 1).module is model.get_submodule(name)


def test_the_default_layer_scales_with_depth():
    models = [tiny.model("gpt2", num_hidden_layers=depth)[0] for depth in (1, 12, 48)]
    assert [find_projection(model, "75%").layer for model in models] == [0, 9, 36]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", EDITORS)
def test_an_edit_raises_the_new_answer_and_leaves_no_trace(name, family):
    scorer = tiny.scorer(family)
    before, weights = logprob(scorer, FACT), state(scorer.network.module)
    with torch.inference_mode(), EDITORS[name]().applied(scorer, edit(FACT)) as edited:
        assert logprob(edited, FACT) > before + 0.5
    assert state(scorer.network.module) == weights
    assert logprob(scorer, FACT) == before


@pytest.mark.parametrize("name", EDITORS)
def test_an_error_in_the_middle_of_an_edit_leaves_no_trace(name):
    scorer, steps = tiny.scorer("gpt2"), []
    model, editor = scorer.network.module, EDITORS[name]()
    weights, original = state(model), model.transformer.h[0].mlp.c_proj.weight
    with pytest.raises(ZeroDivisionError), editor.applied(scorer, edit(FACT)):
        raise ZeroDivisionError
    assert state(model) == weights

    def fail_within_the_second_fact(*_):
        steps.append(model.transformer.h[0].mlp.c_proj.weight is not original)
        if sum(steps) == (1 if name == "mend" else 3):  # MEND takes one pass a fact
            raise KeyboardInterrupt

    with (
        model.transformer.ln_f.register_forward_hook(fail_within_the_second_fact),
        pytest.raises(KeyboardInterrupt),
        editor.applied(scorer, edit(FACT, OTHER_FACT)),
    ):
        pass
    assert state(model) == weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ft_l_stays_in_its_ball_and_ft_does_not(dtype):
    lm = tiny.lm("llama")
    scorer = open_model(lm.__class__(lm.model.to(dtype), tokenizer=lm.tokenizer))
    projection = find_projection(lm.model, 0)
    before, moved = projection.weight.double(), {}
    for name in ("ft", "ft_l"):
        with EDITORS[name]().applied(scorer, edit(FACT)):
            moved[name] = (projection.weight.double() - before).abs().max()
    assert 0.028 < moved["ft_l"] <= 0.03 < moved["ft"]


def test_the_rank_one_update_is_the_least_change_that_maps_the_key_to_the_value():
    torch.manual_seed(0)
    weight, key, value = (torch.randn(*shape).double() for shape in [(6, 9), (9,), (6,)])
    ordinary = torch.randn(50, 9).double() * torch.arange(1, 10)
    factor = torch.linalg.cholesky(ordinary.T @ ordinary / 50)
    updated = rome_memit.rank_one_update(weight, key, value - weight @ key, factor)
    torch.testing.assert_close(updated @ key, value)
    assert torch.linalg.matrix_rank(updated - weight) == 1
    # Any other change with the same effect on the key moves ordinary keys further.
    for _ in range(20):
        other = torch.randn(6, 9).double() / 100
        other -= torch.outer(other @ key, key) / (key @ key)
        change = updated - weight
        assert (ordinary @ (change + other).T).norm() > (ordinary @ change.T).norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_rome_maps_the_subject_s_mean_key_to_the_optimised_value(family, monkeypatch):
    lm, editor, updates = tiny.lm(family), EDITORS["rome"](), []
    fact = NewFact("The city of Lyon lies in", "South Africa", subject=(12, 16))
    update = rome_memit.rank_one_update
    monkeypatch.setattr(rome_memit, "rank_one_update", lambda *a: updates.append(a) or update(*a))
    monkeypatch.setattr(rome_memit.Rome, "_prefixes", lambda *_: ["", "It rains. ", "No. "])
    module, keys = find_projection(lm.model, 0).module, []
    with torch.no_grad():
        with module.register_forward_pre_hook(lambda _, args: keys.append(args[0][0, -1])):
            for prefix in ("", "It rains. ", "No. "):
                lm.model(torch.tensor([lm.tok_encode(f"{prefix}The city of Lyon")]))
        key = torch.stack(keys).mean(dim=0)
        before = module(key)
        with editor.applied(open_model(lm), edit(fact)):
            after = module(key)
    ((_, _, shift, _),) = updates
    assert 0.05 < shift.norm() <= 4 * before.norm() + 1e-3
    torch.testing.assert_close(after, before + shift, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", EDITORS)
def test_edits_pile_up(name):
    scorer, editor = tiny.scorer("gpt2"), EDITORS[name]()
    with editor.applied(scorer, edit(OTHER_FACT)) as edited:
        without_its_edit = logprob(edited, FACT)
    with editor.applied(scorer, edit(FACT, OTHER_FACT)) as edited:
        assert logprob(edited, FACT) > without_its_edit + 0.5
        assert logprob(edited, OTHER_FACT) > logprob(tiny.scorer("gpt2"), OTHER_FACT)


def test_the_second_moment_equals_a_naive_one_and_is_cached_per_model_and_layer(
    tmp_path, monkeypatch
):
    lm = tiny.lm("gpt2")
    passages = ["The city of Lyon lies in France. Peru is in South America.\n"] * 20
    (corpus := tmp_path / "corpus.txt").write_text("".join(passages))
    text = moment.OrdinaryText(moment.TextOptions(corpus=corpus, corpus_tokens=150), Inputs())
    projection, keys = find_projection(lm.model, 1), []
    tokens = [token for passage in passages for token in lm.tok_encode(passage)][:150]
    with projection.module.register_forward_pre_hook(lambda _, args: keys.extend(args[0][0, 1:])):
        for start in (0, 64, 128):
            lm.model(torch.tensor([[lm.prefix_token_id, *tokens[start : start + 64]]]))
    expected = torch.stack(keys).T @ torch.stack(keys) / 150
    factor = moment.moment_factor(open_model(lm).weights, projection, text)
    ridge = 1e-4 * expected.diagonal().mean() * torch.eye(len(expected))
    torch.testing.assert_close((factor @ factor.T).float(), expected + ridge)

    def is_cached(model, projection):
        return len(moment.moment_factor(model.weights, projection, text)) > 1

    monkeypatch.setattr(moment, "second_moment", lambda *_: torch.ones(1, 1))
    assert is_cached(open_model(lm), projection)
    assert not is_cached(tiny.scorer("gpt2", seed=1), projection)
    assert not is_cached(open_model(lm), find_projection(lm.model, 0))


def test_sampled_text_follows_the_seed_and_the_model_s_distribution():
    lm = tiny.lm("gpt2", config={"initializer_range": 1.0})

    def sample(seed):
        return moment.sample_tokens(
            open_model(lm).weights, 2000, 2, torch.Generator().manual_seed(seed)
        )

    assert sample(0) == sample(0) != sample(1)
    share, likeliest = lm.model(torch.tensor([[lm.prefix_token_id]])).logits.softmax(-1).max(-1)
    drawn = sum(text[0] == likeliest for text in sample(0)) / 2000
    assert drawn.item() == pytest.approx(share.item(), abs=0.04)


def test_sampling_with_a_cache_equals_sampling_without():
    lm, generator = tiny.lm("llama"), torch.Generator().manual_seed(0)
    tokens = [lm.prefix_token_id]
    for _ in range(8):
        cumulative = lm.model(torch.tensor([tokens])).logits[0, -1].softmax(-1).cumsum(-1)
        tokens.append(int((cumulative < torch.rand(1, generator=generator)).sum()))
    assert moment.sample_tokens(open_model(lm).weights, 1, 8, generator.manual_seed(0)) == [
        tokens[1:]
    ]


def test_a_corpus_enters_the_signature_and_a_short_one_is_refused(tmp_path, no_download):
    (corpus := tmp_path / "corpus.txt").write_text("Too short.\n")
    options = OPTIONS | {"corpus": corpus}
    with pytest.raises(KprobeError, match="at least 128 tokens"):
        run_task(TASKS[2], tiny.scorer("gpt2"), limit=1, **options)
    short = load_task(TASKS[2], **options).input_hashes["corpus"]
    corpus.write_text("The city of Lyon lies in France.\n" * 100)
    result = run_task(TASKS[2], tiny.scorer("gpt2"), limit=1, **options)
    assert result.record.signature.inputs["corpus"] != short


def naive_drops(lm, task):
    """Edit by hand, and ask one sequence at a time."""
    probe, drops = load_task(task, **OPTIONS).probe, []
    for record in (item.record for item in probe.items[:4]):
        before = naive.causal_answer(lm, f"{record.prompt} ", record.old).mean()
        with probe.editor.applied(open_model(lm), edit(NewFact.of(record))):
            after = naive.causal_answer(lm, f"{record.prompt} ", record.old).mean()
        drops.append(math.exp(before) - math.exp(after))
    return drops


def test_ft_takes_the_steps_of_adam_on_the_weights_themselves():
    lm, trained = tiny.lm("llama"), tiny.lm("llama")
    matrix = trained.model.model.layers[0].mlp.down_proj.weight
    optimiser = torch.optim.Adam([matrix], 0.002)
    context, answer = trained._encode_pair(FACT.prompt, f" {FACT.answer}")
    labels = torch.tensor([[-100] * len(context) + answer])
    for _ in range(4):
        optimiser.zero_grad()
        trained.model(torch.tensor([context + answer]), labels=labels).loss.backward()
        optimiser.step()
    editor = build("ft", layer=0, steps=4, learning_rate=0.002)
    with editor.applied(open_model(lm), edit(FACT)) as edited:
        expected = naive.causal_answer(trained, f"{FACT.prompt} ", FACT.answer).mean()
        assert logprob(edited, FACT) == pytest.approx(expected, abs=1e-3)


def test_the_tasks_have_ike_s_metrics_and_a_later_task_gets_its_usual_score(no_download):
    lm, later = tiny.lm("gpt2"), "kprobex_mini_lama"
    usual, weights = docs(harness(lm, [later], limit=4), later), state(lm.model)
    results = harness(lm, [*TASKS, "kprobex_mini_ike", later], OPTIONS, limit=4)
    assert list(results["samples"])[-1] == later
    assert docs(results, later) == usual
    assert state(lm.model) == weights
    for task in TASKS:
        assert results["results"][task].keys() == results["results"]["kprobex_mini_ike"].keys()
        drops = [doc["values"]["prob_drop"] for doc in docs(results, task)]
        assert drops == pytest.approx(naive_drops(lm, task), rel=1e-3)


@pytest.mark.parametrize("editor", EDITORS)
def test_templama_takes_the_weight_editors(published, editor):
    options = {"editor": editor, "layer": 0, "steps": 3, "corpus_tokens": 500}
    options |= {"training_edits": OPTIONS["edits"], "training_steps": 2}
    lm, probe = tiny.lm("gpt2"), load_task("kprobe_templama", **options).probe
    result = run_task("kprobe_templama", open_model(lm), limit=2, **options)
    for outcome in result.outcomes:
        chain = next(item.record for item in probe.items if item.id == outcome.id)
        facts = [NewFact(chain.prompt(y), a, chain.subject_span(y)) for y, a in chain.answers]
        for name, applied in {"first": facts[:1], "all": facts}.items():
            with probe.editor.applied(open_model(lm), edit(*applied)):
                oldest = naive.causal_answer(lm, f"{facts[0].prompt} ", facts[0].answer).mean()
            assert math.log(outcome.values[f"p_oldest_after_{name}"]) == pytest.approx(
                oldest, abs=1e-3
            )


def test_a_signature_holds_the_options_that_the_editor_uses_and_no_others(logged):
    def options(task="kprobe_templama", **given):
        return find_task(task, given).scoring_options()

    assert options(TASKS[0]) == options(TASKS[0], steps=25) != options(TASKS[0], steps=24)
    assert options(editor="ft_l").items() >= {"layer": 0, "steps": 25}.items()
    assert options(editor="ft", radius=0.1) == options(editor="ft")
    assert options(layer=3, corpus="nowhere.txt") == options()
    assert not options().keys() & {"layer", "steps", "learning_rate", "radius", "corpus_tokens"}
    assert options(editor="ft", k=4) == options(editor="ft")
    assert "'ike', which ignores: corpus, layer" in logged.text


def test_every_chain_s_subject_is_found(published):
    for chain in read_chains(Inputs()):
        start, end = chain.subject_span("2020")
        assert chain.prompt("2020")[:start] == "In 2020, "
        assert chain.prompt("2020")[end:] in (" plays for", " works for", " holds the position of")


def quantised():
    lm = tiny.lm("gpt2")
    lm.model.config.quantization_config = {"quant_method": "bitsandbytes"}
    return lm


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: tiny.lm("bert"), {}, "is masked"),
        (quantised, {}, "is quantised"),
        (lambda: tiny.lm("gpt2"), {"scorer": "harness"}, "only answers requests"),
        (lambda: tiny.lm("mamba"), {}, "no single MLP output projection"),
        (lambda: tiny.lm("gpt2"), {"layer": 2}, "has the layers 0 to 1"),
        (lambda: tiny.lm("gpt_oss"), {}, "Layer 0 of this gpt_oss model is a mixture of experts"),
        (lambda: tiny.lm("nemotron_h"), {}, "Layer 0 of this nemotron_h model has no single"),
    ],
)
def test_a_model_that_cannot_be_edited_is_refused_before_any_task_runs(
    build, options, message, no_download, monkeypatch
):
    monkeypatch.setattr(LamaEnsemble, "measure", None)
    with pytest.raises(KprobeError, match=message):
        harness(build(), ["kprobex_mini_lama", TASKS[0]], OPTIONS | options, limit=1)


def test_rome_refuses_a_case_without_a_subject(tmp_path, no_download):
    record = {"prompt": "The desk is made of", "ground_truth": "oak", "target_new": "steel"}
    (path := tmp_path / "edits.json").write_text(json.dumps([record | {"subject": "desk"}, record]))
    with pytest.raises(KprobeError, match="such as case 1"):
        load_task(TASKS[2], edits=path)


def test_show_lists_a_weight_editor_s_questions(no_download):
    shown = CliRunner().invoke(app, ["show", TASKS[2], "--options", json.dumps(OPTIONS)]).stdout
    assert load_task(TASKS[2], **OPTIONS).probe.items[0].question in shown


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "phi3"])
@pytest.mark.parametrize("name", ["ft", "rome", "memit", "mend"])
def test_current_families_are_edited_or_refused_by_name(name, family):
    scorer, editor = tiny.scorer(family), EDITORS[name]()
    if (name, family) == ("memit", "gemma3_text"):
        with pytest.raises(KprobeError, match="gemma3_text model normalises or scales"):
            editor.check(scorer)
        return
    editor.check(scorer)
    before = logprob(scorer, FACT)
    with editor.applied(scorer, edit(FACT)) as edited:
        assert logprob(edited, FACT) > before + 0.1


@pytest.mark.parametrize("name", EDITORS)
def test_every_weight_editor_refuses_a_mixture_of_experts(name):
    with pytest.raises(KprobeError, match="mixture of experts"):
        EDITORS[name]().check(tiny.scorer("gpt_oss"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_rows_laid_end_to_end_give_the_losses_and_states_of_each_alone(family):
    weights = tiny.scorer(family).weights
    rows = [weights.answer_row(fact.prompt, fact.answer) for fact in (FACT, OTHER_FACT)]
    batch, projection = weights.batch(rows), find_projection(weights.module, 1)
    assert (len(batch.owners) == sum(len(row.tokens) for row in rows)) == (family != "bloom")
    keys, _ = read_states(batch, projection)
    for row, loss, start in zip(rows, batch.losses(), batch.starts, strict=True):
        alone = weights.batch([row])
        torch.testing.assert_close(loss, alone.losses()[0], rtol=0, atol=1e-4)
        own = keys[start : start + len(row.tokens)]
        torch.testing.assert_close(own, read_states(alone, projection)[0], rtol=0, atol=1e-4)
