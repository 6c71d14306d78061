# CATS: HellaSwag.
include: ../_probe_yaml
task: kprobe_cats_hellaswag
tag: kprobe_cats
probe: cats
setup: {test: hella_swag}
metadata: {version: 1}
