# IKE with 8 demonstrations.
include: ../_probe_yaml
task: kprobex_ike_k8
probe: counterfact_ike
options: {k: 8}
metadata: {version: 1}
