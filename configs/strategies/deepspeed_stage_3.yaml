# ZeRO-3 shards the optimizer state, the gradients and the weights. It needs the deepspeed extra.
#   maxent-lightning fit --config YOURS.yaml --config configs/strategies/deepspeed_stage_3.yaml
trainer:
  strategy: deepspeed_stage_3
  devices: auto

model:
  policy:
    activation_checkpointing: true
