# A prompt ensemble on model-written facts. For a first run; no benchmark.
include: ../_probe_yaml
task: kprobex_mini_lama
tag: kprobex_mini
probe: lama_ensemble
setup: {data: mini}
metadata: {version: 1}
