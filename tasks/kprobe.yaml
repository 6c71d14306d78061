# The whole suite, by family. The subgroups are inline, so that `kprobe_*` matches no group.
# `skill` is no plain mean of a group's tasks: lm_eval_kprobe/harness/index.py works it out.
group: kprobe
group_alias: kprobe (the index)
aggregate_metric_list: &skill [{metric: skill}]
metadata: &version {version: 1}
task:
  - group: facts
    group_alias: facts
    task: [kprobe_lama, kprobe_bear, kprobe_counterfact_base]
    aggregate_metric_list: *skill
    metadata: *version
  - group: commonsense
    group_alias: commonsense
    task: [kprobe_commonsense]
    aggregate_metric_list: *skill
    metadata: *version
  - group: robustness
    group_alias: robustness
    task: []
    aggregate_metric_list: *skill
    metadata: *version
  - group: editing
    group_alias: editing
    task: [kprobe_counterfact_prompt, kprobe_counterfact_ike, kprobe_templama]
    aggregate_metric_list: *skill
    metadata: *version
  # Users' scripts read these two groups' plain means, and nesting would rename them.
  - group: cats
    group_alias: (cats, in commonsense)
    task: [kprobe_cats]
    aggregate_metric_list:
      - {metric: acc, weight_by_size: false}
    metadata: *version
  - group: dual
    group_alias: (dual, in robustness)
    task: [kprobe_dual]
    aggregate_metric_list:
      - {metric: acc, weight_by_size: false}
      - {metric: acc_dual, weight_by_size: false}
      - {metric: acc_both, weight_by_size: false}
      - {metric: consistency, weight_by_size: false}
    metadata: *version
