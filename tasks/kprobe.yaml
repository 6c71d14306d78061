# The papers' suite. The subgroups are inline, so that `kprobe_*` matches no group.
group: kprobe
group_alias: kprobe (the index)
metadata:
  version: &version 2
  suite:
    families:
      facts: &facts
        - kprobe_lama_manual
        - kprobe_lama_mined
        - kprobe_lama_paraphrased
        - kprobe_bear
        - kprobe_counterfact_base
      # The three tasks on triples weigh as much as the eight CATS tests.
      commonsense:
        kprobe_commonsense_pmi: 8
        kprobe_commonsense_lm: 8
        kprobe_commonsense_hits: 8
        kprobe_cats_ca: 3
        kprobe_cats_wsc: 3
        kprobe_cats_sm: 3
        kprobe_cats_smr: 3
        kprobe_cats_swag: 3
        kprobe_cats_hellaswag: 3
        kprobe_cats_arct1: 3
        kprobe_cats_arct2: 3
      robustness: &dual [kprobe_dual_add, kprobe_dual_del, kprobe_dual_sub, kprobe_dual_swap]
      editing: [kprobe_counterfact_ike, kprobe_templama]
    tolerances:
      kprobe_lama_manual: 0.02
      # An item of these costs 7 to 70 times the tokens of a fact above.
      kprobe_lama_mined: 0.08
      kprobe_lama_paraphrased: 0.08
      kprobe_counterfact_ike: 0.08
      kprobe_templama: 0.08
task:
  - group: facts
    group_alias: facts
    task: *facts
    metadata: &metadata {version: *version}
  - group: commonsense
    group_alias: commonsense
    task:
      - kprobe_commonsense_hits
      - kprobe_commonsense_lm
      - kprobe_commonsense_opposites
      - kprobe_commonsense_pmi
    metadata: *metadata
  - group: editing
    group_alias: editing
    task: [kprobe_counterfact_prompt, kprobe_counterfact_ike, kprobe_templama]
    metadata: *metadata
  # Users' scripts read these two groups' plain means, and nesting would rename them.
  - group: cats
    group_alias: (cats, in commonsense)
    task:
      - kprobe_cats_arct1
      - kprobe_cats_arct2
      - kprobe_cats_ca
      - kprobe_cats_hellaswag
      - kprobe_cats_sm
      - kprobe_cats_smr
      - kprobe_cats_swag
      - kprobe_cats_wsc
    aggregate_metric_list:
      - {metric: acc, weight_by_size: false}
    metadata: *metadata
  - group: dual
    group_alias: (dual, in robustness)
    task: *dual
    aggregate_metric_list:
      - {metric: acc, weight_by_size: false}
      - {metric: acc_dual, weight_by_size: false}
      - {metric: acc_both, weight_by_size: false}
      - {metric: consistency, weight_by_size: false}
    metadata: *metadata
