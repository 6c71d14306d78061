# CATS: argument reasoning, the balanced set.
include: ../_probe_yaml
task: kprobe_cats_arct2
tag: kprobe_cats
probe: cats
setup: {test: arct_2}
metadata: {version: 1}
