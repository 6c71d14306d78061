# Model-written facts, answered in words. It has no tag: masked models run kprobex_mini.
include: ../_probe_yaml
task: kprobex_mini_generate
probe: generate_lama
setup: {data: mini}
metadata: {version: 1}
