# IKE as in its authors' code, which also demonstrates the tested fact itself.
include: ../_probe_yaml
task: kprobex_ike_paper
probe: counterfact_ike_paper
metadata: {version: 1}
