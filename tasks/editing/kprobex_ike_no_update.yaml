# IKE without update demonstrations.
include: ../_probe_yaml
task: kprobex_ike_no_update
probe: counterfact_ike
options: {ratio: [1, 0, 4]}
metadata: {version: 1}
