group: my-suite
task: [kprobex_mini_facts, kprobex_mini_pmi, kprobex_mini_dual]
metadata:
  version: 1
  suite:
    families:
      facts: [kprobex_mini_facts]
      sense: {kprobex_mini_pmi: 3, kprobex_mini_dual/acc: 1}
    weights: {facts: 2}
    tolerances: {kprobex_mini_facts: 0.1}
