# IKE with random records in place of the nearest.
include: ../_probe_yaml
task: kprobex_ike_random_selection
probe: counterfact_ike
options: {selection: random}
metadata: {version: 1}
