# CATS: SWAG.
include: ../_probe_yaml
task: kprobe_cats_swag
tag: kprobe_cats
probe: cats
setup: {test: swag}
metadata: {version: 1}
