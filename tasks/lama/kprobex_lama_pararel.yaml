# T-REx facts under ParaRel's patterns.
include: ../_probe_yaml
task: kprobex_lama_pararel
probe: lama_ensemble
setup: {prompt_sets: [pararel]}
metadata: {version: 1}
