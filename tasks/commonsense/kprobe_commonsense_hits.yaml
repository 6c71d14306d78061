# How high a head's true tails rank.
include: ../_probe_yaml
task: kprobe_commonsense_hits
tag: kprobe_commonsense
probe: commonsense_hits
metadata: {version: 1}
