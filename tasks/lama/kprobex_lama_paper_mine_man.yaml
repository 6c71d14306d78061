# The row "Mine+Man" of Jiang et al. 2020.
include: ../_probe_yaml
task: kprobex_lama_paper_mine_man
probe: lama_ensemble
setup: {prompt_sets: [manual, mine], training_set: lpaqa}
options: {answers: vocab, test_facts: all, train_facts: all}
metadata: {version: 1}
