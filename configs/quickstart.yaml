# A first run, in a few minutes on a laptop's CPU. The prompts read "Name a multiple of 5 between 20 and 35.", so each
# has several right answers. The model is evaluated on held-out prompts before and after.
trainer:
  default_root_dir: runs/quickstart
  max_steps: 40
  val_check_interval: 40

model:
  policy:
    name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  generation:
    num_generations: 8
    max_completion_length: 3
  rewards:
    functions: [task_accuracy]
  objective:
    name: grpo
    aggregation: dr_grpo
    scale_rewards: false
    answer_entropy: 0.8  # pays for variety among a group's right answers; 0 is plain Dr. GRPO
  optimizer:
    learning_rate: 3.0e-6
    schedule: constant

data:
  train:
    source: multiples
  prompt:
    prefill: '\boxed{'
  prompts_per_rollout: 4

evaluation:
  before_training: true
