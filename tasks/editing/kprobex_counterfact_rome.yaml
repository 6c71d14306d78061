# CounterFact under ROME: a rank-one update of one MLP output projection.
include: ../_probe_yaml
task: kprobex_counterfact_rome
probe: counterfact_rome
metadata: {version: 1}
