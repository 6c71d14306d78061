# A question, and the same with two words swapped.
include: ../_probe_yaml
task: kprobe_dual_swap
tag: kprobe_dual
probe: dual
setup: {test: swap}
metadata: {version: 1}
