# T-REx facts under LPAQA's back-translations of the manual prompt.
include: ../_probe_yaml
task: kprobe_lama_paraphrased
tag: kprobe_lama
probe: lama_ensemble
setup: {prompt_sets: [manual_paraphrase]}
metadata: {version: 1}
