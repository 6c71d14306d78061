# IKE with its demonstrations shuffled.
include: ../_probe_yaml
task: kprobex_ike_random_order
probe: counterfact_ike
options: {order: random}
metadata: {version: 1}
