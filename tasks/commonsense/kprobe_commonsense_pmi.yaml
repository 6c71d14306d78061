# True against false ConceptNet triples, by pointwise mutual information.
include: ../_probe_yaml
task: kprobe_commonsense_pmi
tag: kprobe_commonsense
probe: commonsense_pmi
metadata: {version: 1}
