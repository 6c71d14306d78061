# T-REx facts under LAMA's own prompts.
include: ../_probe_yaml
task: kprobe_lama_manual
tag: kprobe_lama
probe: lama
metadata: {version: 1}
