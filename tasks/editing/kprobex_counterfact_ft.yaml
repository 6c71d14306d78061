# CounterFact under FT: fine-tuning one MLP output projection.
include: ../_probe_yaml
task: kprobex_counterfact_ft
probe: counterfact_ft
metadata: {version: 1}
