# CATS: argument reasoning, the original set.
include: ../_probe_yaml
task: kprobe_cats_arct1
tag: kprobe_cats
probe: cats
setup: {test: arct_1}
metadata: {version: 1}
