# xDr.GRPO: Dr. GRPO with each group's completions weighed by a softmax of their utilities.
trainer:
  default_root_dir: runs/math-xdr

model:
  objective:
    name: grpo
    aggregation: dr_grpo
    scale_rewards: false
    xdr:
      tau: 0.05  # relative to advantage x length / max_completion_length, so rescale it with the cap
