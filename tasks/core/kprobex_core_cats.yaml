# A sample of the three CATS tests with the shortest sentences.
include: ../_probe_yaml
task: kprobex_core_cats
probe: cats
setup: {test: [ca, wsc, sm], sample: 600}
metadata: {version: 1}
