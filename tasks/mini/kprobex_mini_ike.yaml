# IKE on model-written records, with random demonstrations so that no encoder is needed.
include: ../_probe_yaml
task: kprobex_mini_ike
tag: kprobex_mini
probe: counterfact_ike
setup: {data: mini}
options: {test_cases: 16, k: 8, selection: random, order: random}
metadata: {version: 1}
