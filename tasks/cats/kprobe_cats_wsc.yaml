# CATS: Winograd schemas.
include: ../_probe_yaml
task: kprobe_cats_wsc
tag: kprobe_cats
probe: cats
setup: {test: wsc}
metadata: {version: 1}
