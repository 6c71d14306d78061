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
