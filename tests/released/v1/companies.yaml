task: companies
class: !function lm_eval_kprobe.ProbeTask
probe: lama_ensemble
options:
  facts: facts.csv
  prompts: prompts.jsonl
metadata:
  version: 1
