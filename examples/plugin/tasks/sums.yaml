task: sums
class: !function lm_eval_kprobe.ProbeTask
probe: sums
metadata: {version: 1}
