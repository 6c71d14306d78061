# The core suite: short, with fixed items, on data that a company may use.
group: kprobe-core
group_alias: kprobe-core (the index)
task:
  - kprobex_core_facts
  - kprobex_core_pmi
  - kprobex_core_cats
  - kprobex_core_dual
  - kprobex_core_editing
metadata:
  version: 1
  suite:
    families:
      facts: [kprobex_core_facts]
      commonsense: [kprobex_core_pmi, kprobex_core_cats]
      robustness: [kprobex_core_dual, kprobex_core_facts/acc_all]
      editing: [kprobex_core_editing]
    # About the tightest at which equal models pass on half of the suite's tokens, 9 times in 10.
    tolerances:
      kprobex_core_facts: 0.11
      kprobex_core_pmi: 0.05
      kprobex_core_cats: 0.06
      kprobex_core_dual: 0.08
      kprobex_core_editing: 0.1
