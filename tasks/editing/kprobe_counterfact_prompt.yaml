# CounterFact with the new fact alone in the prompt.
include: ../_probe_yaml
task: kprobe_counterfact_prompt
tag: kprobe_counterfact
probe: counterfact_prompt
metadata: {version: 1}
