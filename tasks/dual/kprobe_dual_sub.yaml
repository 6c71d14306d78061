# A question, and the same with a word substituted.
include: ../_probe_yaml
task: kprobe_dual_sub
tag: kprobe_dual
probe: dual
setup: {test: sub}
metadata: {version: 1}
