# How much the answers to opposite relations overlap.
include: ../_probe_yaml
task: kprobe_commonsense_opposites
tag: kprobe_commonsense
probe: commonsense_opposites
metadata: {version: 1}
