# IKE without copy demonstrations.
include: ../_probe_yaml
task: kprobex_ike_no_copy
probe: counterfact_ike
options: {ratio: [0, 3, 4]}
metadata: {version: 1}
