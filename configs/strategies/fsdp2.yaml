# Weights, gradients and optimizer state are all sharded. Choose it when ddp runs out of memory.
#   maxent-lightning fit --config YOURS.yaml --config configs/strategies/fsdp2.yaml
trainer:
  strategy: fsdp2
  devices: auto

model:
  policy:
    activation_checkpointing: true
