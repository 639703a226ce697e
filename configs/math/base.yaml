# Competition maths with Qwen2.5-Math-1.5B, in the setting of Dr. GRPO (Liu et al. 2025). Add one method:
#   maxent-lightning fit --config configs/math/base.yaml --config configs/math/dr_grpo.yaml
trainer:
  default_root_dir: runs/math
  max_steps: 400
  val_check_interval: 50

model:
  policy:
    name_or_path: Qwen/Qwen2.5-Math-1.5B
    activation_checkpointing: true
  generation:
    num_generations: 8
    max_completion_length: 3000
    stop_at_first_box: true
  update:
    micro_batch_tokens: 16384
  optimizer:
    learning_rate: 1.0e-6
    schedule: constant
    beta2: 0.95

sampler:
  memory_gb: 16

data:
  train:
    source: nlile/hendrycks-MATH-benchmark
  validation: [math_500, amc, aime24]
  prompt:
    template: qwen_math
    max_length: 1024
  prompts_per_rollout: 128

checkpoint:
  every_n_steps: 50
