# CATS: conjunction acceptability.
include: ../_probe_yaml
task: kprobe_cats_ca
tag: kprobe_cats
probe: cats
setup: {test: ca}
metadata: {version: 1}
