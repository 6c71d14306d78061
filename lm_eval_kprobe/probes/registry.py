"""The probes that a task's YAML can name."""

from typing import Any

from lm_eval_kprobe.probes.base import Probe
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble
from lm_eval_kprobe.probes.facts.single import Bear, Lama

PROBES: dict[str, type[Probe[Any]]] = {
    "lama": Lama,
    "lama_ensemble": LamaEnsemble,
    "bear": Bear,
}
