# Dr. GRPO plus exact token entropy.
trainer:
  default_root_dir: runs/math-entropy

model:
  objective:
    name: maxent_entropy
    alpha: 0.005
    aggregation: dr_grpo
    scale_rewards: false
