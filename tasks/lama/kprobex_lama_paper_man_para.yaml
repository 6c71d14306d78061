# The row "Man+Para" of Jiang et al. 2020.
include: ../_probe_yaml
task: kprobex_lama_paper_man_para
probe: lama_ensemble
setup: {prompt_sets: [manual_paraphrase], training_set: lpaqa}
options: {answers: vocab, test_facts: all, train_facts: all}
metadata: {version: 1}
