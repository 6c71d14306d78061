"""`kprobe show`: the texts that a model is given for one item."""

from typing import Annotated

import typer

from lm_eval_kprobe.cli.arguments import ModelArgs, Task, TaskOptions, load_task, open_named_model
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.dry_run import DryRun, GenerationRequest, Query
from lm_eval_kprobe.models.queries import Gap, ModelKind, Passage, Sentence

_ANSWERS_SHOWN = 20


def show(
    task: Task,
    item: Annotated[
        int,
        typer.Option(help="The item's number, counted from 0. It is doc_id in a run's samples."),
    ] = 0,
    options: TaskOptions = "{}",
    masked: Annotated[
        bool, typer.Option("--masked", help="Show the texts for a masked model, such as BERT.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(
            help="Show the texts for this model, whose window and vocabulary can change them."
        ),
    ] = None,
    model_args: ModelArgs = "",
    all_answers: Annotated[
        bool, typer.Option("--all-answers", help="List all candidate answers.")
    ] = False,
) -> None:
    """Print exactly the texts that a model is given for one item of a task."""
    from lm_eval_kprobe.models.causal import USER_TURN

    plan = load_task(task, options).plan(samples=[item])
    asked = open_named_model(model, model_args, plan.task) if model else None
    if masked and asked and asked.kind != "masked":
        raise KprobeError(f"{model} is not a masked model. Remove --masked.")
    kind: ModelKind = asked.kind if asked else "masked" if masked else "causal"

    probe, ((part, training),) = plan.task.probe, plan.training.items()
    stand_in = DryRun(kind, asked)
    if "generation" in probe.needs:
        stand_in.require(["generation"], task)
    if probe.only_generates:
        probe.check(stand_in)
    elif asked and kind == "reader":
        asked.require(probe.needs, task)
    fit = probe.fit(stand_in, part, ((i, probe.measure(stand_in, [i])[0]) for i in training))
    (outcome,) = probe.score(dry_run := DryRun(kind, asked), plan.items, fit)

    print(f"{task}, item {item}, for a {kind} model\nid: {outcome.id}\ngold: {outcome.gold}")
    requests = [query for query in dry_run.queries if isinstance(query, GenerationRequest)]
    if not asked and any(request.decoding.chat for request in requests):
        print("A chat model gets each text as a user's turn, and any other model as it is.")
    elif plan.task.definition.options.chat and not requests:
        print(f"Each text starts the assistant's reply to {USER_TURN!r}.")
    if requests and requests[0].decoding.system:
        print(f"system prompt: {requests[0].decoding.system}")
    if not outcome.values:
        print(f"not scored: {', '.join(outcome.counts)}")
    for number, query in enumerate(dry_run.queries, start=1):
        print(f"\n--- {number} of {len(dry_run.queries)} ---")
        print(_format_query(query, kind, None if all_answers else _ANSWERS_SHOWN))


def _format_query(query: Query, kind: ModelKind, most_answers: int | None) -> str:
    """Write one request to a model as its text, and under that what is scored or generated."""
    if isinstance(query, GenerationRequest):
        return f"{query.text}\n  the model writes up to {query.decoding.max_tokens} tokens"
    if isinstance(query, Passage):
        return f"{query.text}\n  the model marks the answer to: {query.question}"
    if isinstance(query, Gap):
        shown = query.answers[:most_answers]
        more = len(query.answers) - len(shown)
        after = query.after if kind == "masked" else ""
        listed = " | ".join(shown) + (f" | ... and {more:,} more" if more else "")
        return f"{query.before}___{after}\n  ___ = {listed}"
    if isinstance(query, Sentence):
        scored = "".join(query.pieces).strip() if query.given else "all of it"
        how = ", each token hidden in turn" if kind == "masked" else ""
        return f"{query.text}\n  scored{how}: {scored}"
    text = query.text
    for start, end in sorted(filter(None, (query.span, query.also_hidden)), reverse=True):
        text = text[:start] + ("___" if (start, end) == query.span else "[hidden]") + text[end:]
    return f"{text}\n  ___ = {query.text[slice(*query.span)]}"
