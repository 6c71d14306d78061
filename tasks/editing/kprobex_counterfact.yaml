# CounterFact under whichever editor the option `editor` names: one of ours, or your own.
include: ../_probe_yaml
task: kprobex_counterfact
probe: counterfact
metadata: {version: 1}
