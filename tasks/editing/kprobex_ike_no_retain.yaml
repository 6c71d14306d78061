# IKE without retain demonstrations.
include: ../_probe_yaml
task: kprobex_ike_no_retain
probe: counterfact_ike
options: {ratio: [1, 3, 0]}
metadata: {version: 1}
