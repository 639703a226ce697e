# GSM8K with Dr. GRPO and a token-entropy term, sized for one GPU. To read a local copy instead of the Hub's:
#   --data.train.source gsm8k_train.jsonl --data.train.config null
trainer:
  default_root_dir: runs/gsm8k
  max_steps: 500
  val_check_interval: 100

model:
  policy:
    name_or_path: Qwen/Qwen2.5-0.5B-Instruct
  generation:
    num_generations: 8
    max_completion_length: 512
    stop_at_first_box: true
  objective:
    name: maxent_entropy
    alpha: 0.005
    aggregation: dr_grpo
    scale_rewards: false
  update:
    micro_batch_tokens: 4096
  optimizer:
    learning_rate: 1.0e-6
    schedule: constant

data:
  train:
    source: openai/gsm8k
    config: main
  prompt:
    system_prompt: 'Please reason step by step, and put your final answer within \boxed{}.'
  prompts_per_rollout: 16

checkpoint:
  every_n_steps: 100
