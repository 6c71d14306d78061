# All pairs of the four dual tests.
include: ../_probe_yaml
task: kprobex_core_dual
probe: dual
setup: {test: [add, del, sub, swap], headline: acc_contrast}
metadata: {version: 1}
