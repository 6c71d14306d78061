# Winograd schemas, scored only after the place where the sentences differ.
include: ../_probe_yaml
task: kprobex_wsc_partial
probe: cats
setup: {test: wsc}
options: {span: after}
metadata: {version: 1}
