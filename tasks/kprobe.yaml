# The whole suite, by family. The subgroups are inline, so that `kprobe_*` matches no group.
group: kprobe
task:
  - group: facts
    group_alias: facts
    task: [kprobe_lama, kprobe_bear]
  - group: editing
    group_alias: editing
    task: [kprobe_counterfact, kprobe_templama]
  - group: commonsense
    group_alias: commonsense
    task: [kprobe_commonsense]
  - group: cats
    group_alias: cats
    task: [kprobe_cats]
    aggregate_metric_list:
      - {metric: acc, weight_by_size: false}
    metadata: {version: 1}
  - group: dual
    group_alias: dual
    task: [kprobe_dual]
    aggregate_metric_list:
      - {metric: acc, weight_by_size: false}
      - {metric: acc_dual, weight_by_size: false}
      - {metric: acc_both, weight_by_size: false}
      - {metric: consistency, weight_by_size: false}
    metadata: {version: 1}
metadata: {version: 1}
