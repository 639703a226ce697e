# DAPO (Yu et al. 2025): token-level loss, a wider upper clip, dynamic sampling and a soft length penalty.
trainer:
  default_root_dir: runs/math-dapo

model:
  objective:
    name: grpo
    aggregation: bnpo
    clip:
      low: 0.2
      high: 0.28
  update:
    updates_per_rollout: 4  # the clip acts only off-policy
    dynamic_sampling_rounds: 3
  rewards:
    functions: [math_accuracy, soft_overlong_punishment]
    overlong:
      in_tokens: true
      max_length: 3000
      ramp: 600
