# All four dual tests, as a choice between A and B in both orders.
include: ../_probe_yaml
task: kprobex_generate_dual
tag: kprobex_generate
probe: generate_dual
metadata: {version: 1}
