# SEED-GRPO: Dr. GRPO that learns less from prompts whose answers disagree.
trainer:
  default_root_dir: runs/math-seed

model:
  objective:
    name: grpo
    aggregation: dr_grpo
    scale_rewards: false
    seed_grpo:
      alpha: 0.0417
