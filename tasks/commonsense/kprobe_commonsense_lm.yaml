# True against false ConceptNet triples, by the likelihood of their sentences.
include: ../_probe_yaml
task: kprobe_commonsense_lm
tag: kprobe_commonsense
probe: commonsense_lm
metadata: {version: 1}
