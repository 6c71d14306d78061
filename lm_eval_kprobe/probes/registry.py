"""The probes that a task's YAML can name."""

from typing import Any

from lm_eval_kprobe.probes.base import Probe
from lm_eval_kprobe.probes.commonsense.likelihood import Likelihood
from lm_eval_kprobe.probes.commonsense.pmi import Pmi
from lm_eval_kprobe.probes.commonsense.tails import Hits, Opposites
from lm_eval_kprobe.probes.edits.counterfact import Unedited
from lm_eval_kprobe.probes.edits.edited import (
    AuthorsIke,
    FtEditing,
    FtLEditing,
    Ike,
    PromptEditing,
    RomeEditing,
)
from lm_eval_kprobe.probes.edits.templama import TempLama
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble
from lm_eval_kprobe.probes.facts.single import Bear, Lama
from lm_eval_kprobe.probes.sentences.choice import SentenceChoice
from lm_eval_kprobe.probes.sentences.dual import Dual

PROBES: dict[str, type[Probe[Any]]] = {
    "lama": Lama,
    "lama_ensemble": LamaEnsemble,
    "bear": Bear,
    "counterfact_base": Unedited,
    "counterfact_prompt": PromptEditing,
    "counterfact_ike": Ike,
    "counterfact_ike_paper": AuthorsIke,
    "counterfact_ft": FtEditing,
    "counterfact_ft_l": FtLEditing,
    "counterfact_rome": RomeEditing,
    "templama": TempLama,
    "commonsense_pmi": Pmi,
    "commonsense_lm": Likelihood,
    "commonsense_hits": Hits,
    "commonsense_opposites": Opposites,
    "cats": SentenceChoice,
    "dual": Dual,
}
