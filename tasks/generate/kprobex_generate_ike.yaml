# CounterFact under IKE, judged by what the model writes.
include: ../_probe_yaml
task: kprobex_generate_ike
tag: kprobex_generate
probe: generate_ike
metadata: {version: 1}
