# Dual tests on model-written sentences.
include: ../_probe_yaml
task: kprobex_mini_dual
tag: kprobex_mini
probe: dual
setup: {data: mini}
metadata: {version: 1}
