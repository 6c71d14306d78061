# T-REx facts as blanks that the model fills in with its own words.
include: ../_probe_yaml
task: kprobex_generate_lama
tag: kprobex_generate
probe: generate_lama
options: {test_facts: 100}
metadata: {version: 1}
