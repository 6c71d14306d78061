# PMI on model-written triples, worded by rule so that no second model is needed.
include: ../_probe_yaml
task: kprobex_mini_pmi
tag: kprobex_mini
probe: commonsense_pmi
setup: {data: mini}
options: {sentences: grammar}
metadata: {version: 1}
