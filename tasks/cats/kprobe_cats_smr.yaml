# CATS: sense making with reasons.
include: ../_probe_yaml
task: kprobe_cats_smr
tag: kprobe_cats
probe: cats
setup: {test: smr}
metadata: {version: 1}
