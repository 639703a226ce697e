# Dr. GRPO: no division by a group's spread or by a completion's length.
trainer:
  default_root_dir: runs/math-dr-grpo

model:
  objective:
    name: grpo
    aggregation: dr_grpo
    scale_rewards: false
