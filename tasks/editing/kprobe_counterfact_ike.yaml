# CounterFact with the new fact behind copy, update and retain demonstrations.
include: ../_probe_yaml
task: kprobe_counterfact_ike
tag: kprobe_counterfact
probe: counterfact_ike
metadata: {version: 1}
