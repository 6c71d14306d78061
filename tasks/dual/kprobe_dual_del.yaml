# A question, and the same with a word deleted.
include: ../_probe_yaml
task: kprobe_dual_del
tag: kprobe_dual
probe: dual
setup: {test: del}
metadata: {version: 1}
