# CATS: sense making.
include: ../_probe_yaml
task: kprobe_cats_sm
tag: kprobe_cats
probe: cats
setup: {test: sm}
metadata: {version: 1}
