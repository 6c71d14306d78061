# CounterFact with no edit: what the model believes to begin with.
include: ../_probe_yaml
task: kprobe_counterfact_base
tag: kprobe_counterfact
probe: counterfact_base
metadata: {version: 1}
