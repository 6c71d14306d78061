"""The probes that a task's YAML can name."""

from typing import Any

from lm_eval_kprobe.plugins import Registry
from lm_eval_kprobe.probes.base import Probe
from lm_eval_kprobe.probes.commonsense.tails import Hits, Opposites
from lm_eval_kprobe.probes.commonsense.triples import Likelihood, Pmi
from lm_eval_kprobe.probes.edits.counterfact import CounterFact, KnowEdit
from lm_eval_kprobe.probes.edits.selectivity import Selectivity
from lm_eval_kprobe.probes.edits.templama import TempLama
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble
from lm_eval_kprobe.probes.facts.lama_bear import Bear, BearWordings, Lama, LamaWordings
from lm_eval_kprobe.probes.generation.counterparts import (
    GeneratedDual,
    GeneratedFacts,
    GeneratedIke,
)
from lm_eval_kprobe.probes.generation.questions import OwnQuestions, SimpleQa
from lm_eval_kprobe.probes.reading import ParaphrasedSquad, Squad
from lm_eval_kprobe.probes.sentences import Dual, SentenceChoice

# Each of these has a probe's name of its own, which tasks and stored runs know it by.
_COUNTERFACT_EDITORS = ("prompt", "ike", "ike_paper", "ft", "ft_l", "rome", "memit", "mend")

PROBES: Registry[Probe[Any]] = Registry(
    "probe",
    Probe,
    {
        "lama": Lama,
        "lama_ensemble": LamaEnsemble,
        "lama_wordings": LamaWordings,
        "bear": Bear,
        "bear_wordings": BearWordings,
        "counterfact": CounterFact,
        "counterfact_base": CounterFact.under("none"),
        **{f"counterfact_{editor}": CounterFact.under(editor) for editor in _COUNTERFACT_EDITORS},
        "knowedit": KnowEdit,
        "knowedit_selectivity": Selectivity,
        "templama": TempLama,
        "commonsense_pmi": Pmi,
        "commonsense_lm": Likelihood,
        "commonsense_hits": Hits,
        "commonsense_opposites": Opposites,
        "cats": SentenceChoice,
        "dual": Dual,
        "squad": Squad,
        "squad_paraphrase": ParaphrasedSquad,
        "generate_lama": GeneratedFacts,
        "generate_ike": GeneratedIke,
        "generate_dual": GeneratedDual,
        "qa": OwnQuestions,
        "simpleqa": SimpleQa,
    },
)
