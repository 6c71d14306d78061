# BEAR: whole statements, with answers of many tokens.
include: ../_probe_yaml
task: kprobe_bear
probe: bear
options: {pll: word_l2r}
metadata: {version: 1}
