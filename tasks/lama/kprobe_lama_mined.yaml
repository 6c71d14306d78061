# T-REx facts under the manual prompt and those that LPAQA mined from Wikipedia.
include: ../_probe_yaml
task: kprobe_lama_mined
tag: kprobe_lama
probe: lama_ensemble
setup: {prompt_sets: [manual, mine]}
metadata: {version: 1}
