# The first FSDP. It shards what fsdp2 does, and also runs in 16-mixed precision.
#   maxent-lightning fit --config YOURS.yaml --config configs/strategies/fsdp.yaml
trainer:
  strategy: fsdp
  devices: auto

model:
  policy:
    activation_checkpointing: true
