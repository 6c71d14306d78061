"""The other names of T-REx's objects: Wikidata's, as X-FACTR has them (Jiang et al. 2020)."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lm_eval_kprobe.data.inputs import Inputs

Names = Mapping[str, Sequence[str]]

# Shorter ones are codes such as "it" and "no", with which any reply might begin.
_SHORTEST_ALIAS = 3


def read_entity_names(inputs: Inputs) -> Names:
    """Map each name to all names of its entity: of several, the one with the lowest id."""
    rows = [line.split("\t") for _, line in inputs.published("aliases/trex-en.txt").lines()]
    rows.sort(key=lambda row: -int(row[0].removeprefix("Q")))
    return {name: names for _, *names in rows for name in names}


def aliases_among(candidates: Sequence[str], entity_names: Names) -> dict[str, tuple[str, ...]]:
    """Return each candidate's aliases, without those that might mean another."""
    uses = Counter(name for own in candidates for name in {own, *entity_names.get(own, ())})
    return {
        own: tuple(
            name
            for name in entity_names.get(own, ())
            if name != own and uses[name] == 1 and len(name) >= _SHORTEST_ALIAS
        )
        for own in candidates
    }
