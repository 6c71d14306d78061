# SimpleQA: 4,326 hard questions with one short answer each.
include: ../_probe_yaml
task: kprobex_simpleqa
probe: simpleqa
metadata: {version: 1}
