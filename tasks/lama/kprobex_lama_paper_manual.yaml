# The row "Man" of Jiang et al. 2020.
include: ../_probe_yaml
task: kprobex_lama_paper_manual
probe: lama
options: {answers: vocab}
metadata: {version: 1}
