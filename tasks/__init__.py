"""The task YAMLs. The wheel holds this folder as `lm_eval_kprobe.tasks`."""
