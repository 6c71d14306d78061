# The mini set's edits, so that nothing is downloaded. Without `setup`, it is all of CounterFact.
task: imagined_edits
class: !function lm_eval_kprobe.ProbeTask
probe: counterfact
setup: {data: mini}
options: {editor: imagine}
metadata: {version: 1}
