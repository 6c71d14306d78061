"""Edits a model for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from lm_eval_kprobe.api.records import RunOptions, records_as_files
from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import validated
from lm_eval_kprobe.editors.base import EDITORS, Edit, Editor, NewFact
from lm_eval_kprobe.editors.cases import BatchOptions, CaseOptions, load_cases
from lm_eval_kprobe.harness.adapters import model_for
from lm_eval_kprobe.harness.loading import as_lm
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.probes.edits.base import editor_name, joined

# In-context editors leave room for a question as long as this one.
_A_LONG_QUESTION = Gap("word " * 100, ("word",))


@contextmanager
def edit(
    model: Any, edits: Any, *, editor: str | type[Editor] = "prompt", options: RunOptions = None
) -> Iterator[EditedModel]:
    """Teach a model new facts for the length of a `with` block, and yield the edited model.

    `edits` is a file, a list of dicts or a DataFrame of new facts, and `editor` is the method, such
    as "rome". `options` holds the editor's settings. All facts are taught at once, unless it has
    `edits_at_once` or `sequential`. Afterwards the model is as it was, bit for bit.
    """
    if edits is None:
        raise KprobeError("There are no edits. Give a file, a list of dicts or a DataFrame.")
    editor_type = EDITORS[editor_name(editor)]
    inputs = Inputs()
    with records_as_files({**(options or {}), "edits": edits}) as (given, _):
        options_type = joined(CaseOptions, BatchOptions, editor_type.options_type)
        chosen = cast(Any, validated(options_type, given, "edit: option"))
        cases = load_cases(chosen, inputs, published_split=False)
        method = editor_type(chosen, cases, inputs)
    if held_back := len(cases.records) - len(cases.tested):
        log.warning("%d records are the pool of demonstrations, and are not applied.", held_back)
    original = model if isinstance(model, Model) else model_for(as_lm(model), chosen)
    original.require(method.needs, f"The editor {editor_name(editor)}")
    method.check(original)
    facts = list(map(NewFact.of, cases.tested))
    at_once = given.get("edits_at_once") or (1 if chosen.sequential else len(facts))
    change = Edit(
        cases.tested[0], facts, [_A_LONG_QUESTION], at_once=at_once, of_several_cases=True
    )
    with method.applied(original, change) as edited:
        if counts := ", ".join(f"{reason} {n}" for reason, n in edited.counts.items() if n):
            log.warning("The edit counted: %s.", counts)
        count = f"{len(change.facts)} edit{'s' * (len(change.facts) > 1)}"
        name = f"{original.name} after {count} by {editor_name(editor)}"
        edited.origin = replace(edited.origin, name=name)
        yield edited
