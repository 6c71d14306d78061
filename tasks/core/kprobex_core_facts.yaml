# A proportional sample of BEAR's facts, each under all three templates.
include: ../_probe_yaml
task: kprobex_core_facts
probe: bear_wordings
setup: {sample: 320}
options: {pll: word_l2r}
metadata: {version: 1}
