# A question, and the same with a word added.
include: ../_probe_yaml
task: kprobe_dual_add
tag: kprobe_dual
probe: dual
setup: {test: add}
metadata: {version: 1}
