# A sample of ConceptNet's true and false triples, worded by rule, so that no helper model is needed.
include: ../_probe_yaml
task: kprobex_core_pmi
probe: commonsense_pmi
setup: {sample: 800}
options: {sentences: grammar}
metadata: {version: 1}
