# IKE with 4 demonstrations.
include: ../_probe_yaml
task: kprobex_ike_k4
probe: counterfact_ike
options: {k: 4}
metadata: {version: 1}
